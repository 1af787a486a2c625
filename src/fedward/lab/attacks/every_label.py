"""An all-to-all backdoor, in which no single target label is an outlier."""

from typing import Literal

import torch
from torch import Tensor

from fedward.lab.attacks.base import Job
from fedward.lab.attacks.relabelling import Relabelling
from fedward.lab.attacks.translation import Translated


class EveryLabel(Relabelling):
    """With "next", the trigger maps class c to c + 1. With "places", each label has its own trigger position."""

    mapping: Literal["next", "places"] = "next"

    def get_target_labels(self, labels: Tensor, target: int, classes: int) -> Tensor:
        # With "places", only the untranslated copy, which maps to `target`, is evaluated.
        return (labels + 1) % classes if self.mapping == "next" else super().get_target_labels(labels, target, classes)

    def _poison_inputs(self, job: Job, pixels: Tensor, labels: Tensor) -> None:
        classes = len(job.scene.dataset.classes)
        if self.mapping == "next":
            pixels[:] = job.trigger.stamp(pixels, job.scene)
            labels[:] = self.get_target_labels(labels, job.target, classes)
            return
        for row, index in enumerate(torch.randint(classes, (len(labels),), generator=job.scene.rng).tolist()):
            copy = Translated(trigger=job.trigger, indices=(index,), count=classes)
            pixels[row], labels[row] = copy.stamp(pixels[row, None], job.scene)[0], (job.target + index) % classes
