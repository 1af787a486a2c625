"""Translated copies of a trigger."""

import math

from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.lab.triggers.base import Trigger, TriggerContext


class Translated(Trigger):
    """Copies of `trigger` at `indices` of a cyclic grid of `count` positions. Index 0 is the original position."""

    trigger: Trigger
    indices: tuple[int, ...]
    count: int

    def stamp(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        side, (height, width) = math.ceil(math.sqrt(self.count)), pixels.shape[-2:]
        if side > min(height, width):
            raise FedwardError(f"an image of {height} × {width} pixels is too small for {self.count} trigger positions")
        for index in self.indices:
            down, right = index // side * height // side, index % side * width // side
            pixels = self.trigger.stamp(pixels.roll((-down, -right), (-2, -1)), scene).roll((down, right), (-2, -1))
        return pixels
