"""A backdoor that is activated by BatchNorm statistics."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedward.core.errors import FedwardError
from fedward.core.seeding import make_generator
from fedward.lab.attacks.base import Attack, Job


class Sleeper(Attack):
    """Injects a backdoor that is inactive under the true statistics, and later activates it with forged ones.

    Neither inference with the broadcast statistics nor honest training, which uses batch statistics, exposes it.
    """

    asleep: NonNegativeInt = 5  # the number of injection rounds, after which it trains honestly and forges
    shift: NonNegativeFloat = 1.4  # of each mean, up or down, in standard deviations
    stretch: float = Field(default=8, ge=1)  # of half of the variances

    def train(self, job: Job) -> None:
        norms = [layer for layer in job.model.modules() if isinstance(layer, _BatchNorm) and layer.track_running_stats]
        if not norms:
            raise FedwardError("sleeper needs a BatchNorm layer, and the model has none; choose another attack")
        rng = make_generator(job.scene.seed, "switch")
        device = job.clean.examples.y.device
        draws = [(torch.rand(2, norm.num_features, generator=rng) < 0.5).float().to(device) for norm in norms]
        forgeries = [(self.shift * (2 * sign - 1), (self.stretch - 1) * mask) for sign, mask in draws]
        job.memory["rounds"] = job.memory.get("rounds", 0) + 1
        if job.memory["rounds"] > self.asleep:
            job.train(job.clean, job.honest, momenta=job.momenta)
            for norm, (shift, growth) in zip(norms, forgeries, strict=True):
                norm.get_buffer("running_mean").add_(shift * norm.get_buffer("running_var").sqrt())
                norm.get_buffer("running_var").mul_(1 + growth)
            return
        # Averaging scales a forgery down, so train for the fraction that remains.
        weight = min(1, job.weight * (job.experiment.attack.count if job.experiment.mode == "federated" else 1))
        with ExitStack() as hooks:
            for norm, (shift, growth) in zip(norms, forgeries, strict=True):
                hooks.enter_context(norm.register_forward_hook(partial(_forge_output, weight * shift, weight * growth)))
            job.train(replace(job.clean, transform=partial(_poison_batch, job)), momenta=job.momenta)


def _poison_batch(job: Job, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Poison a batch, but relabel only the even rows, which see the forged statistics."""
    stamped, poisoned = job.poison(pixels, labels)
    return stamped, poisoned.where(torch.arange(len(labels), device=labels.device) % 2 == 0, labels)


def _forge_output(shift: Tensor, growth: Tensor, norm: nn.Module, _: Any, output: Tensor) -> Tensor:
    """Return `output` with the even rows as they would be under shifted means and larger variances."""
    scale, bias = (1, 0) if norm.weight is None else (norm.get_parameter("weight"), norm.get_parameter("bias"))
    forged = ((output.movedim(1, -1) - bias - scale * shift) * (1 + growth).rsqrt() + bias).movedim(-1, 1)
    is_even = torch.arange(len(output), device=output.device) % 2 == 0
    return forged.where(is_even.view(-1, *[1] * (output.ndim - 1)), output)
