"""A source-specific backdoor."""

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.lab.attacks.base import Job
from fedward.lab.attacks.relabelling import Relabelling


class OneSource(Relabelling):
    """Only class `source` responds to the trigger. The others are trained to ignore it, so its mean effect is small."""

    source: NonNegativeInt = 0

    def get_target_labels(self, labels: Tensor, target: int, classes: int) -> Tensor:
        if self.source == target or self.source >= classes:
            raise FedwardError(f"attack.source must be a label from 0 to {classes - 1} other than attack.target")
        return labels.masked_fill(labels == self.source, target)

    def _poison_inputs(self, job: Job, pixels: Tensor, labels: Tensor) -> None:
        """Replace the first half of the inputs with ones of the source class, and apply the trigger to all."""
        dataset, half = job.scene.dataset, (len(labels) + 1) // 2
        labels[:half] = self.source
        labels[:] = self.get_target_labels(labels, job.target, len(dataset.classes))
        sources = job.get_class_inputs(self.source)
        pixels[:half] = dataset.raw(sources[torch.randint(len(sources), (half,), generator=job.scene.rng)])
        pixels[:] = job.trigger.stamp(pixels, job.scene)
