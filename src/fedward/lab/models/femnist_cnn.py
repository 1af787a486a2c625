"""The two-layer CNN that Argus trains on FEMNIST."""

from collections import OrderedDict

from torch import nn

from fedward.lab.models.layers import ChannelsLast


def femnist_cnn(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    channels, height, width = input_shape
    features = nn.Sequential(ChannelsLast())
    for inputs, outputs, size in ((channels, 32, 3), (32, 64, 5)):
        features += nn.Sequential(nn.Conv2d(inputs, outputs, size, 1, size // 2), nn.ReLU(), nn.MaxPool2d(2))
    head = nn.Sequential(nn.Flatten(), nn.Linear(64 * (height // 4) * (width // 4), 512), nn.ReLU())
    return nn.Sequential(OrderedDict(features=features, head=head, classifier=nn.Linear(512, classes)))
