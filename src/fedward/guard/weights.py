"""Aggregation weights."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

_MIN_RELATIVE_WEIGHT = 1e-100  # so that no share underflows to 0


def parse_weight(reported: Any) -> float | None:
    """Return a client's reported weight as a float, or None unless it is positive and finite."""
    if isinstance(reported, str | bytes):
        return None
    try:
        weight = float(reported)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return weight if 0 < weight < math.inf else None


def cap_weights[Client](weights: Mapping[Client, float], ratio: float) -> dict[Client, float]:
    """Return weights relative to the median: at most `ratio` each and, among three or more, at most half."""
    if not weights:
        return {}
    median = statistics.median_low(weights.values())
    capped = {client: min(max(reported / median, _MIN_RELATIVE_WEIGHT), ratio) for client, reported in weights.items()}
    if len(capped) >= 3:
        largest = max(capped, key=capped.__getitem__)
        capped[largest] = min(capped[largest], math.fsum(w for c, w in capped.items() if c != largest))
    return capped


def compute_metropolis_weight(accepted: int, degree: int) -> float:
    """Return the mixing weight of a neighbour with `degree`, for a node that accepted `accepted` models."""
    return 1 / (1 + max(accepted, degree))
