"""BackdoorIndicator's pixel trigger."""

from pydantic import Field
from torch import Tensor

from fedward.lab.triggers.base import Trigger, TriggerContext

_ROWS, _COLUMNS = [0, 1, 2, 2, 2], [2, 1, 0, 1, 2]


class Pixel(Trigger):
    """Five pixels at the top left, in every channel."""

    value: float = Field(default=1, ge=0, le=1)

    def stamp(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        stamped = pixels.clone()
        stamped[:, :, _ROWS, _COLUMNS] = self.value
        return stamped
