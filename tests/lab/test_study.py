import json
import math
import os
import sys

import numpy as np
import pytest
from lab.small import read_outputs, small

from fedward import FedwardError
from fedward.lab.execution.identity import describe_run
from fedward.lab.study import run_experiment, run_study
from fedward.results.pooling import format_table_cells, pool_results, read_results
from fedward.results.summary import summarise_run

pytestmark = pytest.mark.slow


def run_with_labels(experiment, out, **options):
    """Return a study's results, and the labels of the jobs that it executed."""
    labels = set()
    return run_study(experiment, out, progress=lambda label, done, total: labels.add(label), **options), labels


def test_comparison_adds_controls_shares_checkpoints_and_skips_finished_runs(tmp_path):
    results, _ = run_with_labels(small(seed=5), tmp_path / "study", seeds=2)
    assert [(r["defence"], r["seed"]) for r in results] == [("none", 5), ("none", 6), ("oracle", 5), ("oracle", 6)]
    more, executed = run_with_labels(small(seed=5), tmp_path / "study", seeds=2, defences=["indicator", "none"])
    assert (more[:4], executed) == (results, {"indicator, seed 5", "indicator, seed 6"})
    assert len(list((tmp_path / "study" / "checkpoints").iterdir())) == 2
    run_experiment(small(seed=6, defence__name="indicator"), tmp_path / "alone")
    assert read_outputs(tmp_path / "alone") == read_outputs(read_results(tmp_path / "study")[-1][0].path)
    with pytest.raises(FedwardError, match="differs in rounds"):
        run_study(small(rounds=1), tmp_path / "study")


def test_sweep_over_defence_setting_shares_controls(tmp_path):
    vary = {"defence.threshold": [0.01, 1, 0.01]}
    results, executed = run_with_labels(small(rounds=1), tmp_path, defences=["indicator"], vary=vary)
    assert len(executed - {"clean checkpoints"}) == 4
    assert [len(row.runs) for row in pool_results(results)] == [1] * 6
    thresholds = [run.read_rounds()[0]["verdicts"][0]["threshold"] for run, _ in read_results(tmp_path)]
    assert thresholds == [None, None, 0.01, None, None, 1]


