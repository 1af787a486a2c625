"""The base class of attacks that choose a label for each triggered input."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.lab.attacks.base import Attack, Job
from fedward.lab.triggers.natural import NaturalTrigger


class Relabelling(Attack):
    """Passes the poisoned part of each batch to `_poison_inputs`."""

    def train(self, job: Job) -> None:
        if isinstance(job.trigger, NaturalTrigger):
            attack = job.experiment.attack
            raise FedwardError(
                f"{attack.name} needs a trigger that modifies an image, and {attack.trigger} replaces it; "
                "set attack.trigger to pixel, patch, blend, sine or warp"
            )
        job.train(replace(job.clean, transform=partial(self._edit_batch, job)), momenta=job.momenta)

    def _edit_batch(self, job: Job, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        count, pixels, labels = job.count_poisoned(labels), pixels.clone(), labels.clone()
        if count:
            self._poison_inputs(job, pixels[:count], labels[:count])
        return pixels, labels

    def _poison_inputs(self, job: Job, pixels: Tensor, labels: Tensor) -> None:
        """Apply the trigger to `pixels` and change `labels`, both in place."""
        raise NotImplementedError
