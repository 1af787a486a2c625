"""Neurotoxin (Zhang et al., ICML 2022)."""

import copy

import torch
from pydantic import Field
from torch import Tensor

from fedward.lab.attacks.base import Attack, Job
from fedward.lab.training.loop import iterate_batches


class Neurotoxin(Attack):
    """Does not update the coordinates with the largest clean gradient, which honest training would overwrite."""

    masked: float = Field(default=0.01, gt=0, lt=1)  # the fraction of all coordinates

    def train(self, job: Job) -> None:
        mask = mask_largest(compute_clean_gradient(job), self.masked)
        job.train(after_step=lambda: restore_masked(job, mask), momenta=job.momenta)


def compute_clean_gradient(job: Job) -> dict[str, Tensor]:
    """Return the gradient summed over as many clean batches as the attack trains on."""
    model = copy.deepcopy(job.model).train()  # a copy, so that the original's BatchNorm statistics are unchanged
    model.zero_grad()
    for _, (x, y) in iterate_batches(job.clean, job.plan):
        job.clean.loss(model, x, y).backward()
    return {key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None}


def mask_largest(tensors: dict[str, Tensor], fraction: float) -> dict[str, Tensor]:
    """Return masks of the `fraction` of all values that are largest in magnitude."""
    magnitudes = torch.cat([tensor.flatten() for tensor in tensors.values()]).abs()
    mask = torch.zeros_like(magnitudes, dtype=torch.bool)
    mask[magnitudes.topk(round(fraction * len(magnitudes))).indices] = True
    parts = mask.split([tensor.numel() for tensor in tensors.values()])
    return {key: part.view(tensor.shape) for (key, tensor), part in zip(tensors.items(), parts, strict=True)}


def restore_masked(job: Job, mask: dict[str, Tensor]) -> None:
    """Restore the masked coordinates. Masking only their gradients would let weight decay change them."""
    for key, is_masked in mask.items():
        weight = job.model.get_parameter(key)
        weight.copy_(job.start[key].where(is_masked, weight))
