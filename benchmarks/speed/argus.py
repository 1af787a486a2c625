"""Argus's scan of neighbours' models, beside a label-by-label one that uses the same images."""

from functools import partial
from statistics import median

import torch

from benchmarks.speed.harness import CORES, Result, require, run_in_process, time_call
from benchmarks.speed.plain import argus as plain
from fedward.core.seeding import make_generator
from fedward.defences.argus.defence import Argus, build_scan_plan
from fedward.defences.argus.scan import run_scan
from fedward.inference.runner import ModelRunner
from fedward.lab.config.settings import Experiment
from fedward.lab.execution.workers import start_workers
from fedward.lab.simulation.context import get_context
from fedward.lab.simulation.tasks import pretrain_model, train_client

# (model, models scanned, images to train on, repeats)
CASES = [("cnn", 12, 6000, 3), ("resnet18", CORES, 640, 1)]


def measure(quick):
    for model, count, images, repeats in [("cnn", 2, 640, 1)] if quick else CASES:
        settings = {"model.name": model, "clients.count": max(4, count), "data.train_size": images}
        settings |= {"pretrain.epochs": 1, "training.steps": 5, "attack.trigger": "patch", "attack.share": 0.3}
        experiment = Experiment(mode="peers", device="cpu").with_overrides(
            settings | {"data.even_sizes": True, "attack.epochs": 2}
        )
        states, fedward_seconds, findings = run_in_process(partial(_time_fedward, experiment, count, repeats))
        plain_seconds, expected = run_in_process(partial(_time_plain, experiment, states, repeats))
        for finding, (target, success, trigger) in zip(findings, expected, strict=True):
            require((finding.target, finding.success) == (target, success), "the scans found different labels or rates")
            require(torch.dist(finding.trigger, trigger) <= 0.02 * trigger.norm(), "the scans found different triggers")
        yield Result(
            f"Argus's scan, `{model}`: for each of {count} models",
            f"Fedward {1000 * fedward_seconds / count:,.0f} ms, plain {1000 * plain_seconds / count:,.0f} ms",
            f"{plain_seconds / fedward_seconds:.1f}× plain",
            "3×",
            plain_seconds >= 3 * fedward_seconds,
        )


def _get_scan_inputs(experiment):
    """Return a node's images, their labels and range, which of them to use, and the step."""
    context, argus = get_context(experiment), Argus()
    rows = context.shards[0][: experiment.probes]
    x, labels = context.get_guard_inputs(rows)["probes"], context.dataset.train.y[rows]
    return x, labels, x.max() - x.min(), build_scan_plan(argus, labels, 10, make_generator("scan")), argus.step_size


def _time_fedward(experiment, count, repeats):
    context = get_context(experiment)
    nodes = list(dict.fromkeys([*context.attackers, *range(count)]))[:count]
    with start_workers(experiment, count) as workers:
        run, start = workers.map if workers else map, pretrain_model(experiment)
        trained = run(partial(train_client, experiment, 1), nodes, [start] * count, [{} for _ in nodes])
        states = [result.state for result in trained]
        task = partial(_scan_state, ModelRunner(context.make_model()), _get_scan_inputs(experiment))
        runs = [time_call(lambda: list(run(task, states))) for _ in range(repeats)]
    return states, median(seconds for seconds, _ in runs), runs[0][1]


def _scan_state(runner, scan_inputs, state):
    model = runner.build(state)
    return run_scan(lambda images, rows: model(images), *scan_inputs)


def _time_plain(experiment, states, repeats):
    model, scan_inputs = get_context(experiment).make_model().eval().requires_grad_(False), _get_scan_inputs(experiment)

    def scan_one(state):
        model.load_state_dict(state)
        return plain.scan(model, *scan_inputs)

    runs = [time_call(lambda: list(map(scan_one, states))) for _ in range(repeats)]
    return median(seconds for seconds, _ in runs), runs[0][1]
