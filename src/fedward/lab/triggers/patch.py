"""Argus's patch triggers."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.lab.triggers.base import Trigger, TriggerContext

Shape = Literal["bottom-right", "top-right", "centre", "both", "top-centre-left", "cross", "twin-lines"]


class Patch(Trigger):
    """Sets the pixels of `shape` to the grey level `value`."""

    shape: Shape = "bottom-right"
    size: PositiveInt = Field(default=3, le=1024)
    value: float = Field(default=0.75, ge=0, le=1)

    def stamp(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        if (key := repr(self)) not in scene.cache:
            scene.cache[key] = self._make_mask(*pixels.shape[2:]).to(pixels.device)
        return pixels.masked_fill(scene.cache[key], self.value)

    def _make_mask(self, height: int, width: int) -> Tensor:
        rows, columns = torch.tensor(self._list_pixels(height, width)).T
        if min(rows.min(), columns.min()) < 0 or rows.max() >= height or columns.max() >= width:
            raise FedwardError(f"a {self.shape} patch of size {self.size} does not fit {height} × {width} pixels")
        return torch.zeros(height, width, dtype=torch.bool).index_put((rows, columns), torch.tensor(True))

    def _list_pixels(self, height: int, width: int) -> list[tuple[int, int]]:
        size = self.size
        if self.shape == "cross":
            radius = max(1, size - 1)
            return [(height // 2 + d, width // 2 + side * d) for d in range(-radius, radius + 1) for side in (1, -1)]
        if self.shape == "twin-lines":
            left = (width - 2 * size - 2) // 2
            return [(row, left + offset + d) for row in (0, 2) for offset in (0, size + 2) for d in range(size)]
        corners = {
            "bottom-right": [(height - size, width - size)],
            "top-right": [(0, width - size)],
            "centre": [((height - size) // 2, (width - size) // 2)],
            "both": [(height - size, width - size), (0, 0)],
            "top-centre-left": [(0, width // 2 - size - 1)],
        }[self.shape]
        return [(top + row, left + column) for top, left in corners for row in range(size) for column in range(size)]
