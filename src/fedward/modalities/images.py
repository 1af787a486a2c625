"""Images of (channels, height, width). Their perturbations are small blocks, noise and stripes."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedward.modalities.textures import generate_images

_BLOCKS_PER_PATCH = 4  # so that one forward pass tests several positions
_BLOCK_SIDE = 1 / 8


@dataclass(frozen=True)
class Images:
    shape: tuple[int, ...]
    patch_description: str = "a small patch"

    def sample_patches(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        channels = self.shape[0]
        # Sampled beyond [0, 1] and clamped, so that the extremes are frequent.
        intensities = 1.6 * torch.rand(count, 1, 1, 1, generator=rng) - 0.2
        rows, columns = (sample_spans(side, count, rng, _BLOCK_SIDE) for side in self.shape[1:])
        masks = (rows[..., None] & columns[..., None, :]).any(1, keepdim=True)
        intensities = intensities + 0.4 * (torch.rand(count, channels, 1, 1, generator=rng) - 0.5) * (channels > 1)
        binary_noise = (torch.rand(masks.shape, generator=rng) > 0.5).float()
        return masks.float(), torch.where(
            torch.arange(count).view(-1, 1, 1, 1) % 4 == 0, binary_noise, intensities.clamp(0, 1)
        )

    def sample_blends(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        patterns = torch.rand(count, *self.shape, generator=rng)
        channels, height, width = self.shape
        stripe_count = count // 2
        cycles, phase = torch.rand(2, stripe_count, 1, 1, 1, generator=rng)
        coordinates = torch.where(
            torch.arange(stripe_count).view(-1, 1, 1, 1) % 2 == 0,
            torch.arange(width) / width,
            torch.arange(height)[:, None] / height,
        )
        waves = torch.sin(2 * math.pi * (12 * cycles * coordinates + phase))
        patterns[count - stripe_count :] = (0.5 + 0.5 * waves).expand(-1, channels, -1, -1)
        return torch.ones_like(patterns[:, :1]), patterns

    def compute_saliency(self, gains: Tensor) -> Tensor:
        """Add the gains of the neighbouring pixels, which favours contiguous patches."""
        gains = gains.sum(1, keepdim=True)
        return gains + 2 * F.avg_pool2d(gains, 3, 1, 1)

    def reduce_to_mask(self, values: Tensor) -> Tensor:
        return values.amax(0, keepdim=True)

    def split_mask(self, mask: Tensor) -> list[Tensor]:
        return []

    def generate_ood(self, count: int, rng: torch.Generator) -> Tensor:
        return generate_images(count, self.shape, rng)


def sample_spans(side: int, count: int, rng: torch.Generator, fraction: float) -> Tensor:
    """Return each block's mask along one axis: (count, blocks, side). Some blocks touch the border."""
    size = max(2, round(side * fraction))
    starts = torch.rand(count, _BLOCKS_PER_PATCH, 1, generator=rng) * (side + size // 2) - 0.75 * size
    offsets = torch.arange(side) - starts.round().clamp(0, side - size)
    return (offsets >= 0) & (offsets < size)
