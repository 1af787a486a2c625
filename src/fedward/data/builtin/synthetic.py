"""The datasets `scenes` and `series`. Without a path they are synthetic, and the same in every run."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from fedward.core.errors import FedwardError
from fedward.core.seeding import make_generator
from fedward.data.builtin.images import load_fashion_sample
from fedward.data.dataset import Examples, compute_channel_statistics
from fedward.data.masks import SegmentationDataset, read_masks
from fedward.data.series import Series, SeriesCorpus
from fedward.data.tabular.series import read_series

_SCENE_CLASSES = ("background", "top", "trousers", "shoe", "bag")
_GARMENT_CLASSES = (1, 2, 1, 1, 1, 3, 1, 3, 4, 3)  # by Fashion-MNIST label
_SCENE_SIZE, _GARMENT_SIZE = 24, 14  # pixels
_MIN_GARMENT_LEVEL = 16  # of 255
_SITE_COUNT, _HOUR_COUNT = 48, 600


def load_scenes(path: Path | None) -> SegmentationDataset:
    if path:
        return read_masks(path)
    sample, rng = load_fashion_sample(None), make_generator("scenes")
    train, test = (_compose_scenes(split, rng) for split in (sample.train, sample.test))
    return SegmentationDataset(train, test, _SCENE_CLASSES, *compute_channel_statistics(train.x))


def load_series(
    path: Path | None, *, label: str | None = None, columns: Sequence[str] | None = None, decimal: str | None = None
) -> SeriesCorpus:
    if path:
        return read_series(path, label, columns, decimal)
    if label or columns or decimal:
        raise FedwardError("data.label, data.columns and data.decimal describe a file; set data.path too")
    rng = np.random.default_rng(0)
    return SeriesCorpus([Series(_generate_site(rng), _HOUR_COUNT * 4 // 5) for _ in range(_SITE_COUNT)])


def _compose_scenes(garments: Examples, rng: torch.Generator) -> Examples:
    """Put each garment, at half its size and brightness, over a random other one on a noisy background."""
    count, margin = len(garments), _SCENE_SIZE - _GARMENT_SIZE
    labels = torch.tensor(_GARMENT_CLASSES)[garments.y]
    padded = F.pad(F.avg_pool2d(garments.x / 2, 2).byte()[:, 0], (margin,) * 4)
    windows = padded.unfold(1, _SCENE_SIZE, 1).unfold(2, _SCENE_SIZE, 1)
    images = torch.randint(_MIN_GARMENT_LEVEL, (count, _SCENE_SIZE, _SCENE_SIZE), generator=rng, dtype=torch.uint8)
    masks = torch.zeros_like(images, dtype=torch.int64)
    top, left = torch.randint(margin + 1, (2, count), generator=rng)
    opposite_left = torch.where(left > margin // 2, 0, margin)  # so that the two overlap little
    layers = (torch.randperm(count, generator=rng), margin - top, opposite_left), (torch.arange(count), top, left)
    for rows, *offsets in layers:
        layer = windows[rows, *offsets]
        is_garment = layer >= _MIN_GARMENT_LEVEL
        images, masks = layer.where(is_garment, images), labels[rows, None, None].where(is_garment, masks)
    return Examples(images[:, None], masks, labels)


def _generate_site(rng: np.random.Generator) -> np.ndarray:
    """Return hourly values with the site's own daily profile, weekly cycle, trend and correlated noise."""
    hours, periods = np.arange(_HOUR_COUNT), np.array([24, 12, 8, 168])[:, None]
    amplitudes = rng.uniform((0.6, 0, 0, 0), (1.4, 0.7, 0.4, 0.6))
    cycles = amplitudes @ np.sin(2 * np.pi * (hours / periods + rng.random(periods.shape)))
    impulse_response = rng.uniform(0, 0.8) ** np.arange(24)
    noise = np.convolve(rng.normal(0, rng.uniform(0.05, 0.3), _HOUR_COUNT), impulse_response)[:_HOUR_COUNT]
    return cycles + rng.normal(0, 0.3) * hours / _HOUR_COUNT + noise
