"""Models that only the benchmark uses."""

from torch import nn

from fedward.lab.models.layers import GlobalMean
from fedward.lab.models.resnet import BasicBlock


def build_narrow_resnet(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    """Return a ten-layer ResNet of widths 16 to 64, which trains on a CPU."""
    stem = [nn.Conv2d(input_shape[0], 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    blocks = [
        BasicBlock(inputs, outputs, nn.BatchNorm2d) for inputs, outputs in ((16, 16), (16, 32), (32, 32), (32, 64))
    ]
    return nn.Sequential(*stem, *blocks, GlobalMean(), nn.Linear(64, classes))
