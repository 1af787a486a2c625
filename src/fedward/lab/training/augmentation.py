"""Augmentation of a whole batch at once."""

import torch
import torch.nn.functional as F
from torch import Tensor


def augment_images(
    images: Tensor, rng: torch.Generator, *, crop: int = 0, flip: bool = False, jitter: float = 0
) -> Tensor:
    """uint8 images (n, c, h, w) -> pixels in [0, 1], each with a crop, flip and colours of its own."""
    count, _, height, width = images.shape
    if crop:
        top, left = torch.randint(2 * crop + 1, (2, count), generator=rng).to(images.device, non_blocking=True)
        windows = F.pad(images, (crop,) * 4).unfold(2, height, 1).unfold(3, width, 1)
        images = windows[torch.arange(count, device=images.device), :, top, left]
    if flip:
        mirrored = (torch.rand(count, generator=rng) < 0.5).to(images.device, non_blocking=True).view(-1, 1, 1, 1)
        images = torch.where(mirrored, images.flip(3), images)
    pixels = images / 255
    if jitter:
        factors = 1 + jitter * (2 * torch.rand(3, count, 1, 1, 1, generator=rng) - 1)
        brightness, contrast, saturation = factors.to(images.device, non_blocking=True)
        pixels = pixels * brightness
        pixels = pixels.mean((1, 2, 3), keepdim=True).lerp(pixels, contrast)
        pixels = pixels.mean(1, keepdim=True).lerp(pixels, saturation).clamp(0, 1)
    return pixels
