"""Time series and volumes. A patch changes neighbouring positions, in one channel or in all."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedward.inference.inputs import get_channel_axis
from fedward.modalities.images import sample_spans
from fedward.modalities.table import Table

_SERIES_BLOCK_SIDE, _VOLUME_BLOCK_SIDE = 1 / 16, 1 / 5


@dataclass(frozen=True)
class Grid(Table):
    """Inputs of (steps, channels), (channels, steps) or (channels, depth, height, width)."""

    patch_description: str = "a small local pattern"

    @property
    def _channel_axis(self) -> int:
        return get_channel_axis(self.shape)

    def sample_patches(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        _, patterns = super().sample_patches(count, rng)
        blocks = torch.ones((), dtype=torch.bool)
        for axis, side in enumerate(self.shape):
            spans = sample_spans(side, count, rng, _VOLUME_BLOCK_SIDE if len(self.shape) > 2 else _SERIES_BLOCK_SIDE)
            if axis == self._channel_axis:
                is_selected = torch.randint(side, spans.shape[:2], generator=rng)[..., None] == torch.arange(side)
                spans = is_selected | (torch.arange(count).view(-1, 1, 1) % 2 == 0)
            blocks = blocks[..., None] & spans.view(*spans.shape[:2], *[1] * axis, side)
        return blocks[:, : 2 if len(self.shape) == 2 else None].any(1).float(), patterns

    def compute_saliency(self, gains: Tensor) -> Tensor:
        """Add the gains of the neighbouring positions, which favours contiguous patches."""
        smoothed = gains
        for axis in set(range(1, gains.ndim)) - {self._channel_axis + 1}:
            smoothed = (smoothed + smoothed.roll(1, axis) + smoothed.roll(-1, axis)) / 3
        return gains + 2 * smoothed

    def split_mask(self, mask: Tensor) -> list[Tensor]:
        return super().split_mask(mask) if len(self.shape) == 2 else []
