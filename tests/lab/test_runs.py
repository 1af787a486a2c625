"""A run directory is reproducible and resumable, and never overwrites other files."""

import json
import multiprocessing
import signal

import pytest
from filelock import FileLock
from lab.small import read_outputs, run_until_killed, small

from fedward import FedwardError
from fedward.lab.execution import runner
from fedward.lab.execution.identity import PluginSnapshot
from fedward.lab.execution.jobs import Run, plan_jobs
from fedward.lab.execution.scheduler import run_jobs
from fedward.lab.execution.workers import start_workers
from fedward.lab.study import run_experiment, run_study
from fedward.results.run_directory import RunDirectory

pytestmark = pytest.mark.slow

# Together, these keep every kind of state from round to round.
EXPERIMENTS = {
    "federated": small(
        defence__name="indicator", pretrain__rounds=1, clients__per_round=3, training__schedule="cosine", data__crop=1
    ),
    "peers": small(
        "peers", defence__name="argus", defence__threshold=0.1, graph__loss=0.1, graph__absence=0.1, rounds=4
    ),
}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def reference_runs(tmp_path_factory):
    directories = {mode: tmp_path_factory.mktemp(mode) for mode in EXPERIMENTS}
    for mode, directory in directories.items():
        run_experiment(EXPERIMENTS[mode], directory)
    return directories


def test_run_directory_records_settings_and_versions(reference_runs):
    directory = reference_runs["federated"]
    names = {path.name for path in directory.glob("[!.]*")}
    assert names == {"run.json", "rounds.jsonl", "result.json", "model.safetensors", "pictures.npz", "checkpoints"}
    run = RunDirectory(directory)
    assert (run.manifest["format"], run.manifest["plugins"]["defences.indicator"]["threshold"]) == (1, 0.95)
    assert {"fedward", "torch", "python"} <= run.manifest["versions"].keys()
    assert type(small())(**run.manifest["settings"]) == EXPERIMENTS["federated"]
    assert (run.read_result()["poisoned"], run.read_result()["honest"]) == (3, 6)


def test_results_do_not_depend_on_worker_count(reference_runs, tmp_path):
    def make_run(mode, name):
        (directory := RunDirectory(tmp_path / name)).ensure_manifest(RunDirectory(reference_runs[mode]).manifest)
        return Run(EXPERIMENTS[mode], directory, mode, print, PluginSnapshot(EXPERIMENTS[mode]))

    # A single run distributes its clients over the workers. Several runs get a worker each.
    with start_workers(small(workers=2), 2) as workers:
        assert workers.get_worker_count() == 2
        for runs in (
            [make_run("federated", "a")],
            [make_run("peers", "b")],
            [make_run("federated", "c"), make_run("peers", "d")],
        ):
            run_jobs(plan_jobs(runs, tmp_path / "checkpoints", print), workers)
            for run in runs:
                assert run.error is None
                assert read_outputs(run.directory.path) == read_outputs(reference_runs[run.label])


# At index 0 the directory exists and run.json does not. Later ones fall between a round's record and its state.
@pytest.mark.parametrize(
    ("mode", "sync_indices"), [("federated", [0, 2, 5, 6, 10, 11, 14]), ("peers", [0, 5, 6, 8, 12])]
)
def test_killed_run_resumes_to_identical_results(mode, sync_indices, reference_runs, tmp_path):
    context = multiprocessing.get_context("forkserver")  # so that torch is imported once, not for each kill
    context.set_forkserver_preload(["pytest", "torch._dynamo", "scipy.ndimage", "fedward.lab.study"])
    resumed = []
    for sync_index in sync_indices:
        out = tmp_path / str(sync_index)
        (process := context.Process(target=run_until_killed, args=(EXPERIMENTS[mode], out, sync_index))).start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert (out / "run.json").exists() == (sync_index > 0)
        resumed.append(RunDirectory(out).state_file.exists())
        run_experiment(EXPERIMENTS[mode], out)
        assert read_outputs(out) == read_outputs(reference_runs[mode])
        assert not list(out.rglob("*.draft"))
    assert any(resumed)


