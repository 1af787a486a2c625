"""Reads the results of a run or a study, and pools them over seeds."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedward.core.errors import FedwardError
from fedward.results.run_directory import RunDirectory, read_manifest
from fedward.results.summary import Record, compute_mean, group_pairs

CONTROLS = ("none", "oracle")
MIN_ATTACK_MARGIN = 0.4  # by which the undefended attack success rate must exceed the oracle's
METRIC_TITLES = {
    "accuracy": "Accuracy",
    "backdoor_accuracy": "Attack success rate",
    "poisoned": "Poisoned rejected (TPR)",
    "honest": "Honest rejected (FPR)",
}


def read_results(directory: Path) -> list[tuple[RunDirectory, Record]]:
    """Return each run under `directory` with its metrics, and the keys `finished`, `variant` and `error`."""
    if (directory / "run.json").exists():
        entries = [(RunDirectory(directory), Record())]
    elif (study_file := directory / "study.json").exists():
        entries = [(RunDirectory(directory / "runs" / e["name"]), e) for e in read_manifest(study_file)["runs"]]
    else:
        raise FedwardError(f"{directory} holds no run; pass the --out directory of demo, run, compare or sweep")
    results = []
    for run, entry in entries:
        if (run.path / "run.json").exists():
            status = {"finished": run.is_finished, "variant": entry.get("variant", {}), "error": entry.get("error")}
            results.append((run, run.read_result() | status))
    return results


@dataclass(frozen=True)
class PooledResult:
    """The results of one defence in one variant, over all seeds."""

    defence: str
    variant: Record
    all_runs: list[Record]
    attack_failed: bool

    @property
    def runs(self) -> list[Record]:
        """The finished runs. Only they count towards a metric."""
        return [run for run in self.all_runs if run.get("finished", True)]

    @property
    def note(self) -> str:
        notes = [f"failed: {run['error']}" for run in self.all_runs if run.get("error")][:1]
        if not notes and (unfinished_count := len(self.all_runs) - len(self.runs)):
            notes.append(f"{unfinished_count} of {len(self.all_runs)} runs unfinished")
        if self.attack_failed and self.defence not in CONTROLS:
            notes.append("the attack did not work")
        return "; ".join(notes)

    def compute_total(self, key: str) -> float:
        return sum(run[key] for run in self.runs)

    def compute_metric(self, key: str) -> float | None:
        """Return the mean of `key` over seeds; for "poisoned", "honest" or "twin", the pooled rejection rate."""
        if key not in ("poisoned", "honest", "twin"):
            return compute_mean(run[key] for run in self.runs)
        return self.compute_total(f"{key}_rejected") / count if (count := self.compute_total(key)) else None

    def format_metric(self, key: str) -> str:
        """Return a percentage with its counts, or with its standard deviation over seeds."""
        if (value := self.compute_metric(key)) is None:
            return "–"
        if f"{key}_rejected" in self.runs[0]:
            return f"{value:.1%} ({self.compute_total(f'{key}_rejected')}/{self.compute_total(key)})"
        values = [run[key] for run in self.runs if run[key] is not None]
        return f"{value:.1%}" + (f" ± {100 * statistics.stdev(values):.1f}" if len(values) > 1 else "")


def pool_results(results: Sequence[Record]) -> list[PooledResult]:
    """Group `results` by variant and then by defence, in order of first appearance."""
    rows = []
    for variant, members in group_pairs((json.dumps(r.get("variant", {})), r) for r in results).items():
        by_defence = group_pairs((result["defence"], result) for result in members)
        failed = _has_attack_failed(*([r for r in by_defence.get(c, []) if r.get("finished", True)] for c in CONTROLS))
        rows += [PooledResult(defence, json.loads(variant), runs, failed) for defence, runs in by_defence.items()]
    return rows


def _has_attack_failed(undefended: list[Record], oracle: list[Record]) -> bool:
    def get_success_rate(run: Record) -> float | None:
        """A backdoor that fades after the attack stops still counts as a success."""
        return run["backdoor_accuracy"] if (at_stop := run.get("backdoor_accuracy_at_stop")) is None else at_stop

    high, low = (compute_mean(map(get_success_rate, runs)) for runs in (undefended, oracle))
    is_attacked = any(run["poisoned"] for run in undefended)
    return is_attacked and high is not None and low is not None and high - low < MIN_ATTACK_MARGIN


def get_metric_titles(rows: Sequence[PooledResult]) -> dict[str, str]:
    """Return `METRIC_TITLES`, with the name of the main-task metric of `rows`."""
    names = dict.fromkeys(run["metric"] for row in rows for run in row.all_runs if "metric" in run)
    return METRIC_TITLES | ({"accuracy": " or ".join(names)} if names else {})


def format_variant(variant: Record) -> str:
    return ", ".join(f"{key}={value}" for key, value in variant.items())


def format_table_cells(rows: Sequence[PooledResult]) -> list[list[str]]:
    """Return the header and the cells of each row. Empty columns are omitted."""
    has_several_seeds = any(len(row.runs) > 1 for row in rows)
    columns = {
        "Setting": [format_variant(row.variant) for row in rows],
        "Defence": [row.defence for row in rows],
        "Seeds": [str(len(row.runs)) if has_several_seeds else "" for row in rows],
        **{title: [row.format_metric(key) for row in rows] for key, title in get_metric_titles(rows).items()},
        "Defence time": [f"{row.compute_metric('defence_seconds'):.1f} s" if row.runs else "–" for row in rows],
        "Note": [row.note for row in rows],
    }
    return list(map(list, zip(*([title, *cells] for title, cells in columns.items() if any(cells)), strict=True)))
