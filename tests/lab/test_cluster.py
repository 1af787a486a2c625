"""A real scheduler and two workers on loopback. Every path is relative, so the workers can open none of them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from distributed import Client
from lab.small import bands, read_outputs, small
from PIL import Image
from typer.testing import CliRunner

from fedward import FedwardError
from fedward.cli import app
from fedward.lab.execution import cluster, runner
from fedward.lab.simulation.context import clear_contexts, get_context
from fedward.lab.study import run_experiment, run_study
from fedward.results.pooling import read_results

pytestmark = pytest.mark.slow

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]

PLUGIN_SOURCE = """
import os
import signal
from dataclasses import replace
from pathlib import Path

from fedward import Defence, Verdict

def inverted(path):
    from lab.small import bands  # which the workers lack

    data = bands(None)
    return replace(data, train=replace(data.train, x=int(Path("white.txt").read_text()) - data.train.x))

class Listed(Defence):
    path: Path

    def scorer(self, round):
        return self.score

    def score(self, client, reply):
        from .limits import EXTRA

        return client <= int(self.path.read_text()) + EXTRA

    def decide(self, round, scores):
        return [Verdict(client, score, self.path.read_text()) for client, score in scores.items()]

class Killing(Defence):
    def scorer(self, round):
        return kill_worker_once if round.number == 2 else None

def kill_worker_once(client, reply):
    marker = Path(os.environ.get("KILL_MARKER", "."))
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def cluster_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def client(cluster_directory):
    def start(*arguments, **environment):
        command = [sys.executable, "-m", "dask", *arguments, "--scheduler-file", "scheduler.json", *LOOPBACK]
        processes.append(subprocess.Popen(command, cwd=cluster_directory, env=os.environ | environment))

    processes = []
    try:
        start("scheduler", "--port", "0")
        for name in "ab":
            start(
                "worker",
                "--nthreads",
                "1",
                "--local-directory",
                name,
                KILL_MARKER=str(cluster_directory / f"marker-{name}"),
            )
        with Client(
            scheduler_file=str(cluster_directory / "scheduler.json"), timeout=120, set_as_default=False
        ) as client:
            client.wait_for_workers(2, timeout=120)
            yield client
    finally:
        for process in reversed(processes):
            process.terminate()
            process.wait()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """The user's working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(runner, "SEGMENT_SECONDS", 0)
    data = bands(None)
    np.savez("data.npz", x_train=data.train.x, y_train=data.train.y, x_test=data.test.x, y_test=data.test.y)
    Path("pictures/deep").mkdir(parents=True)
    for index, image in enumerate(data.test.x[:20, 0]):
        Image.fromarray(image.T.numpy()).save(f"pictures/deep/{index}.png")
    Path("own").mkdir()
    texts = {"own/__init__.py": "", "own/parts.py": PLUGIN_SOURCE, "own/limits.py": "EXTRA = 0", "white.txt": "255"}
    for name, text in (texts | {"last.txt": "1", "edges.txt": "0 1\n1 2\n2 3\n3 0\n0 2"}).items():
        Path(name).write_text(text)
    yield
    Path("own/parts.py").unlink()  # so that the next test imports its own


def count_executed_tasks(client):
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


FILES = {"data__name": "images", "data__path": "data.npz", "defence__path": "last.txt"}
RUNS = {
    "federated": small(
        **FILES, data__classes=[3, 1, 0], attack__trigger="edge", trigger__path="pictures", pretrain__rounds=1,
        defence__name="indicator+own.parts:Listed", defence__ood="pictures",
    ),
    "peers": small("peers", **FILES, defence__name="own.parts:Listed+argus-local", graph__path="edges.txt"),
}  # fmt: skip


@pytest.mark.parametrize("mode", RUNS)
def test_distributed_run_matches_serial_run(mode, client, working_directory):
    before = count_executed_tasks(client)
    run_experiment(RUNS[mode], "serial")
    run_experiment(RUNS[mode], "cluster", scheduler=client.scheduler.address)
    assert read_outputs("cluster") == read_outputs("serial")
    assert [count > before[worker] for worker, count in count_executed_tasks(client).items()] == [True, True]


def test_distributed_study_matches_serial_study_and_removes_uploads(client, working_directory, cluster_directory):
    plan = {"defences": ["indicator"], "seeds": 2}
    experiment = small(data__name="own.parts:inverted", defence__name="indicator", defence__ood="own.parts:inverted")
    run_study(experiment, "serial", **plan)
    results = run_study(experiment, "cluster", **plan, scheduler=client.scheduler.address)
    assert [result["error"] for result in results] == [None] * 6
    serial, distributed = (
        [read_outputs(run.path) for run, _ in read_results(Path(out))] for out in ("serial", "cluster")
    )
    assert distributed == serial
    assert not list(cluster_directory.rglob("fedward-*"))
    assert not client.run_on_scheduler(
        lambda dask_scheduler: [n for n in dask_scheduler.worker_plugins if "fedward" in n]
    )


def test_workers_reload_edited_plugin(client, working_directory):
    def count_rejected(out):
        settings = ["rounds=1", "pretrain.epochs=0", "model.name=mlp", "clients.count=6", "defence.path=last.txt"]
        changes = [f"--set={setting}" for setting in [*settings, "defence.name=own.parts:Listed"]]
        arguments = ["run", "tiny", *changes, "--json", "--out", out, "--scheduler", client.scheduler.address]
        return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)[0]["honest_rejected"]

    assert count_rejected("first") == 4
    Path("own/limits.py").write_text("EXTRA = 3")
    assert count_rejected("second") == 1


def test_concurrent_callers_use_their_own_plugins(client, working_directory):
    """Another caller's uploads stay on the workers while a plug-in of the same name runs."""
    experiment = small(defence__name="own.parts:Listed", defence__path="last.txt", rounds=1, attack__name="none")
    with cluster.connect_cluster(client.scheduler.address, print) as workers:
        clear_contexts()
        arguments = experiment, get_context(experiment).make_model().state_dict(), None, 0
        segments = list(workers.map(runner.run_segment, *zip(*[arguments] * 6, strict=True)))
        assert [verdict["accepted"] for verdict in segments[0].records[0]["verdicts"]] == [True, True, False, False]
        Path("own/limits.py").write_text("EXTRA = 2")
        assert run_experiment(experiment, "out", scheduler=client.scheduler.address)["honest_rejected"] == 0


