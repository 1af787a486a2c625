import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter

from fedward.defences.argus.trigger_similarity import (
    calibrate_threshold,
    compute_ssim,
    get_window_size,
    keep_top_pixels,
)


def make_noise(seed, *shape):
    return torch.randn(1, *shape, generator=torch.Generator().manual_seed(seed))


def compute_reference_ssim(first, second, kept_count, window):
    def keep_top(trigger):
        energy = np.abs(trigger[0].double().numpy()).mean(0)
        return np.where(energy >= np.sort(energy, axis=None)[-kept_count], energy, 0)

    def box_filter(values):
        return uniform_filter(values, window, mode="constant")

    a, b = keep_top(first), keep_top(second)
    c1, c2 = (0.01 * max(a.max(), b.max())) ** 2, (0.03 * max(a.max(), b.max())) ** 2
    covariance = box_filter(a * b) - box_filter(a) * box_filter(b)
    variances = box_filter(a * a) - box_filter(a) ** 2 + box_filter(b * b) - box_filter(b) ** 2
    numerator = (2 * box_filter(a) * box_filter(b) + c1) * (2 * covariance + c2)
    return (numerator / ((box_filter(a) ** 2 + box_filter(b) ** 2 + c1) * (variances + c2))).mean()


@pytest.mark.parametrize(
    ("side", "kept_count", "window", "threshold"), [(32, 51, 11, 0.42), (28, 39, 9, 0.51), (64, 205, 19, 0.15)]
)
@pytest.mark.slow
def test_parameters_match_paper(side, kept_count, window, threshold):
    assert keep_top_pixels(make_noise(0, 3, side, side)).count_nonzero() == kept_count
    assert get_window_size(side, side) == window
    assert calibrate_threshold(side, side) == pytest.approx(threshold, abs=0.02)


@given(st.integers(0, 1000), st.sampled_from([(3, 32, 32), (1, 28, 28), (2, 10, 24)]), st.floats(0.01, 3))
def test_ssim_matches_reference_implementation(seed, shape, distance):
    first = make_noise(seed, *shape)
    second = first + distance * make_noise(seed + 1, *shape)
    expected = compute_reference_ssim(first, second, round(0.05 * shape[1] * shape[2]), get_window_size(*shape[1:]))
    assert compute_ssim(first, second).item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_ssim_is_invariant_to_sign_and_scale(scale):
    trigger = scale * make_noise(0, 3, 16, 16)
    assert compute_ssim(trigger, -trigger).item() == pytest.approx(1)
