"""A small U-Net for segmentation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class UNet(nn.Module):
    """Two halvings, additive skip connections, and a bias for each class from the whole image.

    Args:
        input_shape: `(channels, height, width)` of an image.
        classes: The number of logits per pixel.
        width: The number of channels at full resolution.
    """

    def __init__(self, input_shape: tuple[int, ...], classes: int, *, width: int = 8) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(
            [
                _build_block(input_shape[0], width),
                _build_block(width, 2 * width, stride=2),
                _build_block(2 * width, 4 * width, stride=2) + _build_block(4 * width, 4 * width),
            ]
        )
        self.context = nn.Linear(4 * width, classes)
        self.decoders = nn.ModuleList([_build_block(4 * width, 2 * width), _build_block(2 * width, width)])
        self.classifier = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = x.to(memory_format=torch.channels_last), []
        for encoder in self.encoders:
            skips.append(x := encoder(x))
        class_biases = self.context(x.amax((2, 3)))[:, :, None, None]
        for decoder, skip in zip(self.decoders, skips[-2::-1], strict=True):
            x = F.interpolate(decoder(x), skip.shape[2:]) + skip
        return self.classifier(x) + class_biases


def _build_block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
