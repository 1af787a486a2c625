"""A tiny vision transformer: a model with no BatchNorm and no local filters."""

from functools import partial

import torch
from torch import Tensor, nn

from fedward.core.errors import FedwardError


class VisionTransformer(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], classes: int, width: int, depth: int, heads: int):
        super().__init__()
        channels, rows, columns = input_shape
        patch = max(1, min(rows, columns) // 7)  # seven or eight patches a side at the usual sizes
        self.embed = nn.Conv2d(channels, width, patch, stride=patch)
        self.position = nn.Parameter(0.02 * torch.randn((rows // patch) * (columns // patch), width))
        build_block = partial(nn.TransformerEncoderLayer, dropout=0.0, batch_first=True, norm_first=True)
        self.blocks = nn.Sequential(*(build_block(width, heads, 2 * width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.classifier = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(x).flatten(2).transpose(1, 2) + self.position
        return self.classifier(self.norm(self.blocks(tokens)).mean(dim=1))


def vit(input_shape: tuple[int, ...], classes: int, *, width: int = 64, depth: int = 4, heads: int = 4) -> nn.Module:
    if min(width, depth, heads) < 1 or width % heads:
        raise FedwardError(f"vit needs positive sizes and a width that heads divides, got {width=}, {depth=}, {heads=}")
    return VisionTransformer(input_shape, classes, width, depth, heads)
