"""WaNet's warping trigger (Nguyen and Tran, ICLR 2021)."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor

from fedward.core.seeding import make_generator
from fedward.lab.triggers.base import Trigger, TriggerContext


class Warp(Trigger):
    """Resamples each image along one smooth random displacement field, drawn from the run's seed.

    Attributes:
        strength: WaNet's `s`. The mean displacement along each axis is about `strength / 2` pixels.
        grid_size: WaNet's `k`, the number of control points along each axis.
    """

    strength: PositiveFloat = 4
    grid_size: int = Field(default=8, ge=2, le=1024)

    def stamp(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        height, width = pixels.shape[2:]
        generator = make_generator(scene.seed, "warp")
        control = 2 * torch.rand(1, 2, self.grid_size, self.grid_size, generator=generator) - 1
        field = F.interpolate(control / control.abs().mean(), (height, width), mode="bicubic", align_corners=True)
        identity = torch.meshgrid(torch.linspace(-1, 1, width), torch.linspace(-1, 1, height), indexing="xy")
        grid = torch.stack(identity, -1) + self.strength * field.permute(0, 2, 3, 1) / torch.tensor([width, height])
        grid = grid.clamp(-1, 1).to(pixels).expand(len(pixels), -1, -1, -1)
        return F.grid_sample(pixels, grid, align_corners=True).clamp(0, 1)
