"""Layers that the models share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Norm = Callable[[int], nn.Module]


def group_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(8, channels)


def build_convolution(inputs: int, outputs: int, norm: Norm, stride: int = 1, size: int = 3) -> nn.Sequential:
    """Return a padded convolution, followed by its normalisation."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), norm(outputs))


def disable_dropout(model: nn.Module) -> nn.Module:
    """Dropout takes a third of a transformer's step on a CPU, and a few steps do not overfit."""
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0
    return model


class ChannelsLast(nn.Module):
    """Convolutions follow their input's memory layout, and this one is the faster on CPUs."""

    def forward(self, x: Tensor) -> Tensor:
        return x.to(memory_format=torch.channels_last)


class GlobalMean(nn.Module):
    """Global average pooling. Unlike adaptive pooling, its gradient is deterministic on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(dim=(2, 3))
