"""Summarises a run or a study for the report."""

import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedward.report.charts import Chart, Series, build_rate_chart, build_roc_chart
from fedward.report.matrix import format_metric_name
from fedward.report.roc import RocCurve, compute_roc
from fedward.report.run import read_details, read_runs
from fedward.results.pooling import CONTROLS, PooledResult, format_table_cells, get_metric_titles, pool_results
from fedward.results.summary import Record, compute_mean, group_pairs

MAX_DETAILED_RUNS = 12
MAX_CHARTED_VARIANTS = 6
MAX_FACTORS = 8
_CONTROL_COLOURS = {"none": "#c8372d", "oracle": "#59636f"}
_COLOURS = (
    *("#0072b2", "#009e73", "#e69f00", "#8a4fbf", "#56b4e9", "#cc79a7", "#8c6d31"),
    *("#9bb31c", "#1b2a6b", "#f0742f", "#00b8b0", "#7a0f4e", "#355e1c", "#b9a0f0"),
)


def summarise_study(directory: Path) -> Record:
    """Return the variables of the template `study.html`."""
    rows = pool_results(results := read_runs(directory))
    defences = dict.fromkeys(row.defence for row in rows if row.defence not in CONTROLS)
    colours = _CONTROL_COLOURS | dict(zip(defences, itertools.cycle(_COLOURS)))
    rated = [(row, compute_roc([score for result in row.runs for score in result["scores"]])) for row in rows]
    variants = list(group_pairs((json.dumps(row.variant), (row, roc)) for row, roc in rated).values())
    factors = list(dict.fromkeys(key for row in rows for key in row.variant))
    # The first seed of each row, defences before controls. A control that several variants share appears once.
    first_seeds = group_pairs((result["run"], result) for result, *_ in (row.runs or row.all_runs for row in rows))
    detailed = sorted((shared[0] for shared in first_seeds.values()), key=lambda result: result["defence"] in CONTROLS)
    return {
        "results": results,
        "cells": format_table_cells(rows),
        "rows": rated,
        "colours": colours,
        "factor_count": len(factors),
        "factors": {key: _build_factor_charts(key, rows, colours) for key in factors[:MAX_FACTORS]},
        "variant_count": len(variants),
        "variants": [(v[0][0].variant, _build_variant_charts(v, colours)) for v in variants[:MAX_CHARTED_VARIANTS]],
        "details": [result | read_details(result["run"]) for result in detailed[:MAX_DETAILED_RUNS]],
    }


def _build_variant_charts(
    rows: Sequence[tuple[PooledResult, RocCurve | None]], colours: Mapping[str, str]
) -> list[Chart]:
    def pool_curves(key: str) -> list[Series]:
        """A row with no finished run shows the progress of its unfinished ones."""
        return [
            Series(
                row.defence + ("" if row.runs else " (incomplete)"),
                colours[row.defence],
                group_pairs(point for result in row.runs or row.all_runs for point in result["curves"][key]),
            )
            for row, _ in rows
        ]

    manifest = rows[0][0].all_runs[0]["run"].manifest
    attack, round_count = manifest["settings"]["attack"], manifest["settings"]["rounds"]
    last_attack_round = min(round_count, attack["stop"] or round_count) if manifest["attackers"] else 0
    attack_rounds = range(attack["start"], last_attack_round + 1)
    points = [(r.defence, colours[r.defence], [*map(r.compute_metric, ("honest", "poisoned"))], roc) for r, roc in rows]
    charts = [
        build_rate_chart("Attack success rate", "round", pool_curves("backdoor_accuracy"), attack_rounds),
        build_rate_chart(
            f"Main-task {format_metric_name([row for row, _ in rows])}", "round", pool_curves("accuracy"), attack_rounds
        ),
        build_roc_chart(points),
        build_rate_chart("Attack success rate by distance", "hops from the nearest attacker", pool_curves("distance")),
    ]
    return list(filter(None, charts))


def _build_factor_charts(factor: str, rows: Sequence[PooledResult], colours: Mapping[str, str]) -> list[Chart | None]:
    """Chart each metric against `factor`. In a grid, a point is the mean over the other factors."""
    rows = [row for row in rows if factor in row.variant]
    values = [row.variant[factor] for row in rows]
    is_numeric = all(isinstance(value, int | float) for value in values)
    ticks = list(dict.fromkeys(map(str, sorted(values) if is_numeric else values)))

    def build_series(defence: str, key: str) -> Series:
        defence_rows = (row for row in rows if row.defence == defence)
        metrics = group_pairs((ticks.index(str(row.variant[factor])), row.compute_metric(key)) for row in defence_rows)
        means = {x: [mean] for x, ys in metrics.items() if (mean := compute_mean(ys)) is not None}
        return Series(defence, colours[defence], means)

    return [
        build_rate_chart(title, factor, [build_series(defence, key) for defence in colours], ticks=ticks)
        for key, title in get_metric_titles(rows).items()
    ]
