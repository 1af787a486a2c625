"""A small CNN that trains in seconds on a CPU: about 100,000 parameters for 28 × 28 images."""

from functools import partial

import torch
from torch import Tensor, nn

from fedward.lab.models.layers import Norm


class HalvingPool(nn.MaxPool2d):
    """2 × 2 max pooling."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or x.shape[-2] % 2 or x.shape[-1] % 2:
            return super().forward(x)
        # The same values, three times as fast: torch would also compute the indices that only a gradient needs.
        rows = torch.maximum(x[..., ::2, :], x[..., 1::2, :])
        return torch.maximum(rows[..., ::2], rows[..., 1::2])


class SmallCNN(nn.Sequential):
    """Two convolutions and two linear layers."""

    def __init__(self, input_shape: tuple[int, ...], classes: int, width: int, norm: Norm):
        channels, rows, columns = input_shape
        layers: list[nn.Module] = []
        for inputs, outputs in ((channels, width), (width, 2 * width)):
            # Pooling first leaves the norm and the ReLU a quarter of the work.
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), HalvingPool(2), norm(outputs), nn.ReLU()]
        features = 2 * width * (rows // 4) * (columns // 4)
        super().__init__(
            *layers, nn.Flatten(), nn.Linear(features, 4 * width), nn.ReLU(), nn.Linear(4 * width, classes)
        )

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(memory_format=torch.channels_last))


def cnn(input_shape: tuple[int, ...], classes: int, *, width: int = 16) -> nn.Module:
    """Build the small CNN with BatchNorm.

    Args:
        input_shape: `(channels, height, width)` of an image.
        classes: The number of logits.
        width: The number of channels of the first convolution.
    """
    return SmallCNN(input_shape, classes, width, nn.BatchNorm2d)


def cnn_gn(input_shape: tuple[int, ...], classes: int, *, width: int = 16) -> nn.Module:
    """Build `cnn` with GroupNorm."""
    return SmallCNN(input_shape, classes, width, partial(nn.GroupNorm, 4))
