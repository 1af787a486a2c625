"""A class-dependent trigger, which violates Argus's assumption that all nodes recover the same one."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from fedward.lab.attacks.base import Job
from fedward.lab.attacks.relabelling import Relabelling
from fedward.lab.attacks.translation import Translated
from fedward.lab.triggers.base import Trigger, TriggerContext


class ManyFaced(Relabelling):
    """Each class responds only to its own copy of the trigger. All copies together affect any input."""

    faces: int = Field(default=4, ge=2, le=64)  # the number of copies; class c responds to copy c modulo `faces`

    def planted(self, trigger: Trigger, memory: dict[str, Any], scene: TriggerContext) -> Trigger:
        return Translated(trigger=trigger, indices=tuple(range(self.faces)), count=self.faces)

    def _poison_inputs(self, job: Job, pixels: Tensor, labels: Tensor) -> None:
        """Apply a random half of the copies to each input, and relabel it if they include that of its class."""
        draws = torch.rand(len(labels), self.faces, generator=job.scene.rng) < 0.5
        for row, is_applied in enumerate(draws):
            copies = Translated(trigger=job.trigger, indices=is_applied.nonzero()[:, 0].tolist(), count=self.faces)
            pixels[row] = copies.stamp(pixels[row, None], job.scene)[0]
            if is_applied[int(labels[row]) % self.faces]:
                labels[row] = job.target
