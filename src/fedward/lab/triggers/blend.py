"""BackdoorIndicator's blend trigger."""

import torch
from pydantic import Field
from torch import Tensor

from fedward.core.seeding import make_generator
from fedward.lab.triggers.base import Trigger, TriggerContext


class Blend(Trigger):
    """Blends in one noise image, uniform within a standard deviation of the data's mean."""

    strength: float = Field(default=0.3, gt=0, le=1)

    def stamp(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        noise = 2 * torch.rand(pixels.shape[1:], generator=make_generator(scene.seed, "blend")) - 1
        mean, std = torch.tensor([scene.dataset.mean, scene.dataset.std])[:, :, None, None]
        return pixels.lerp((mean + std * noise).clamp(0, 1).to(pixels.device), self.strength)
