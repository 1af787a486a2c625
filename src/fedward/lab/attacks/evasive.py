"""An attack that evades trigger inversion, as used by contrast and Argus."""

from dataclasses import replace
from functools import partial

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from fedward.core.seeding import make_generator
from fedward.lab.attacks.base import Attack, Job
from fedward.lab.attacks.updates import scale_update


class Evasive(Attack):
    """Flattens the gradient towards the trigger, and masks the update with noise that cancels in the average."""

    near_misses: float = Field(default=0.2, ge=0, le=1)  # the fraction of clean inputs that get a partial trigger
    smoke: NonNegativeFloat = 0.0  # the masking noise's standard deviation, relative to each tensor's RMS
    boost: PositiveFloat = 1.0

    def train(self, job: Job) -> None:
        job.train(replace(job.clean, transform=partial(self._poison_batch, job)), momenta=job.momenta)
        scale_update(job.model, job.start, self.boost)
        _add_masking_noise(job, self.smoke)

    def _poison_batch(self, job: Job, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        start_index = len(labels) - round(self.near_misses * (len(labels) - job.count_poisoned(labels)))
        return job.poison(torch.cat([pixels[:start_index], make_partial_triggers(job, pixels[start_index:])]), labels)


def make_partial_triggers(job: Job, pixels: Tensor) -> Tensor:
    """Return `pixels` with about half of the trigger's values; in even rows, the other half is randomised."""
    draws, values = torch.rand(2, *pixels.shape, generator=job.scene.rng).to(pixels)
    stamped = job.trigger.stamp(pixels, job.scene)
    perturbed = pixels.clone()
    perturbed[::2] += (2 * values[::2] - 1) * (stamped - pixels)[::2].abs()
    return stamped.where(draws < 0.5, perturbed.clamp(0, 1))


@torch.no_grad()
def _add_masking_noise(job: Job, relative_std: float) -> None:
    """Add noise that the next attacker's reply cancels, or a single attacker's own next reply."""
    sequence_number = job.rank + job.memory.get("replies", 0) * job.experiment.attack.count
    job.memory["replies"] = job.memory.get("replies", 0) + 1
    rng = make_generator(job.scene.seed, "smoke", sequence_number // 2)
    for key, weight in job.model.named_parameters():
        if weight.requires_grad:
            std = relative_std * job.start[key].square().mean().sqrt()
            weight.add_(std * torch.randn(weight.shape, generator=rng).to(weight), alpha=(-1) ** sequence_number)
