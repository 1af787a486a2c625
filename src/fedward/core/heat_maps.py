"""Reduces a perturbation of any shape to a small image, for reports and the verdict log."""

import base64
import math
from typing import Any

import numpy as np

MAX_HEAT_MAP_SIDE = 64


def reduce_to_plane(perturbation: np.ndarray) -> np.ndarray:
    """Return a 2-D array. Channels and downsampled pixels keep the value of largest magnitude."""
    perturbation = np.nan_to_num(perturbation.astype(np.float64), posinf=0, neginf=0).squeeze()
    if perturbation.ndim < 2 or not perturbation.size:
        side = max(1, math.ceil(math.sqrt(perturbation.size)))
        perturbation = np.pad(perturbation.ravel(), (0, side * side - perturbation.size)).reshape(side, side)
    elif perturbation.ndim == 3 and perturbation.shape[-1] <= 4 < perturbation.shape[0]:
        perturbation = np.moveaxis(perturbation, -1, 0)
    layers = perturbation.reshape(-1, *perturbation.shape[-2:])
    high, low = layers.max(0), layers.min(0)
    step = math.ceil(max(high.shape) / MAX_HEAT_MAP_SIDE)
    for axis in (0, 1):
        starts = np.arange(0, high.shape[axis], step)
        high, low = np.maximum.reduceat(high, starts, axis), np.minimum.reduceat(low, starts, axis)
    return np.where(high >= -low, high, low)


def serialize_plane(perturbation: np.ndarray) -> dict[str, Any]:
    """Return `reduce_to_plane` as JSON: its width, and its values scaled to int8, in base64."""
    plane = reduce_to_plane(perturbation)
    values = (127 * plane / (np.abs(plane).max() or 1)).round().astype(np.int8)
    return {"width": plane.shape[1], "int8": base64.b64encode(values.tobytes()).decode()}


def deserialize_plane(record: dict[str, Any]) -> np.ndarray:
    """Invert `serialize_plane`, but for the scale."""
    return np.frombuffer(base64.b64decode(record["int8"]), np.int8).reshape(-1, record["width"])
