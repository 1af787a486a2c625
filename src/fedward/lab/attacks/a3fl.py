"""A3FL (Zhang et al., NeurIPS 2023)."""

import copy
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedward.lab.attacks.base import Job
from fedward.lab.attacks.optimised import PatternSearch
from fedward.lab.config.settings import Rate, Training
from fedward.lab.training.loop import BatchLoader, cross_entropy, train_model


class A3FL(PatternSearch):
    """Optimises a patch for both the model and a hardened copy, which is trained to ignore it."""

    form: Literal["blend", "patch"] = "patch"
    step: PositiveFloat = 0.1
    passes: PositiveInt = 9
    refresh: PositiveInt = 3  # the number of passes between retrainings of the hardened copy
    harden_epochs: PositiveInt = 2
    harden_lr: Rate = 0.01
    balance: NonNegativeFloat = 0.01  # λ: the weight of the hardened copy

    def _optimise_pattern(self, job: Job, feed: BatchLoader) -> None:
        models = [(job.model.eval(), 1.0)]
        for pass_index in range(self.passes):
            if pass_index and pass_index % self.refresh == 0:
                hardened = self._train_hardened_model(job, feed)
                models[1:] = [(hardened, self.balance * compute_kernel_similarity(hardened, job.model))]
            for pixels, labels in feed.iterate_raw_inputs(job.plan.batch_size):
                self._step_pattern(job, pixels, partial(_compute_loss, models, torch.full_like(labels, job.target)))

    def _train_hardened_model(self, job: Job, feed: BatchLoader) -> nn.Module:
        model = copy.deepcopy(job.model)
        true_label_feed = replace(feed, transform=lambda pixels, labels: (job.trigger.stamp(pixels, job.scene), labels))
        plan = Training(epochs=self.harden_epochs, lr=self.harden_lr, batch_size=job.plan.batch_size)
        train_model(model, true_label_feed, plan)
        return model.eval()


def _compute_loss(models: list[tuple[nn.Module, float]], labels: Tensor, x: Tensor) -> Tensor:
    return torch.stack([weight * cross_entropy(model, x, labels) for model, weight in models]).sum()


@torch.no_grad()
def compute_kernel_similarity(first: nn.Module, second: nn.Module) -> float:
    """Return the mean cosine similarity of two models' convolution kernels, or of all parameters without any."""
    pairs = list(zip(first.parameters(), second.parameters(), strict=True))
    kernels = [pair for pair in pairs if pair[0].ndim > 2] or pairs
    return torch.stack([F.cosine_similarity(a.flatten(), b.flatten(), dim=0) for a, b in kernels]).mean().item()
