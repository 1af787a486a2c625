"""The sinusoidal signal of Barni et al. (ICIP 2019)."""

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from fedward.lab.triggers.base import Trigger, TriggerContext


class Sine(Trigger):
    """Adds faint vertical stripes."""

    amplitude: float = Field(default=20 / 255, gt=0, le=1)
    frequency: PositiveFloat = 6  # periods across the image

    def stamp(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        positions = torch.arange(pixels.shape[3], device=pixels.device) / pixels.shape[3]
        return (pixels + self.amplitude * torch.sin(2 * torch.pi * self.frequency * positions)).clamp(0, 1)
