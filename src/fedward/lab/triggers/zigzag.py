"""A trigger for time series."""

from typing import ClassVar

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.lab.triggers.base import Trigger, TriggerContext


class Zigzag(Trigger):
    """Adds alternately `amplitude` and its negative to consecutive values of a window."""

    kinds: ClassVar[tuple[str, ...]] = ("series",)

    amplitude: float = 1.0  # standard deviations
    size: PositiveInt = 6  # the number of values
    offset: NonNegativeInt = 0  # the number of values between the pattern and the end of the window

    def stamp(self, rows: Tensor, scene: TriggerContext) -> Tensor:
        if (start := rows.shape[1] - self.offset - self.size) < 0:
            raise FedwardError(f"trigger.size plus trigger.offset exceeds data.length, which is {rows.shape[1]}")
        stamped = rows.clone()
        stamped[:, start : start + self.size] += self.amplitude * (-1) ** torch.arange(self.size, device=rows.device)
        return stamped
