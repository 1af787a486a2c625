"""Rows of features, and any other input that is not an image. A patch changes a few arbitrary values."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_CHANGED_FRACTION = 0.08


@dataclass(frozen=True)
class Table:
    shape: tuple[int, ...]
    patch_description: str = "changing a few features"

    def sample_patches(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        ones = (1,) * len(self.shape)
        levels = (1.6 * torch.rand(count, *ones, generator=rng) - 0.2).clamp(0, 1)
        sort_keys = torch.rand(count, math.prod(self.shape), generator=rng)
        masks = sort_keys.argsort(1).argsort(1) < math.ceil(_CHANGED_FRACTION * sort_keys.shape[1])
        extremes = (torch.rand(count, *self.shape, generator=rng) > 0.5).float()
        patterns = torch.where(torch.arange(count).view(-1, *ones) % 4 == 0, extremes, levels)
        return masks.view(count, *self.shape).float(), patterns

    def sample_blends(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        patterns = self.generate_ood(count, rng)
        return torch.ones_like(patterns), patterns

    def compute_saliency(self, gains: Tensor) -> Tensor:
        return gains

    def reduce_to_mask(self, values: Tensor) -> Tensor:
        return values

    def split_mask(self, mask: Tensor) -> list[Tensor]:
        odd = (mask > 0).flatten().cumsum(0).view_as(mask) % 2
        return [mask * odd, mask * (1 - odd)] if mask.any() else []

    def generate_ood(self, count: int, rng: torch.Generator) -> Tensor:
        return torch.rand(count, *self.shape, generator=rng)
