"""Runs rows of the detection benchmark in closed loop, with the default defence and both controls."""

import argparse
from pathlib import Path

import torch

from benchmarks.detection.rows import BACKDOORS, ROWS, build_experiment
from benchmarks.detection.tables import print_table
from fedward.lab.study import run_study
from fedward.results.pooling import pool_results

# One attacker among five clients in each of the last eight rounds.
_SCHEDULE = {"rounds": 10, "evaluate_every": 10, "attack.start": 3, "clients.per_round": 5, "clients.twins": 0}


def measure_row(name: str, backdoor: str, seed: int, output_directory: Path) -> list[str]:
    """Return each defence's attack success rate and accuracy, and the default's rejections."""
    changes = _SCHEDULE | {"workers": 1} | ({"attack.target": 0} if name == "two-classes" else {})
    experiment = build_experiment(name, seed, backdoor, **changes)
    test_size = min(experiment.data.test_size or 1000, 1000)
    runs = run_study(experiment.with_overrides({"data.test_size": test_size}), output_directory / f"{name}-{backdoor}")
    *_, defended = results = pool_results(runs)
    rates = [f"{each.format_metric('backdoor_accuracy')} ({each.format_metric('accuracy')})" for each in results]
    return [name, backdoor, *rates, *map(defended.format_metric, ("poisoned", "honest"))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection.closed_loop", description=__doc__)
    parser.add_argument("rows", nargs="+", metavar="ROW", choices=ROWS, help=f"of {', '.join(ROWS)}")
    parser.add_argument("--backdoors", nargs="+", choices=BACKDOORS, default=["patch", "edge-case"])
    parser.add_argument("--seed", type=int, default=0, help="seeds from 100 are for tuning")
    parser.add_argument("--out", type=Path, default=Path("runs/closed-loop"), help="its finished runs are reused")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    rows = [
        measure_row(name, backdoor, arguments.seed, arguments.out)
        for name in arguments.rows
        for backdoor in arguments.backdoors
    ]
    print_table("Model | Backdoor | none | oracle | contrast | Poisoned rejected | Honest rejected", rows)


if __name__ == "__main__":
    main()
