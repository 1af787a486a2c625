"""Compares the self-test's rates with those of the detection benchmark's clients, which train on real shards."""

import argparse
import time
from pathlib import Path

import torch

from benchmarks.detection.__main__ import is_rejected, split_records
from benchmarks.detection.banks import WARM_UP_ROUNDS, get_bank_context, iterate_bank
from benchmarks.detection.rows import ROWS
from benchmarks.detection.scoring import score_bank
from benchmarks.detection.tables import print_table
from fedward import run_self_test
from fedward.selftest.result import Rate

_LABELLED_COUNT = 2048
_HEADER = (
    "Model | Data | Poisoned rejected: clients | Self-test | Difference | Honest rejected: clients | Self-test | "
    "Outcome | CPU seconds"
)


def format_rate(rate: Rate) -> str:
    return "" if rate.value is None else f"{rate.value:.0%} ({rate.count}/{rate.total})"


def compare_row(name: str, cache: Path, seed: int, data_choices: list[str]) -> list[list[str]]:
    """Return a line of the table for each of `data_choices`. It counts the kinds of backdoor that both sides have."""
    context, rounds = get_bank_context(name, seed), list(iterate_bank(cache, name, seed, 1))
    poisoned, honest = split_records(score_bank(context, rounds))
    dataset, rows, lines = context.dataset, context.common_rows[:_LABELLED_COUNT], []
    labelled = {"inputs": dataset.normalise(dataset.raw(dataset.train.x[rows])), "labels": dataset.train.y[rows]}
    for data in data_choices:
        start, model = time.process_time(), context.make_model(rounds[WARM_UP_ROUNDS].broadcast)
        options = context.get_guard_inputs(context.server_rows) | (labelled if data == "labelled" else {})
        result = run_self_test(model, seed=seed, **options)
        groups = {kind: group.rejected for kind, group in result.backdoors.items() if kind in ROWS[name].backdoors}
        expected = Rate.from_flags([is_rejected(r) for r in poisoned if r["type"].partition("/")[0] in groups])
        actual = Rate.from_flags([index < rate.count for rate in groups.values() for index in range(rate.total)])
        difference = "" if None in (actual.value, expected.value) else f"{100 * (actual.value - expected.value):+.0f}"
        false_positives = map(
            format_rate, (Rate.from_flags(list(map(is_rejected, honest))), result.false_positive_rate)
        )
        rates = format_rate(expected), format_rate(actual), difference, *false_positives
        lines.append([name, data, *rates, result.outcome, f"{time.process_time() - start:.0f}"])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.self_test", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", choices=ROWS, help=f"of {', '.join(ROWS)}; by default, all")
    parser.add_argument("--data", nargs="+", choices=("probes", "labelled"), default=["probes", "labelled"])
    parser.add_argument("--seed", type=int, default=0, help="seeds from 100 are for tuning")
    parser.add_argument("--cache", type=Path, default=Path("runs/banks"), help="the directory of the banks")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    tables = (compare_row(name, arguments.cache, arguments.seed, arguments.data) for name in arguments.rows or ROWS)
    print_table(_HEADER, (line for lines in tables for line in lines))


if __name__ == "__main__":
    main()
