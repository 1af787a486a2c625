"""The similarity of two recovered triggers, and its null distribution."""

from collections.abc import Collection
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedward.modalities.textures import is_image

_PAPER_WINDOWS = {28: 9, 32: 11, 64: 19}
_CALIBRATION_PAIRS = 4000
_CALIBRATION_VALUES = 2**23  # fewer pairs for large images, whose similarity varies far less
_FIELD_SIGMA = 2.0
_SPARSE_THRESHOLD = 0.5  # for tokens and tabular features, where unrelated triggers rarely overlap

Trigger = tuple[Tensor, Collection[int]]  # a perturbation and token ids


def compare_triggers(first: Trigger, second: Trigger) -> tuple[float, float]:
    """Return the similarity of two triggers, and the default threshold for their modality."""
    (change, words), (other_change, other_words) = first, second
    if words or other_words:
        shared_count = len(set(words) & set(other_words))
        return shared_count / max(1, min(len(words), len(other_words))), _SPARSE_THRESHOLD
    if is_image(change.shape):
        return compute_ssim(change[None], other_change[None]).item(), calibrate_threshold(*change.shape[1:])
    return torch.cosine_similarity(change.flatten(), other_change.flatten(), 0).item(), _SPARSE_THRESHOLD


def get_window_size(height: int, width: int) -> int:
    """Return the paper's SSIM window size, or for other image sizes an odd number near a third of the side."""
    side = min(height, width)
    return _PAPER_WINDOWS.get(side, max(3, int(0.32 * side) | 1))


def keep_top_pixels(triggers: Tensor) -> Tensor:
    """Return each trigger's channel-mean magnitude, with all but the top 5% zeroed: (n, c, h, w) -> (n, h, w)."""
    energy = triggers.abs().mean(1).flatten(1)
    largest = energy.topk(max(1, round(0.05 * energy.shape[1])))
    return torch.zeros_like(energy).scatter(1, largest.indices, largest.values).view(-1, *triggers.shape[2:])


def compute_ssim(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean SSIM of the triggers' top pixels: (n, c, h, w), (n, c, h, w) -> (n,)."""
    a, b = keep_top_pixels(first), keep_top_pixels(second)
    # SSIM does not change when both maps are scaled alike, and at a peak of 1 nothing can overflow.
    peak = torch.maximum(a.amax((1, 2)), b.amax((1, 2))).clamp_min(1e-30).view(-1, 1, 1)
    a, b = a / peak, b / peak
    height, width = a.shape[1:]
    window = get_window_size(height, width)
    moments = torch.stack([a, b, a * a, b * b, a * b])
    moments = _make_box_filter(height, window).to(a) @ moments @ _make_box_filter(width, window).to(a)
    mean_a, mean_b, square_a, square_b, product = moments
    c1, c2 = 0.01**2, 0.03**2
    luminance = (2 * mean_a * mean_b + c1) / (mean_a**2 + mean_b**2 + c1)
    structure = (2 * (product - mean_a * mean_b) + c2) / (square_a - mean_a**2 + square_b - mean_b**2 + c2)
    return (luminance * structure).mean((1, 2))


@cache
def calibrate_threshold(height: int, width: int, quantile: float = 0.99) -> float:
    """Return the `quantile` of the SSIM between independent Gaussian random fields."""
    from scipy.ndimage import gaussian_filter

    pairs = min(_CALIBRATION_PAIRS, max(100, _CALIBRATION_VALUES // (height * width)))
    rng = np.random.default_rng(0)
    samples = []
    for _ in range(pairs // 50):
        noise = rng.standard_normal((2, 50, 1, height, width), dtype=np.float32)
        # Zero padding: mirrored edges have more variance, which would draw both fields' top pixels there.
        fields = gaussian_filter(noise, _FIELD_SIGMA, mode="constant", axes=(3, 4))
        samples.append(compute_ssim(*torch.from_numpy(fields)))
    return torch.cat(samples).quantile(quantile).item()


def _make_box_filter(size: int, window: int) -> Tensor:
    """Return the matrix of a zero-padded moving average along one axis."""
    return ((torch.arange(size)[:, None] - torch.arange(size)).abs() <= window // 2) / window
