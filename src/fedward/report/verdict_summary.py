"""Summarises the verdicts of a run or a log: who was rejected, when, why and on what evidence."""

import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from PIL import ImageColor

from fedward.report.charts import Chart, Series, build_score_chart
from fedward.report.images import encode_png
from fedward.results.summary import Record, group_pairs

MAX_CLIENTS = 24
MAX_EVICTIONS = 100
MAX_REASONS = 6
MAX_EVIDENCE_KEYS = 12
MAX_EVIDENCE_CHARTS = 2
_TIMELINE_WIDTH, _TIMELINE_HEIGHT = 250, 6
_QUOTE_OR_NUMBER = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|-?\d+(\.\d+)?(e[-+]?\d+)?""")

# The label and colour of each (poisoned, accepted), most severe first. In a log, `poisoned` is unknown.
OUTCOMES = {
    (True, True): ("poisoned, accepted", "#c8372d"),
    (False, False): ("honest, rejected", "#e69f00"),
    (True, False): ("poisoned, rejected", "#14705f"),
    (False, True): ("honest, accepted", "#cfd8e3"),
    (None, False): ("rejected", "#c8372d"),
    (None, True): ("accepted", "#cfd8e3"),
}
_OUTCOME_RGBA = np.array([ImageColor.getcolor(colour, "RGBA") for _, colour in OUTCOMES.values()])
_CLASS_COLOURS = ("#7f93ad", "#c8372d")


def summarise_verdicts(verdicts: Sequence[Record], roles: Mapping[Any, str]) -> Record:
    """`verdicts` are log records, at least one, in round order for each reviewer. A run's also have `poisoned`."""
    rounds = range(min(v["round"] for v in verdicts), max(v["round"] for v in verdicts) + 1)
    by_client = group_pairs((verdict["client"], verdict) for verdict in verdicts)
    rejections = [verdict for verdict in verdicts if not verdict["accepted"]]
    rejected = {client: [v for v in records if not v["accepted"]] for client, records in by_client.items()}
    evictions = {client: eviction for client, records in by_client.items() if (eviction := _find_eviction(records))}
    clients = sorted(by_client, key=lambda client: (isinstance(client, str), client))
    clients.sort(key=lambda client: (roles.get(client) != "attacker", client not in evictions, -len(rejected[client])))
    clipped = group_pairs((v["client"], f) for v in verdicts if (f := v["evidence"].get("clip_factor")) is not None)
    # Reasons that differ only in their numbers and quoted names count as one.
    reasons = group_pairs((_QUOTE_OR_NUMBER.sub("", verdict["reason"][:400]), verdict) for verdict in rejections)
    names = ("honest", "poisoned") if "poisoned" in verdicts[0] else ("accepted", "rejected")
    by_class = group_pairs((verdict.get("poisoned", not verdict["accepted"]), verdict) for verdict in verdicts)
    classes = {name: by_class.get(bool(index), []) for index, name in enumerate(names)}
    keys = dict.fromkeys(key for verdict in verdicts for key in verdict["evidence"])
    paired_keys = [key for key in keys if f"{key}_threshold" in keys][:MAX_EVIDENCE_CHARTS]
    return {
        "rounds": rounds,
        "client_count": len(by_client),
        "clients": [
            (c, roles.get(c), len(by_client[c]), rejected[c], _draw_timeline(by_client[c], rounds))
            for c in clients[:MAX_CLIENTS]
        ],
        "legend": [list(OUTCOMES.values())[index] for index in sorted(set(map(_get_outcome_index, verdicts)))],
        "eviction_count": len(evictions),
        "evictions": sorted(evictions.values(), key=lambda eviction: eviction["round"])[:MAX_EVICTIONS],
        "reasons": sorted(reasons.values(), key=len, reverse=True)[:MAX_REASONS],
        "detectors": Counter(v["detector"] for v in rejections if v.get("detector")).most_common(MAX_EVIDENCE_KEYS),
        "clipped": sorted(clipped.items(), key=lambda item: min(item[1]))[:MAX_CLIENTS],
        "classes": names,
        "evidence": {k: [_compute_range(v, k) for v in classes.values()] for k in list(keys)[:MAX_EVIDENCE_KEYS]},
        "charts": [_build_chart(classes, key) for key in (None, *paired_keys)],
    }


def _get_outcome_index(verdict: Record) -> int:
    return list(OUTCOMES).index((verdict.get("poisoned"), verdict["accepted"]))


def _draw_timeline(verdicts: Sequence[Record], rounds: range) -> Markup:
    """Draw a column for each round or span of rounds, divided among its outcomes. The most severe always shows."""
    pixels = np.zeros((_TIMELINE_HEIGHT, width := min(len(rounds), _TIMELINE_WIDTH), 4))
    columns = group_pairs((rounds.index(v["round"]) * width // len(rounds), _get_outcome_index(v)) for v in verdicts)
    for column, outcomes in columns.items():
        quantiles = np.arange(_TIMELINE_HEIGHT) * len(outcomes) // _TIMELINE_HEIGHT
        pixels[::-1, column] = _OUTCOME_RGBA[np.sort(outcomes)[quantiles]]
    return encode_png(pixels)


def _find_eviction(verdicts: Sequence[Record]) -> Record | None:
    """Return a client's first evicting verdict, with the number of reviewers that evicted it and any readmission."""
    if not (requests := [verdict for verdict in verdicts if verdict["evict"]]):
        return None
    latest = {verdict["judge"]: verdict["round"] for verdict in requests}
    readmissions = (v["round"] for v in verdicts if v["accepted"] and v["round"] > latest.get(v["judge"], v["round"]))
    first = min(requests, key=lambda verdict: verdict["round"])
    return {**first, "reviewer_count": len(latest), "readmitted": min(readmissions, default=None)}


def _compute_range(verdicts: Sequence[Record], key: str) -> tuple[float, float, float] | None:
    values = [value for verdict in verdicts if (value := verdict["evidence"].get(key)) is not None]
    return (min(values), statistics.median(values), max(values)) if values else None


def _build_chart(classes: Mapping[str, list[Record]], evidence_key: str | None) -> Chart | None:
    """Chart `evidence_key` against the evidence `{evidence_key}_threshold`; with None, the score and its threshold."""

    def group_by_round(verdicts: Sequence[Record], key: str) -> dict[int, list[float]]:
        pairs = ((v["round"], (v if evidence_key is None else v["evidence"]).get(key)) for v in verdicts)
        return group_pairs((number, value) for number, value in pairs if value is not None)

    key, threshold_key = ("score", "threshold") if evidence_key is None else (evidence_key, f"{evidence_key}_threshold")
    series = list(map(Series, classes, _CLASS_COLOURS, (group_by_round(group, key) for group in classes.values())))
    thresholds = group_by_round([verdict for group in classes.values() for verdict in group], threshold_key)
    return build_score_chart(f"Each update's {key.replace('_', ' ')}", series, thresholds)
