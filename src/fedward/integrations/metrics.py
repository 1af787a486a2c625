"""Makes the metrics that clients report safe to aggregate."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def average_metrics(records: Sequence[Mapping[str, Any]], weights: Sequence[float]) -> dict[str, Any]:
    """Return the weighted mean of each metric that at least half of `records` report, finite and with one shape."""
    means: dict[str, Any] = {}
    shapes = [_get_finite_shapes(record) for record in records]
    for (key, shape), count in Counter(item for each in shapes for item in each.items()).most_common():
        if 2 * count >= len(records) and key not in means:
            indices = [index for index, each in enumerate(shapes) if each.get(key) == shape]
            shares = np.array([weights[index] for index in indices]) / max(weights[index] for index in indices)
            means[key] = (shares / shares.sum() @ np.array([records[index][key] for index in indices], float)).tolist()
    return means


def align_metrics(records: Sequence[Mapping[str, Any]], weights: Sequence[float]) -> list[dict[str, Any]]:
    """Return `records` with the keys of `average_metrics`. The mean replaces a missing or invalid value."""
    means = average_metrics(records, weights)
    return [
        {key: record[key] if shapes.get(key) == np.shape(mean) else mean for key, mean in means.items()}
        for record, shapes in zip(records, map(_get_finite_shapes, records), strict=True)
    ]


def _get_finite_shapes(record: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {key: np.shape(value) for key, value in record.items() if np.isfinite(np.asarray(value, float)).all()}
