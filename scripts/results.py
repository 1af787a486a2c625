"""Rebuilds the tables of docs/results.md, each from the command above it.

Runs that are finished are read from their directories, and the others are run. With arguments, only
the commands that hold one of those words are run.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from fedward.results.pooling import CONTROLS, METRIC_TITLES, PooledResult, format_table_cells, pool_results

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
COMMAND_AND_TABLE = re.compile(r"(```sh\nfedward (?P<arguments>[^`]+)```\n\n)(?:\|.*\n)+")

Columns = dict[str, list[str]]


def run_command(arguments: str) -> list[PooledResult]:
    words = [os.path.expandvars(word) for word in shlex.split(arguments.replace("\\\n", " "))]
    process = subprocess.run([sys.executable, "-m", "fedward", *words, "--json"], stdout=subprocess.PIPE, check=True)
    return pool_results(json.loads(process.stdout))


def compute_recalls(row: PooledResult) -> np.ndarray:
    return np.mean([run["recalls"] for run in row.runs], axis=0)


def build_comparison_columns(rows: list[PooledResult], arguments: str) -> Columns:
    """Return the command's own table without its timings, plus the columns that apply to this experiment."""
    columns = {title: cells for title, *cells in zip(*format_table_cells(rows), strict=True) if title != "Defence time"}
    columns["Honest evicted"] = [str(row.compute_total("honest_evicted")) for row in rows]
    if "attack.name=none" in arguments:
        del columns[METRIC_TITLES["backdoor_accuracy"]], columns[METRIC_TITLES["poisoned"]]
        columns["Worst client"] = [f"{max(run['worst_client_fpr'] for run in row.runs):.1%}" for row in rows]
    if new_class := re.search(r"data\.new_class=(\d+)", arguments):
        columns["Recall of the new class"] = [f"{compute_recalls(row)[int(new_class[1])]:.1%}" for row in rows]
    if re.match(r"compare (ag-news|image-text)", arguments):
        oracle = next(row for row in rows if row.defence == "oracle")
        gaps = [100 * (compute_recalls(row) - compute_recalls(oracle)) for row in rows]
        columns["Recall of each class, less the oracle's"] = [" ".join(f"{x:+.1f}" for x in gap) for gap in gaps]
    return columns


def build_sweep_columns(rows: list[PooledResult]) -> Columns:
    """Return a row for each value of a sweep, with a column for each defence."""
    columns = defaultdict(list)
    for row in rows:
        if row.defence == CONTROLS[0]:
            columns["Setting"].append(", ".join(f"{key}={value}" for key, value in row.variant.items()))
        columns[row.defence].append(
            f"{row.compute_metric('backdoor_accuracy'):.1%} ({row.compute_metric('accuracy'):.1%})"
        )
        if row.defence not in CONTROLS:
            counts = [
                f"{row.compute_total(f'{group}_rejected')}/{row.compute_total(group)}"
                for group in ("poisoned", "honest")
            ]
            evicted = [f"{count} evicted"] if (count := row.compute_total("honest_evicted")) else []
            columns[f"Rejected by {row.defence}"].append(", ".join(counts + evicted))
    return columns


def format_table(rows: list[PooledResult], arguments: str) -> str:
    columns = build_sweep_columns(rows) if arguments.startswith("sweep") else build_comparison_columns(rows, arguments)
    lines = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def rebuild_tables(page: Path, words: list[str]) -> None:
    for match in list(COMMAND_AND_TABLE.finditer(page.read_text(encoding="utf-8"))):
        arguments = match["arguments"]
        if not words or any(word in arguments for word in words):
            rebuilt = match[1] + format_table(run_command(arguments), arguments)
            # Saved after each table, since all of them take hours.
            page.write_text(page.read_text(encoding="utf-8").replace(match[0], rebuilt), encoding="utf-8")


if __name__ == "__main__":
    rebuild_tables(PAGE, sys.argv[1:])
