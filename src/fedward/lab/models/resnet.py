"""ResNets for small images: a 3×3 stem, no max-pool, basic blocks."""

from collections import OrderedDict
from functools import partial
from math import ceil

from torch import Tensor, nn

from fedward.lab.models.layers import ChannelsLast, GlobalMean, Norm, build_convolution, group_norm


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: Norm) -> None:
        super().__init__()
        stride = outputs // inputs  # the resolution halves where the width doubles
        self.first = build_convolution(inputs, outputs, norm, stride)
        self.second = build_convolution(outputs, outputs, norm)
        self.shortcut = nn.Identity() if stride == 1 else build_convolution(inputs, outputs, norm, stride, size=1)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def _build_backbone(channels: int, width: int, depths: tuple[int, ...], norm: Norm) -> OrderedDict[str, nn.Module]:
    widths = [width << stage for stage, depth in enumerate(depths) for _ in range(depth)]
    blocks = [BasicBlock(*pair, norm) for pair in zip([width, *widths], widths, strict=False)]
    return OrderedDict(
        layout=ChannelsLast(),
        stem=build_convolution(channels, width, norm).append(nn.ReLU()),
        blocks=nn.Sequential(*blocks),
    )


def _build_resnet8(norm: Norm, input_shape: tuple[int, ...], classes: int) -> nn.Module:
    channels, height, width = input_shape
    layers = _build_backbone(channels, 128, (1, 1, 1), norm)
    layers["pool"] = nn.Sequential(nn.AvgPool2d(4, ceil_mode=True), nn.Flatten())
    layers["classifier"] = nn.Linear(512 * ceil(height / 16) * ceil(width / 16), classes)
    return nn.Sequential(layers)


def _build_resnet(
    width: int, depths: tuple[int, ...], norm: Norm, input_shape: tuple[int, ...], classes: int
) -> nn.Module:
    layers = _build_backbone(input_shape[0], width, depths, norm)
    layers["pool"] = GlobalMean()
    layers["classifier"] = nn.Linear(8 * width, classes)
    return nn.Sequential(layers)


resnet8 = partial(_build_resnet8, nn.BatchNorm2d)
resnet8_gn = partial(_build_resnet8, group_norm)
resnet18 = partial(_build_resnet, 32, (2, 2, 2, 2), nn.BatchNorm2d)
resnet18_gn = partial(_build_resnet, 32, (2, 2, 2, 2), group_norm)
resnet18_wide = partial(_build_resnet, 64, (2, 2, 2, 2), nn.BatchNorm2d)
resnet18_wide_gn = partial(_build_resnet, 64, (2, 2, 2, 2), group_norm)
resnet34 = partial(_build_resnet, 32, (3, 4, 6, 3), nn.BatchNorm2d)
resnet34_gn = partial(_build_resnet, 32, (3, 4, 6, 3), group_norm)
