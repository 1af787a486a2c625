"""The example app, on a real SuperLink and SuperNodes that listen on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

import pytest
import torch
from flwr.app import Context, RecordDict
from integrations.grids import LocalGrid

from fedward.core.seeding import seed_global_rng

APP = Path(__file__).parents[2] / "examples/flower"
CONFIG = tomllib.loads((APP / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
TEST_TIMEOUT = 600  # seconds: only a hang takes this long


@pytest.fixture
def task(monkeypatch):
    monkeypatch.syspath_prepend(APP)
    return import_module("guarded_app.task")


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def start_process(command, environment, log):
    with log.open("w") as stream:
        process = subprocess.Popen(command, env=environment, stdout=stream, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def wait_for_port(port, process, log):
    deadline = time.monotonic() + TEST_TIMEOUT
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    pytest.fail(f"the SuperLink did not start:\n{log.read_text()}")


@pytest.fixture
def flwr(tmp_path):
    """Starts a federation, and gives a function that runs a `flwr` command against it."""
    port, *node_ports = find_free_ports(1 + CONFIG["nodes"])
    (home := tmp_path / "flwr").mkdir()
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "test"\n[superlink.test]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    }

    def run_flwr(*arguments):
        completed = subprocess.run(
            ["flwr", *arguments], env=environment, capture_output=True, text=True, timeout=TEST_TIMEOUT
        )
        assert completed.returncode == 0, completed.stdout + completed.stderr
        return completed.stdout

    with ExitStack() as stack:
        loopback, log = ["--insecure", "--host", "127.0.0.1", "--port"], tmp_path / "superlink.log"
        wait_for_port(
            port, stack.enter_context(start_process(["flower-superlink", *loopback, str(port)], environment, log)), log
        )
        for partition, node_port in enumerate(node_ports):
            node = [*loopback, str(node_port), "--superlink", f"127.0.0.1:{port}", "--node-config"]
            log = tmp_path / f"supernode-{partition}.log"
            stack.enter_context(
                start_process(["flower-supernode", *node, f"partition-id={partition}"], environment, log)
            )
        yield run_flwr


@pytest.mark.slow
def test_real_run_ends_without_backdoor(flwr, task, tmp_path):
    output = flwr("run", str(APP), "test", "--stream", "--run-config", f'out="{tmp_path}" seed=1')
    # `flwr run` exits 0 even where the server crashed.
    (run,) = json.loads(flwr("list", "test", "--format", "json"))["runs"]
    assert run["status"] == "finished:completed", output

    scores = task.evaluate_state(torch.load(tmp_path / "model.pt", weights_only=True))
    assert scores["accuracy"] > 0.75
    assert scores["backdoor-accuracy"] < 0.2

    verdicts = [json.loads(line) for line in (tmp_path / "verdicts.jsonl").read_text().splitlines()]
    assert len(verdicts) == CONFIG["rounds"] * CONFIG["nodes"]
    flagged_nodes = [verdict["client"] for verdict in verdicts if verdict["target"] == task.TARGET_LABEL]
    attacker = max(flagged_nodes, key=flagged_nodes.count)
    assert flagged_nodes.count(attacker) == CONFIG["rounds"]
    assert all(verdict["accepted"] for verdict in verdicts if verdict["client"] != attacker)
    assert f"fedward: rejected node {attacker}" in output
    assert "fedward-rejected-nodes" in output


@pytest.mark.slow
def test_attack_succeeds_without_guard(task, tmp_path):
    client, server = (import_module(f"guarded_app.{side}_app").app for side in ("client", "server"))
    config = CONFIG | {"guard": False, "out": str(tmp_path)}

    def build_node(partition):
        return lambda message: client(message, Context(1, 2, {"partition-id": partition}, RecordDict(), config)).content

    with seed_global_rng("unguarded"):
        server(
            LocalGrid({2 + i: build_node(i) for i in range(CONFIG["nodes"])}), Context(1, 1, {}, RecordDict(), config)
        )
    assert task.evaluate_state(torch.load(tmp_path / "model.pt", weights_only=True))["backdoor-accuracy"] > 0.6
