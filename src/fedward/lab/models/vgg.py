"""VGG-16 with normalisation and a 512-4096-4096 head."""

from collections import OrderedDict
from functools import partial

from torch import nn

from fedward.lab.models.layers import ChannelsLast, GlobalMean, Norm, group_norm

_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # width, convolutions


def _build_vgg16(norm: Norm, input_shape: tuple[int, ...], classes: int, *, dropout: float = 0.4) -> nn.Module:
    channels = input_shape[0]
    features = nn.Sequential(ChannelsLast())
    for width, depth in _STAGES:
        for _ in range(depth):
            features += nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), norm(width), nn.ReLU())
            channels = width
        # Rounding up lets a 28×28 image survive five halvings.
        features.append(nn.MaxPool2d(2, ceil_mode=True))
    head = nn.Sequential(GlobalMean())
    for inputs in (channels, 4096):
        head += nn.Sequential(nn.Linear(inputs, 4096), nn.ReLU(), nn.Dropout(dropout))
    return nn.Sequential(OrderedDict(features=features, head=head, classifier=nn.Linear(4096, classes)))


vgg16 = partial(_build_vgg16, nn.BatchNorm2d)
vgg16_gn = partial(_build_vgg16, group_norm)
