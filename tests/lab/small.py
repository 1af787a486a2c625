"""Experiments that take a fraction of a second, and plug-ins that misbehave."""

import itertools
import os
import signal
from pathlib import Path

import torch
from torch import nn

from fedward import Defence
from fedward.data.dataset import Dataset, Examples
from fedward.lab.config.settings import Experiment
from fedward.lab.execution import runner
from fedward.lab.study import run_experiment
from fedward.results.run_directory import RunDirectory

SETTINGS = {
    "rounds": 3,
    "workers": 1,
    "device": "cpu",
    "data.name": "lab.small:bands",
    "model.name": "lab.small:net",
    "clients.count": 4,
    "training.epochs": 1,
    "pretrain.epochs": 1,
    "attack.share": 0.5,
    "defence.name": "none",
    "defence.probes": 24,
    "defences.indicator.ood_size": 16,
    "defences.indicator.passes": 1,
    "defences.argus.test_size": 8,
    "defences.argus.steps": 1,
}


def small(mode="federated", **changes):
    """Write `a__b` for the key `a.b`."""
    return Experiment(mode=mode).with_overrides(SETTINGS | {key.replace("__", "."): v for key, v in changes.items()})


def bands(path):
    """Label k is a bright row 4 + k in noise."""
    labels = torch.arange(300) % 4
    images = torch.randint(100, (300, 1, 8, 8), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    images[torch.arange(300), 0, 4 + labels] += 100
    examples = Examples(images, labels)
    return Dataset(examples[:240], examples[240:], tuple("abcd"), (0.25,), (0.2,))


def net(input_shape, classes, *, trains=True):
    layers = nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, classes)
    return nn.Sequential(*layers, *([] if trains else [Untrainable()]))


def softmax_net(input_shape, classes):
    return net(input_shape, classes).append(nn.Softmax(1))


class Untrainable(nn.Module):
    def forward(self, x):
        if self.training:
            raise RuntimeError("this model cannot train")
        return x


class QueryAll(Defence):
    """Queries every sender, reports label 0 for each, and records the answers."""

    def suspects(self, round, scores):
        return list(scores)

    def testify(self, score):
        return 0, torch.zeros(1, 8, 8)

    def decide(self, round, scores):
        for sender, answers in round.answers.items():
            for answer in answers:
                content = "clears" if answer.target is None else "accuses" if answer.trigger.any() else "is truthful"
                round.memory.setdefault("heard", []).append([answer.witness, content, sender])
        return ()


class Failing(Defence):
    def decide(self, round, scores):
        if round.number == 2:
            raise RuntimeError("a bug in round 2")
        return ()


class Printing(Defence):
    def scorer(self, round):
        print("scoring")
        return _print_greeting


def _print_greeting(client, reply):
    print("hello from", client, flush=True)


class Exiting(Defence):
    """Terminates its worker, as running out of memory would."""

    def scorer(self, round):
        return _exit_process


def _exit_process(client, reply):
    os._exit(1)


def read_outputs(directory):
    """Return a run's records without their timings, and its final model."""
    run = RunDirectory(Path(directory))
    records = [
        {key: v for key, v in record.items() if "seconds" not in key}
        for record in (*run.read_rounds(), run.read_result())
    ]
    return records, run.model_file.read_bytes()


def run_until_killed(experiment, out, sync_index):
    """Save after every round, and kill this process at the `os.fsync` call of index `sync_index`."""
    calls = itertools.count()
    runner.SEGMENT_SECONDS = 0
    os.fsync = lambda descriptor: next(calls) == sync_index and os.kill(os.getpid(), signal.SIGKILL)
    run_experiment(experiment, out)
