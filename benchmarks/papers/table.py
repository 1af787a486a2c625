"""Formats the measured and the published figures as one Markdown table."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.papers.cells import Cell
from fedward.results.pooling import CONTROLS
from fedward.results.run_directory import RunDirectory
from fedward.results.summary import Record, compute_mean, group_pairs, summarise_run

_DETECTION_METRICS = ("tpr", "fpr", "backdoor_accuracy")
_PUBLISHED_COLUMNS = {"none, published": ("undefended_backdoor_accuracy",), "indicator, published": _DETECTION_METRICS}
_LEGEND = """\
Percentages. A defence: TPR / FPR / backdoor accuracy (main-task accuracy), from the first poisoned round on.
A control: backdoor accuracy (main-task accuracy). * The run is unfinished. A mean is over the cells that have a figure.
The published backdoor accuracy of pixel and blend includes the target class, so about 10 means no backdoor."""


def read_published(cell: Cell, clean_rounds: int) -> Record:
    """Return the paper's figures as fractions: those after `clean_rounds`, or else the mean of its three rows."""
    with Path(__file__).with_name("published.csv").open(encoding="utf-8") as stream:
        rows = [row for row in csv.DictReader(stream) if (row["attack"], row["trigger"]) == cell]
    rows = [row for row in rows if int(row["clean_rounds"]) == clean_rounds] or rows
    keys = [key for metrics in _PUBLISHED_COLUMNS.values() for key in metrics]
    return {key: compute_mean(float(row[key]) / 100 for row in rows) for key in keys}


def read_measured(directory: RunDirectory, attack_start: int) -> Record:
    """Return the metrics of the stored rounds from `attack_start` on. The earlier rounds are the same in all cells."""
    rounds = directory.read_rounds()[attack_start - 1 :]
    attackers = {verdict["client"] for record in rounds for verdict in record["verdicts"] if verdict["poisoned"]}
    metrics = summarise_run(rounds, attackers=sorted(attackers), twins=())
    return metrics | {"unfinished": not directory.is_finished}


def compute_tpr_at_fpr(verdicts: Iterable[Record], fpr: float) -> float | None:
    """Return the TPR of the lowest cut-off on score minus threshold that at most `fpr` of honest replies exceed."""
    margins = group_pairs((verdict["poisoned"], _get_margin(verdict)) for verdict in verdicts)
    if len(margins) < 2:
        return None
    cutoff = np.quantile(margins[False], 1 - fpr, method="inverted_cdf")
    return compute_mean(margin > cutoff for margin in margins[True])


def _get_margin(verdict: Record) -> float:
    if verdict["score"] is None or verdict["threshold"] is None:  # such as an evicted client's
        return -math.inf if verdict["accepted"] else math.inf
    return verdict["score"] - verdict["threshold"]


def format_table(measured: Mapping[str, Sequence[Record]], cells: Sequence[Cell], clean_rounds: int) -> str:
    """Return a row for each of `cells`, and their means. `measured` has each defence's metrics for each cell."""
    published = [read_published(cell, clean_rounds) for cell in cells]
    columns = {"Attack": [cell.attack for cell in cells] + ["mean"], "Trigger": [cell.trigger for cell in cells] + [""]}
    for defence, records in measured.items():
        columns[defence] = _format_column(
            records, ("backdoor_accuracy",) if defence in CONTROLS else _DETECTION_METRICS
        )
    columns |= {title: _format_column(published, metrics) for title, metrics in _PUBLISHED_COLUMNS.items()}
    rows = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{_LEGEND}"


def _format_column(records: Sequence[Record], metrics: Sequence[str]) -> list[str]:
    mean = {key: compute_mean(record.get(key) for record in records) for key in (*metrics, "accuracy", "unfinished")}
    return [_format_entry(record, metrics) for record in (*records, mean)]


def _format_entry(record: Record, metrics: Sequence[str]) -> str:
    entry = " / ".join("–" if record[key] is None else f"{100 * record[key]:.1f}" for key in metrics)
    if record.get("accuracy") is not None:
        entry += f" ({100 * record['accuracy']:.1f})"
    return entry + (" *" if record.get("unfinished") else "")
