"""Operations on an attacker's update: its model's parameters minus those of `start`."""

import torch
from torch import Tensor, nn

from fedward.core.records import State
from fedward.lab.training.loop import Loss, cross_entropy


def compute_update_norm(model: nn.Module, start: State) -> Tensor:
    """Return the update's L2 norm. Its gradient at `start` is 0, not NaN."""
    norms = [torch.linalg.vector_norm(weight - start[key]) for key, weight in model.named_parameters()]
    return torch.linalg.vector_norm(torch.stack(norms))


@torch.no_grad()
def scale_update(model: nn.Module, start: State, factor: Tensor | float) -> None:
    """Scale the update by `factor`. Buffers are excluded, since a variance could become negative."""
    for key, weight in model.named_parameters():
        weight.copy_(start[key].lerp(weight, factor))


@torch.no_grad()
def project_update(model: nn.Module, start: State, radius: float) -> None:
    scale_update(model, start, (radius / compute_update_norm(model, start)).clamp(max=1))


def make_constrained_loss(start: State, penalty: float, loss: Loss = cross_entropy) -> Loss:
    """Return the loss function `(1 − penalty) × loss + penalty × ‖update‖`."""
    return lambda model, x, y: loss(model, x, y).lerp(compute_update_norm(model, start), penalty)
