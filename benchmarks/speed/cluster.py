"""Two Dask workers against one, with a real scheduler on loopback."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from distributed import Client

from benchmarks.speed.harness import Result, require, time_call
from benchmarks.speed.rounds import make_experiment
from fedward.lab.study import run_experiment, run_study

_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def measure(quick):
    images, rounds = (16, 1) if quick else (600, 2)
    experiment = make_experiment("federated", "cnn", 10, images, 2).with_overrides({"rounds": rounds, "attack": None})
    warm_up = experiment.with_overrides({"rounds": 1, "training.steps": 1})
    workloads = {
        "`compare`, 4 runs": partial(run_study, experiment, seeds=2),
        "one run's clients": lambda out, **options: [
            run_experiment(experiment.with_overrides({"rounds": 4 * rounds}), out, **options)
        ],
    }
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        address_file = str(Path(directory, "scheduler.json"))

        def start(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, "--scheduler-file", address_file, *_LOOPBACK]
            stack.callback(stack.enter_context(subprocess.Popen(command, cwd=directory, stderr=log)).terminate)

        def time_workload(workload):
            return time_call(partial(workload, tempfile.mkdtemp(dir=directory), scheduler=client.scheduler.address))

        log = stack.enter_context(Path(directory, "log").open("w"))
        start("scheduler", "--port", "0")
        client = stack.enter_context(Client(scheduler_file=address_file, timeout=60))
        timings = []
        for workers in (1, 2):
            start("worker", "--nthreads", "1", "--local-directory", str(workers))
            client.wait_for_workers(workers, timeout=60)
            time_workload(partial(run_experiment, warm_up))  # a worker pays for its imports once, not for each study
            timings.append({name: time_workload(workload) for name, workload in workloads.items()})
        client.close()
    for name in workloads:
        (one, expected), (two, results) = (by_name[name] for by_name in timings)
        require(_drop_timings(results) == _drop_timings(expected), "two workers and one worker gave different results")
        measured = f"{one:.1f} s with one worker, {two:.1f} s with two"
        yield Result(f"Dask: {name}", measured, f"{one / two:.2f}×", "1.7×", one >= 1.7 * two)


def _drop_timings(results):
    require(not any(result.get("error") for result in results), f"a run failed: {results}")
    return [{key: value for key, value in result.items() if "seconds" not in key} for result in results]
