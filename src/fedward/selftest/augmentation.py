"""Derives many inputs from a few, so that simulated clients do not all train on the same rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedward.core.batches import Batch, get_parts, replace_parts
from fedward.defences.contrast.probes.probe_set import ProbeSet
from fedward.modalities.textures import is_image

_CROSSOVER_RATE = 0.3  # of a row's values or words, which come from its partner
_MAX_MIXING_WEIGHT = 0.3
_MAX_DISTORTION = 0.12  # of each entry of an image's affine matrix
_MAX_GAIN_CHANGE = 0.2
_NOISE_STD = 0.5  # of each column's


def augment_inputs(source: ProbeSet, groups: Tensor, count: int) -> Batch:
    """Return `count` inputs, each a random combination of two rows of `source` that have the same entry in `groups`."""
    rows = torch.arange(count, device=groups.device) % len(groups)
    partner_rows = torch.multinomial((groups[rows, None] == groups).float(), 1)[:, 0]
    batch = source.build_batch(source.x[rows], rows)
    parts, partners = get_parts(batch), get_parts(source.build_batch(source.x[partner_rows], partner_rows))
    for index, (part, partner) in enumerate(zip(parts, partners, strict=True)):
        is_main = index == source.inputs.main
        if is_main and is_image(source.shape):
            parts[index] = _augment_images(part, partner, source.inputs.low, source.inputs.high)
        elif source.text is not None and index == source.text.part:
            is_word = torch.isin(part, source.text.word_ids) & torch.isin(partner, source.text.word_ids)
            parts[index] = _cross_over(part, partner.where(is_word, part))
        elif is_main:
            parts[index] = _cross_over(part, partner).where(source.is_code, _add_noise(part, source.x))
        elif source.text is None and "categories" in source.input_types:
            parts[index] = _cross_over(part, partner)
    return replace_parts(batch, parts)


def _cross_over(values: Tensor, partners: Tensor) -> Tensor:
    return partners.where(torch.rand(values.shape, device=values.device) < _CROSSOVER_RATE, values)


def _add_noise(values: Tensor, population: Tensor) -> Tensor:
    """Add Gaussian noise with the covariance of `population`, and keep the mean, the covariance and the range."""
    mean, weights = population.mean(0), torch.randn(len(values), len(population)).to(values)
    noise = torch.tensordot(weights, population - mean, 1) / len(population) ** 0.5
    noisy = mean + (1 - _NOISE_STD**2) ** 0.5 * (values - mean) + _NOISE_STD * noise
    return noisy.clamp(population.amin(0), population.amax(0))


def _augment_images(images: Tensor, partners: Tensor, low: Tensor, high: Tensor) -> Tensor:
    weights, gains = torch.rand(2, len(images), 1, 1, 1, device=images.device)
    mixed = images.lerp(partners, _MAX_MIXING_WEIGHT * weights)
    matrices = (torch.eye(2, 3) + _MAX_DISTORTION * (2 * torch.rand(len(images), 2, 3) - 1)).to(images)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    distorted = F.grid_sample(mixed, grid, "nearest", "border", align_corners=False)
    return (low + (distorted - low) * (1 + _MAX_GAIN_CHANGE * (2 * gains - 1))).minimum(high)