def test_map_preserves_order_and_raises_task_error(client, working_directory):
    with cluster.connect_cluster(client.scheduler.address, print) as workers:
        assert workers.submit(getattr, small(), "rounds").result() == 3
        assert list(workers.map(pow, range(20), [2] * 20)) == [n * n for n in range(20)]
        assert list(workers.map(abs, [])) == []
        with pytest.raises(ZeroDivisionError):
            list(workers.map(divmod, [1, 1], [1, 0]))


def test_killed_workers_lose_no_results(client, working_directory, cluster_directory):
    experiment = small(defence__name="own.parts:Killing")
    run_experiment(experiment, "serial")
    run_experiment(experiment, "cluster", scheduler=client.scheduler.address)
    assert len(list(cluster_directory.glob("marker-*"))) == 2  # so restarted workers received the uploads
    assert read_outputs("cluster") == read_outputs("serial")
    client.wait_for_workers(2, timeout=120)


def test_worker_with_other_versions_is_rejected(client, working_directory, monkeypatch):
    monkeypatch.setitem(cluster.get_versions(), "torch", "0.1")
    with pytest.raises(FedwardError, match=r"has torch .*, not 0\.1"):
        run_experiment(small(), "out", scheduler=client.scheduler.address)


def test_uploads_of_killed_caller_are_removed(client, working_directory):
    name = "fedward/Client-gone/1"
    client.register_plugin(cluster.ArchivePlugin("fedward-gone", b"PK\x05\x06" + bytes(18)), name=name)
    run_experiment(small(rounds=1), "out", scheduler=client.scheduler.address)
    assert name not in client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.worker_plugins))


@pytest.mark.parametrize("address", ["", "8786", "127.0.0.1", "tcp://"])
def test_malformed_address_is_rejected(address, tmp_path):
    with pytest.raises(FedwardError, match="such as tcp://host:8786"):
        run_experiment(small(), tmp_path, scheduler=address)


@pytest.mark.parametrize("scheme", ["tls", "unknown"])
def test_client_start_failure_prints_no_traceback(scheme, tmp_path):
    with socket.socket() as unconnected:
        unconnected.bind(("127.0.0.1", 0))
        address = f"{scheme}://127.0.0.1:{unconnected.getsockname()[1]}"
        command = [sys.executable, "-m", "fedward", "run", "tiny", "--scheduler", address, "--out", tmp_path]
        errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "cannot reach a Dask scheduler" in errors
    assert "Traceback" not in errors


def test_unreachable_scheduler_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT", 0.2)
    with socket.socket() as unconnected:
        unconnected.bind(("127.0.0.1", 0))
        with pytest.raises(FedwardError, match="cannot reach a Dask scheduler"):
            run_experiment(small(), tmp_path, scheduler=f"127.0.0.1:{unconnected.getsockname()[1]}")
