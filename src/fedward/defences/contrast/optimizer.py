"""A short gradient descent whose learning rates need no tuning to the model."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_MOMENTUM = 0.6


def minimise_losses(weights: Sequence[Tensor], rates: Sequence[float], losses: Sequence[Callable[[], Tensor]]) -> None:
    """Take one Adam step in place for each of `losses`, with `rates` decaying linearly; then freeze `weights`.

    Adam's step size is independent of the gradient's scale, so rates derived from an update's RMS fit any model.
    """
    means, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    for step, compute_loss in enumerate(losses, 1):
        gradients = torch.autograd.grad(compute_loss(), weights, materialize_grads=True)
        scale = (1 - (step - 1) / len(losses)) / (1 - _MOMENTUM**step)
        with torch.no_grad():
            torch._foreach_lerp_(means, gradients, 1 - _MOMENTUM)
            torch._foreach_mul_(squares, 1 - 1 / step)
            torch._foreach_addcmul_(squares, gradients, gradients, 1 / step)
            del gradients
            for weight, mean, square, rate in zip(weights, means, squares, rates, strict=True):
                weight.addcdiv_(mean, square.clamp_min(1e-30).sqrt_(), value=-rate * scale)
    for weight in weights:
        weight.requires_grad_(False)


def compute_rms(tensor: Tensor) -> float:
    return tensor.norm().item() / tensor.numel() ** 0.5
