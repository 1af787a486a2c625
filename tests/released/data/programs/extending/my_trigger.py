"""fedward run tiny --set attack.trigger=my_trigger:Frame --set trigger.value=0.5"""

import torch.nn.functional as F
from pydantic import Field

from fedward.lab.triggers.base import Trigger


class Frame(Trigger):
    """A grey border, one pixel wide."""

    value: float = Field(default=1, ge=0, le=1)

    def stamp(self, pixels, scene):
        return F.pad(pixels[:, :, 1:-1, 1:-1], (1, 1, 1, 1), value=self.value)
