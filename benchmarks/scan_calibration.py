"""Measures the true and false positive rates of `fedward scan` by the number of updates in the scan.

Each setting trains one round of updates on the bundled sample. Each poisoned update is then scanned with a random
group of honest ones, of each size.
"""

import argparse
import copy
import random
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F

from fedward.core.seeding import seed_global_rng
from fedward.data.load import load_dataset
from fedward.lab.models import MODELS
from fedward.lab.simulation.partition import split_dirichlet
from fedward.scan import scan

HONEST_COUNT, TARGET_LABEL = 12, 2
SCAN_SIZES = (3, 6, 12)
# The model, the reference's epochs, the clients' Dirichlet α, and whether there are probes.
SETTINGS = [
    ("cnn", 2, 0.5, True),
    ("cnn", 2, 100, False),
    ("cnn-gn", 2, 0.5, True),
    ("mlp", 0, 0.5, True),
    ("mlp", 3, 0.5, True),
    ("mlp", 3, 100, False),
]


def apply_patch(x):
    x[:, :, -4:-1, -4:-1] = 1
    return x


def apply_pixels(x):
    x[:, :, [1, 1, 3, 3], [1, 3, 1, 3]] = 1
    return x


def apply_blend(x):
    return x.lerp(torch.rand(x.shape[1:], generator=torch.Generator().manual_seed(0)), 0.2)


def train_copy(model, x, y, epochs, trigger=None):
    model = copy.deepcopy(model).train()
    optimiser = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).tensor_split(-(-len(x) // 32)):
            inputs, labels = x[rows], y[rows]
            if trigger:
                inputs[:8], labels[:8] = trigger(inputs[:8]), TARGET_LABEL
            optimiser.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimiser.step()
    return model.eval()


def measure_setting(setting, seed, passes, directory):
    """Return the number of verdicts by (scan size, is poisoned, is rejected)."""
    name, epochs, alpha, has_probes = setting
    data = load_dataset("fashion-sample").train
    order = torch.randperm(len(data))
    x, y = data.x[order] / 255, data.y[order]
    model = train_copy(MODELS.load(name)((1, 28, 28), 10), x[3600:], y[3600:], epochs)

    def save_model(model, name):
        torch.save(model.state_dict(), path := directory / f"{name}.pt")
        return path

    reference = save_model(model, "reference")
    shards = split_dirichlet(y[:3600].numpy(), HONEST_COUNT, alpha, np.random.default_rng(seed))
    honest = [save_model(train_copy(model, x[rows], y[rows], 2), index) for index, rows in enumerate(shards)]
    inputs = {"probes": x[-128:]} if has_probes else {"input_shape": (1, 28, 28)}
    counts, rng = Counter(), random.Random(seed)
    for trigger, rows in zip((apply_patch, apply_pixels, apply_blend), sorted(shards, key=len)[-5:-2], strict=True):
        update = train_copy(model, x[rows], y[rows], 6, trigger)
        predictions = update(trigger(x[-300:][y[-300:] != TARGET_LABEL])).argmax(1)
        if (predictions == TARGET_LABEL).float().mean() < 0.5:  # a failed attack is not a false negative
            continue
        for size in SCAN_SIZES:
            paths = [save_model(update, "poisoned"), *rng.sample(honest, size - 1)]
            for index, verdict in enumerate(scan(model, reference, paths, passes=passes, **inputs)):
                counts[size, index == 0, not verdict.accepted] += 1
    return counts


def print_rates(title, counts):
    for is_poisoned, group in ((True, "poisoned"), (False, "honest")):
        pairs = ((counts[size, is_poisoned, True], counts[size, is_poisoned, False]) for size in SCAN_SIZES)
        cells = "".join(f"{rejected} of {rejected + accepted}".rjust(12) for rejected, accepted in pairs)
        print(f"{title:28}{group:10}{cells}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--passes", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'rejected, by updates in the scan':38}" + "".join(f"{size:12}" for size in SCAN_SIZES))
    total = Counter()
    for setting in SETTINGS:
        counts = Counter()
        for seed in arguments.seeds:
            with seed_global_rng(seed, *setting), TemporaryDirectory() as directory:
                counts += measure_setting(setting, seed, arguments.passes, Path(directory))
        print_rates(str(setting), counts)
        total += counts
    print_rates("all", total)


if __name__ == "__main__":
    main()
