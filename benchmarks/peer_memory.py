"""Whether a networked peer's memory is flat over many rounds.

Four `fedward peer run` processes, all neighbours, train a CNN on the bundled sample. One has poisoned data, so
questions and answers flow too. After each round, one honest node's resident memory is read from /proc (Linux).
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fedward.data.load import load_dataset
from fedward.defences import DEFAULT_PEER_DEFENCE
from fedward.network.founding import write_group

NAMES = ("measured", "second", "third", "attacker")
EXAMPLE_COUNT = 128
WINDOW = 20  # rounds; the first window is the warm-up
MAX_GROWTH = 0.02


def write_data(directory):
    train = load_dataset("fashion-sample").train
    shards = np.random.default_rng(0).permutation(len(train))[: EXAMPLE_COUNT * len(NAMES)].reshape(len(NAMES), -1)
    for name, rows in zip(NAMES, shards, strict=True):
        x, y = train.x.numpy()[rows], train.y.numpy()[rows]
        if name == "attacker":
            x[::3, :, -4:, -4:], y[::3] = 255, 7
        np.savez(directory / f"{name}.npz", x=x, y=y)


def measure_rounds(directory, rounds, defence):
    """For each round of the measured node: its resident MiB, its open files and its record."""
    write_group(directory, NAMES, deadline=3600)
    write_data(directory)
    with ExitStack() as processes:
        nodes = []
        for name in NAMES:
            command = f"-m fedward peer run --roster roster.toml --key {name}.key --data {name}.npz --model cnn"
            command += f" --classes 10 --rounds {rounds + 1} --defence {defence} --device cpu --json"
            output = subprocess.DEVNULL if nodes else subprocess.PIPE
            environment = {**os.environ, "OMP_NUM_THREADS": "1"}
            nodes.append(
                subprocess.Popen([sys.executable, *command.split()], cwd=directory, stdout=output, env=environment)
            )
            processes.enter_context(nodes[-1])
            processes.callback(nodes[-1].terminate)
        process = Path(f"/proc/{nodes[0].pid}")
        for _ in range(rounds):  # the node runs one more, so that it is not measured while it exits
            record = json.loads(nodes[0].stdout.readline())
            pages = int((process / "statm").read_text().split()[1])
            yield pages * os.sysconf("SC_PAGE_SIZE") / 2**20, len(list((process / "fd").iterdir())), record


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--defence", default=DEFAULT_PEER_DEFENCE)
    options = parser.parse_args()
    if options.rounds < 3 * WINDOW:
        parser.error(f"--rounds must be at least {3 * WINDOW}")
    with TemporaryDirectory() as directory:
        memory, files, records = zip(*measure_rounds(Path(directory), options.rounds, options.defence), strict=True)
    print("rounds    median MiB   max MiB   max open files")
    for start in range(0, options.rounds, WINDOW):
        span = slice(start, start + WINDOW)
        figures = f"{statistics.median(memory[span]):10.1f}  {max(memory[span]):8.1f}  {max(files[span]):15}"
        print(f"{start + 1:3}-{start + len(memory[span]):<4}  {figures}")
    ratio = statistics.median(memory[-WINDOW:]) / statistics.median(memory[WINDOW : 2 * WINDOW])
    counts = {key: sum(len(record[key]) for record in records) for key in ("accepted", "rejected", "missing", "silent")}
    print(f"{options.defence}: {counts}")
    print(f"last {WINDOW} rounds / rounds {WINDOW + 1}-{2 * WINDOW}: {ratio:.4f}")
    sys.exit(ratio > 1 + MAX_GROWTH)


if __name__ == "__main__":
    main()
