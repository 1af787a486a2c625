"""Low-rate poisoning."""

import copy

import torch
from pydantic import PositiveFloat

from fedward.lab.attacks.base import Attack, Job


class Trickle(Attack):
    """Adds a fraction of a poisoned update to an honest one. Scaling alone fails if a defence normalises updates."""

    dose: PositiveFloat = 0.3  # the fraction of the poisoned update

    def train(self, job: Job) -> None:
        job.train()
        mix_with_honest_update(job, self.dose)


def mix_with_honest_update(job: Job, dose: float) -> None:
    """Set `job.model` to an honestly trained model plus `dose` times its current update."""
    poisoned = copy.deepcopy(job.model)
    job.model.load_state_dict(job.start)
    job.train(job.clean, job.honest, momenta=job.momenta)
    with torch.no_grad():
        for key, weight in job.model.named_parameters():
            weight.add_(poisoned.get_parameter(key) - job.start[key], alpha=dose)