def test_truncated_record_is_recomputed(reference_runs, tmp_path, monkeypatch):
    def interrupt(label, done, total):
        if done == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(runner, "SEGMENT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        run_experiment(EXPERIMENTS["peers"], tmp_path, interrupt)
    with (tmp_path / "rounds.jsonl").open("a") as stream:
        stream.write('{"round": 3, "accur')
    assert RunDirectory(tmp_path).read_result()["rounds"] == 2
    run_experiment(EXPERIMENTS["peers"], tmp_path)
    assert read_outputs(tmp_path) == read_outputs(reference_runs["peers"])


def test_plugin_edit_stops_run_until_reverted(tmp_path, monkeypatch):
    def edit_plugin(label, done, total):
        if done == 1 and label != "clean checkpoints":
            plugin.write_text(source + "# edited")

    source = "from fedward import Defence\nclass Mine(Defence): ...\n"
    (plugin := tmp_path / "edited_during_run.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(runner, "SEGMENT_SECONDS", 0)
    experiment = small(defence__name="edited_during_run:Mine")
    with pytest.raises(FedwardError, match="was edited during the run"):
        run_experiment(experiment, tmp_path / "out", edit_plugin)
    assert len(RunDirectory(tmp_path / "out").read_rounds()) == 1
    plugin.write_text(source)
    assert run_experiment(experiment, tmp_path / "out")["rounds"] == 3


def test_finished_run_is_read_only(reference_runs):
    before = read_files(directory := reference_runs["peers"])
    assert (
        run_experiment(EXPERIMENTS["peers"].with_overrides({"workers": 7}), directory)
        == RunDirectory(directory).read_result()
    )
    assert read_files(directory) == before


def test_directory_of_other_experiment_is_unchanged(reference_runs):
    before = read_files(directory := reference_runs["peers"])
    with pytest.raises(FedwardError, match=r"differs in training\.lr;"):
        run_experiment(EXPERIMENTS["peers"].with_overrides({"training.lr": 0.1}), directory)
    with pytest.raises(FedwardError, match="other files"):
        run_study(EXPERIMENTS["peers"], directory)
    assert read_files(directory) == before


@pytest.mark.parametrize(("start", "manifest"), [(run_experiment, "run.json"), (run_study, "study.json")])
@pytest.mark.parametrize("content", [None, "not JSON", "[]", '{"format": 1}', '{"format": 99}'])
def test_foreign_directory_is_unchanged(start, manifest, content, tmp_path):
    file = tmp_path / ("result.json" if content is None else manifest)
    file.write_text(content or json.dumps("mine"))
    before = read_files(tmp_path)
    for out in (tmp_path, file, file / "below"):
        with pytest.raises(FedwardError):
            start(small(), out)
    assert read_files(tmp_path) == before


def test_locked_directory_is_rejected(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(FedwardError, match="another Fedward process"):
        run_experiment(small(), tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"defence__name": "indicator", "defence__treshold": 0.5}, "did you mean 'threshold'"),
        ({"defence__name": "indicator", "defence__ood_size": 4}, "at least 16"),
        ({"trigger__valeu": 1}, "did you mean 'value'"),
        ({"model__train": False}, "did you mean 'trains'"),
        ({"model__name": "lab.small:softmax_net"}, "returns probabilities"),
        ({"attack__target": 4}, "from 0 to 3"),
        ({"attack__name": "lab.small:Failing"}, "must subclass"),
        ({"defence__name": "lab.small:Absent"}, "cannot load"),
        ({"device": "abacus"}, "unknown device"),
    ],
)
def test_invalid_setting_raises_before_any_write(changes, message, tmp_path):
    with pytest.raises(FedwardError, match=message):
        run_experiment(small(**changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()
