"""A real NVFlare job, with a server process and three client processes.

NVFlare's listeners are on loopback, but it finds free ports by binding to all interfaces, and its own address by
connecting a UDP socket to 10.255.255.255. Neither is configurable, so the job runs in a private network namespace
whose only interface is loopback.
"""

import json
import os
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

from fedward import Guard

JOB_DIRECTORY = Path(__file__).with_name("nvflare_job")
EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/flower"
TEST_TIMEOUT = 600  # seconds; only a hang takes this long
LOOPBACK_SETUP = 'ip link set lo up && ip address add 10.255.255.255/32 dev lo && exec "$@"'
# The PID namespace ends the job's processes with the test.
ISOLATE = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--mount-proc",
    "--kill-child",
    "sh",
    "-c",
    LOOPBACK_SETUP,
    "sh",
]


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="NVFlare 2.9 refuses to start on Python 3.15")
def test_real_job_rejects_attacker_and_ends_without_backdoor(tmp_path, monkeypatch):
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"], check=False).returncode:
        pytest.skip("needs unshare, iproute2 and permission to create a network namespace")
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    task = import_module("guarded_app.task")
    torch.manual_seed(0)
    model, (x, y) = task.build_model(), task.load_examples("server")
    task.train_model(model, x, y, epochs=2)
    torch.save(model.state_dict(), tmp_path / "initial.pt")
    np.savez(tmp_path / "probes.npz", x=x[:128].numpy())
    guard = Guard(model, probes=x[:128], seed=1)
    guard.save(tmp_path / "guard.safetensors")  # the job resumes from it, which fixes the seed

    python_path = os.pathsep.join([str(EXAMPLE_DIRECTORY), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": python_path}
    command = [*ISOLATE, sys.executable, "job.py", tmp_path]
    subprocess.run(command, cwd=JOB_DIRECTORY, env=environment, timeout=TEST_TIMEOUT, check=True)

    server_directory = tmp_path / "job/server"
    verdicts = map(json.loads, (server_directory / "simulate_job/verdicts.jsonl").read_text().splitlines())
    assert [(verdict["round"], verdict["client"], verdict["accepted"]) for verdict in verdicts] == [
        (round, site, site != "site-1") for round in (1, 2) for site in ("site-1", "site-2", "site-3")
    ]
    assert (server_directory / "log.txt").read_text().count("fedward: rejected site site-1") == 2
    final_state = torch.load(server_directory / "simulate_job/app_server/FL_global_model.pt")["model"]
    assert not final_state["9.bias"].equal(model.state_dict()["9.bias"])
    scores = task.evaluate_state(final_state)
    assert scores["accuracy"] > 0.75
    assert scores["backdoor-accuracy"] < 0.2
    guard.load(tmp_path / "guard.safetensors")
    assert guard.round == 2
