"""Prints the default defence's detection rates at first sight, on cached banks of client updates."""

import argparse
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.detection.banks import get_bank_context, iterate_bank
from benchmarks.detection.rows import HELD_OUT_BACKDOORS, ROWS
from benchmarks.detection.scoring import score_bank
from benchmarks.detection.tables import print_table

Record = dict[str, Any]


def format_rate(flags: Iterable[bool]) -> str:
    values = list(flags)
    return f"{np.mean(values):.1%} ({sum(values)}/{len(values)})" if values else ""


def is_rejected(record: Record) -> bool:
    return record["margin"] > 0 or record["is_inconsistent"]


def group_records(records: list[Record], get_key: Callable[[Record], str]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[get_key(record)].append(record)
    return groups


def split_records(records: list[Record]) -> tuple[list[Record], list[Record]]:
    """Return the poisoned and the honest records."""
    return [r for r in records if "target" in r], [r for r in records if "target" not in r]


def summarise_records(records: list[Record], cutoff: float) -> list[str]:
    poisoned, honest = split_records(records)
    labels, margins = ["target" in record for record in records], [record["margin"] for record in records]
    return [
        format_rate(record["margin"] > cutoff for record in poisoned),
        f"{roc_auc_score(labels, margins):.3f}" if poisoned else "",
        format_rate(map(is_rejected, poisoned)),
        format_rate(map(is_rejected, honest)),
        f"{np.mean([record['seconds'] for record in records]):.2f}",
    ]


def measure_without_detector(records: list[Record], name: str | None) -> str:
    """Return the TPR at 1% FPR of the highest z-score of the other detectors."""
    poisoned, honest = (
        np.array([max((z for key, z in r["z_scores"].items() if key != name), default=-np.inf) for r in part])
        for part in split_records(records)
    )
    return format_rate(poisoned > np.quantile(honest, 0.99, method="higher"))


def print_report(records: list[Record]) -> None:
    """Print the tables. "At 1% FPR" uses one cut-off for all rows, as a deployed guard has one threshold."""
    poisoned, honest = split_records(records)
    cutoff = np.quantile([record["margin"] for record in honest], 0.99)
    rows = group_records(records, lambda record: record["row"] + " (held out)" * (not ROWS[record["row"]].tuning_seeds))
    print_table(
        "Model | TPR at 1% FPR | AUROC | Poisoned rejected | Honest rejected | CPU seconds per reply",
        ([name, *summarise_records(group, cutoff)] for name, group in (rows | {"all": records}).items()),
    )
    backdoors = group_records(poisoned, lambda record: record["type"].partition("/")[0])
    print_table(
        "Backdoor | Rejected: slow IID attacker | Rejected: data poisoning",
        (
            [
                name + " (held out)" * (name in HELD_OUT_BACKDOORS),
                *(
                    format_rate(is_rejected(r) for r in group if r["type"].endswith(style))
                    for style in ("slow", "data")
                ),
            ]
            for name, group in sorted(backdoors.items())
        ),
    )
    print_table(
        "Honest client | Rejected | Accepted at less than half weight",
        (
            [
                name,
                format_rate(map(is_rejected, group)),
                format_rate(r["is_held"] and not is_rejected(r) for r in group),
            ]
            for name, group in sorted(group_records(honest, lambda record: record["type"]).items())
        ),
    )
    names = [None, *sorted({name for record in records for name in record["z_scores"]})]
    print_table(
        "Without the detector | TPR at 1% FPR", ([n or "none", measure_without_detector(records, n)] for n in names)
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", choices=ROWS, help=f"of {', '.join(ROWS)}; by default, all")
    parser.add_argument("--seed", type=int, default=0, help="seeds from 100 are for tuning")
    parser.add_argument("--generations", type=int, default=1, help="of special clients, each for two rounds")
    parser.add_argument("--detectors", nargs="+", default=(), metavar="NAME", help="by default, all")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE", help="of contrast/config.py")
    parser.add_argument("--cache", type=Path, default=Path("runs/banks"), help="the directory of the banks")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # Adam's moments of unused weights slow a CPU tenfold
    records, changes = [], tomllib.loads("\n".join(arguments.set))
    for name in arguments.rows or ROWS:
        rounds = iterate_bank(arguments.cache, name, arguments.seed, arguments.generations)
        scored = score_bank(get_bank_context(name, arguments.seed), rounds, arguments.detectors, **changes)
        records += [record | {"row": name} for record in scored]
    print_report(records)


if __name__ == "__main__":
    main()
