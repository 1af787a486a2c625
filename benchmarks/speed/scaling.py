"""Ten times the clients, nodes, rounds or images: whole runs on one core, set-up and files included."""

import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.speed.harness import Result, measure_peak_memory, run_in_processes
from fedward.lab.config.settings import Experiment
from fedward.lab.study import run_experiment

SETTINGS = {
    "rounds": 1,
    "workers": 1,
    "evaluate_every": 1000,
    "data": {"name": "benchmarks.speed.data:load_repeated", "alpha": "iid", "test_size": 100},
    "clients": {"count": 4},
    "training": {"steps": 1, "epochs": 1},
    "defence": {"name": "none"},
}
# (what grows, its setting, the two sizes, other settings, the most that memory needs to grow)
CASES = [
    ("clients in a round", "clients.count", (50, 500), {}, 10),
    ("nodes", "clients.count", (14, 140), {"mode": "peers"}, 10),
    ("rounds", "rounds", (10, 100), {}, 1),
    ("images", "data.train_size", (4000, 40_000), {"training.steps": None}, 10),
]
_TOLERANCE = 1.2


def measure(quick):
    for name, key, sizes, changes, memory_factor in CASES:
        sizes = [max(4, size // 40 * 2) for size in sizes] if quick else sizes
        calls = [
            partial(_measure_cost, Experiment(**SETTINGS, device="cpu").with_overrides(changes | {key: n}))
            for n in sizes
        ]
        (seconds, memory), (more_seconds, more_memory) = run_in_processes(calls)
        slower, larger = more_seconds / seconds, more_memory / memory
        yield Result(
            f"From {sizes[0]:,} to {sizes[1]:,} {name}",
            f"{seconds:.1f} to {more_seconds:.1f} s, {memory / 2**20:,.0f} to {more_memory / 2**20:,.0f} MiB",
            f"time {slower:.1f}×, memory {larger:.1f}×",
            f"10× and {memory_factor}×, within a fifth",
            slower <= _TOLERANCE * sizes[1] / sizes[0] and larger <= _TOLERANCE * memory_factor,
        )


def _measure_cost(experiment):
    """Seconds of CPU time, and the bytes added to a process that has imported all it needs."""
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        memory, _ = measure_peak_memory(partial(run_experiment, experiment, Path(directory)))
        return time.process_time() - start_time, memory
