"""A fully connected network with two hidden layers."""

import math

from torch import nn


def mlp(input_shape: tuple[int, ...], classes: int, *, width: int = 128) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, classes),
    )
