"""The U-Net that generates IBA's perturbation."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedward.lab.models.layers import build_convolution

# A round has few steps, so at the default momentum the running statistics would lag.
_NORM = partial(nn.BatchNorm2d, momentum=0.7)


def _build_stage(inputs: int, outputs: int) -> nn.Module:
    first, second = (build_convolution(channels, outputs, _NORM).append(nn.ReLU()) for channels in (inputs, outputs))
    return first + second


class UNet(nn.Module):
    """Maps images to values in (−1, 1) of the same shape."""

    def __init__(self, channels: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.down = nn.ModuleList(_build_stage(*pair) for pair in pairwise((channels, *widths)))
        self.up = nn.ModuleList(_build_stage(deep + shallow, shallow) for deep, shallow in pairwise(reversed(widths)))
        self.out = build_convolution(widths[0], channels, _NORM, size=1).append(nn.Tanh())

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        x = x.to(memory_format=torch.channels_last)
        for stage in self.down:
            x = stage(F.avg_pool2d(x, 2, ceil_mode=True) if skips else x)
            skips.append(x)
        for stage, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = stage(torch.cat([F.interpolate(x, skip.shape[2:], mode="bilinear"), skip], 1))
        return self.out(x)