@pytest.mark.parametrize(("grid", "sizes"), [(False, [1, 1, 1]), (True, [2, 2])])
def test_factors_vary_singly_or_as_grid(grid, sizes, tmp_path):
    results = run_study(small(rounds=1), tmp_path, vary={"data.alpha": [1, math.inf], "attack.target": [0]}, grid=grid)
    assert [len(result["variant"]) for result in results if result["defence"] == "none"] == sizes
    assert "Infinity" in json.dumps(results, allow_nan=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 10**9}, "10,000 runs"),
        ({"vary": {"data.alpha": []}}, "this one has 0"),
        ({"vary": {"defence.treshold": [1]}, "defences": ["indicator"]}, "'threshold'"),
    ],
)
def test_invalid_study_raises_before_any_write(options, message, tmp_path):
    with pytest.raises(FedwardError, match=message):
        run_study(small(), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_study_continues_after_failed_run(tmp_path):
    results = run_study(small(), tmp_path, defences=["lab.small:Failing", "indicator"])
    assert [result["error"] for result in results] == [None, None, "RuntimeError: a bug in round 2", None]
    assert format_table_cells(pool_results(results))[3][-1].startswith("failed: RuntimeError: a bug in round 2")
    assert pool_results(results)[2].compute_metric("accuracy") is None


def test_study_continues_after_failed_checkpoint(tmp_path):
    results = run_study(small(rounds=1), tmp_path, vary={"model.trains": [False, True]})
    assert [result["error"] for result in results] == ["RuntimeError: this model cannot train"] * 2 + [None] * 2


def test_study_continues_after_worker_exit_and_redirects_worker_output(tmp_path, capfd):
    run_study(small(rounds=1), tmp_path)  # the controls, so that fewer workers need starting
    results = run_study(small(rounds=1, workers=2), tmp_path, defences=["lab.small:Exiting", "lab.small:Printing"])
    assert [result["finished"] for result in results] == [True, True, False, True]
    assert "TerminatedWorkerError" in results[2]["error"]
    printed = capfd.readouterr()
    assert ("hello" in printed.out, "hello" in printed.err) == (False, True)


DEFENCE = """
from fedward import Defence, Verdict
from .limits import LAST

class Mine(Defence):
    def decide(self, round, scores):
        return [Verdict(client, client <= LAST + 0, "mine") for client in scores]
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A user's package in the working directory. Its defence accepts client 0 alone."""
    directory = tmp_path / "user_package"
    directory.mkdir()
    for name, code in {"__init__": "from .mine import Mine", "mine": DEFENCE, "limits": "LAST = 0"}.items():
        (directory / f"{name}.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield directory
    for name in directory.glob("*.py"):
        name.unlink()


def edit_file(file, old, new):
    """Keeps the size and the time, which is all that Python's own cache looks at."""
    before = file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(("file", "old", "new"), [("mine.py", "+ 0", "+ 2"), ("limits.py", "= 0", "= 2")])
def test_edited_plugin_invalidates_results(file, old, new, package):
    def count_rejected():
        result = run_study(experiment, "study")[-1]
        return result["honest_rejected"] + result["poisoned_rejected"]

    experiment = small(rounds=1, defence__name="user_package:Mine")
    run_experiment(experiment, "run")
    assert count_rejected() == 3
    edit_file(package / file, old, new)
    assert count_rejected() == 1
    with pytest.raises(FedwardError, match="differs in the content of user_package:Mine"):
        run_experiment(experiment, "run")


def test_identity_depends_on_file_content(tmp_path):
    def get_identity(value):
        np.savez(tmp_path / "ood.npz", x=np.full((16, 1, 8, 8), value, np.uint8))
        return describe_run(small(defence__name="indicator", defence__ood=str(tmp_path / "ood.npz")))["identity"]

    assert get_identity(1) != get_identity(2)


def make_verdict(judge, client, accepted, evict=False):
    return {"judge": judge, "client": client, "accepted": accepted, "poisoned": client == 9, "evict": evict}


def test_summary_matches_known_values():
    timed = {"seconds": 2, "defence_seconds": 1, "verdicts": []}
    rounds = [timed | {"accuracy": n / 10, "backdoor_accuracy": None, "recalls": [1, None]} for n in range(7)]
    rounds[0]["verdicts"] = [
        make_verdict(0, 9, False, True),
        make_verdict(0, 1, False),
        *[make_verdict(1, 2, True)] * 3,
    ]
    assert summarise_run(rounds, attackers=[9], twins=[1]) == {
        "accuracy": pytest.approx(0.4), "backdoor_accuracy": None, "tpr": 1, "fpr": 0.5,
        "backdoor_accuracy_at_stop": None, "worst_client_fpr": 1,
        "poisoned": 1, "poisoned_rejected": 1, "honest": 4, "honest_rejected": 1, "twin": 1, "twin_rejected": 1,
        "attackers_evicted": 1, "honest_evicted": 0, "recalls": [1, None],
        "rounds": 7, "seconds": 14, "defence_seconds": 7,
    }  # fmt: skip


def test_attack_success_is_measured_at_stop_round(tmp_path):
    attack = {"attack__stop": 2, "attack__epochs": 20, "attack__lr": 0.1, "pretrain__epochs": 4}
    results = run_study(small(rounds=3, **attack), tmp_path, defences=["median"])
    assert results[0]["backdoor_accuracy_at_stop"] == read_results(tmp_path)[0][0].read_rounds()[1]["backdoor_accuracy"]
    faded = [run | {"backdoor_accuracy": 0} for run in results]
    assert pool_results(faded)[-1].note == ""
    assert (
        pool_results([run | {"backdoor_accuracy_at_stop": None} for run in faded])[-1].note == "the attack did not work"
    )


def make_result(defence, backdoor, rejected=0, poisoned=10):
    counts = {"poisoned": poisoned, "poisoned_rejected": rejected, "honest": 0, "honest_rejected": 0}
    return {"defence": defence, "accuracy": 0.9, "backdoor_accuracy": backdoor, "defence_seconds": 1, **counts}


@pytest.mark.parametrize(("undefended", "note"), [(0.9, []), (0.45, ["the attack did not work"])])
def test_table_pools_counts_and_notes_failed_attack(undefended, note):
    rows = pool_results(
        [
            make_result("none", undefended),
            make_result("oracle", 0.1),
            make_result("x", 0.1, 10),
            make_result("x", 0.3, 0, 30),
        ]
    )
    assert format_table_cells(rows)[-1] == [
        "x",
        "2",
        "90.0% ± 0.0",
        "20.0% ± 14.1",
        "25.0% (10/40)",
        "–",
        "1.0 s",
        *note,
    ]
