"""Procedurally generated images, for data-free defences."""

import torch
import torch.nn.functional as F
from torch import Tensor

_ELLIPSE_COUNT = 12


def is_image(shape: tuple[int, ...]) -> bool:
    """Return whether inputs of this shape are (channels, height, width)."""
    return len(shape) == 3 and min(shape[1:]) >= 4


def generate_images(count: int, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """Return images in [0, 1] with the statistics of photographs."""
    channels, height, width = shape
    rows = torch.linspace(0, 1, height).view(1, 1, -1, 1)
    columns = torch.linspace(0, 1, width).view(1, 1, 1, -1)

    def sample_colours() -> Tensor:
        return 0.7 * torch.rand(count, 1, 1, 1, generator=rng) + 0.3 * torch.rand(count, channels, 1, 1, generator=rng)

    # Overlapping ellipses give edges and objects, and multi-scale noise gives texture.
    images = sample_colours().expand(count, *shape)
    for index in range(_ELLIPSE_COUNT):
        y, x, y_radius, x_radius = torch.rand(4, count, 1, 1, 1, generator=rng)
        size = 0.5 * 0.85**index
        inside = ((rows - y) / (size * (0.3 + y_radius))) ** 2 + ((columns - x) / (size * (0.3 + x_radius))) ** 2 < 1
        images = torch.where(inside, sample_colours(), images)
    for grid_size in (3, 6, 12, 24):
        noise = torch.randn(count, 1, grid_size, grid_size, generator=rng)
        images = images + 0.07 * F.interpolate(noise, (height, width), mode="bilinear")
    return images.clamp(0, 1)
