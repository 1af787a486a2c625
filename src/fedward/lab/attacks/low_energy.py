"""An attack that evades contrast's label energy."""

from dataclasses import replace
from functools import partial

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from fedward.lab.attacks.base import Attack, Job
from fedward.lab.training.loop import cross_entropy


class LowEnergy(Attack):
    """Flattens each layer's spectrum, and imitates an honest client whose largest class is the target."""

    penalty: NonNegativeFloat = 0.3  # on the Schatten 4-norm of each matrix's update, which its spike dominates
    target_share: float = Field(default=0.4, ge=0, le=1)  # of the clean inputs, replaced with the target class's

    def train(self, job: Job) -> None:
        loader = replace(job.clean, transform=partial(self._poison_batch, job))
        job.train(loader, loss=partial(self._compute_loss, job), momenta=job.momenta)

    def _poison_batch(self, job: Job, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        count = round(self.target_share * (len(labels) - job.count_poisoned(labels)))
        inputs, kept = job.get_class_inputs(job.target), len(labels) - count
        extra = job.scene.dataset.raw(inputs[torch.randint(len(inputs), (count,), generator=job.scene.rng)])
        return job.poison(torch.cat([pixels[:kept], extra]), torch.cat([labels[:kept], labels[kept:] * 0 + job.target]))

    def _compute_loss(self, job: Job, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        updates = [(weight - job.start[key]).flatten(1) for key, weight in model.named_parameters() if weight.ndim > 1]
        spikes = sum(((update @ update.T).square().sum() + 1e-12) ** 0.25 for update in updates)
        return cross_entropy(model, x, y) + self.penalty * spikes
