"""Encodes small images as data URLs."""

import base64
import io

import numpy as np
from markupsafe import Markup
from PIL import Image

from fedward.core.heat_maps import reduce_to_plane

MAX_IMAGE_SIDE = 96
_NEGATIVE_RGB, _POSITIVE_RGB = np.array([33, 102, 172]), np.array([178, 24, 43])


def encode_data_url(subtype: str, content: bytes) -> Markup:
    return Markup("data:image/{};base64,{}").format(subtype, base64.b64encode(content).decode())


def encode_png(pixels: np.ndarray, max_side: int | None = None) -> Markup:
    """`pixels` has shape (height, width) or (height, width, 3 or 4), and values from 0 to 255."""
    image, stream = Image.fromarray(pixels.round().astype(np.uint8)), io.BytesIO()
    if max_side:
        image.thumbnail((max_side, max_side))
    image.save(stream, "png")
    return encode_data_url("png", stream.getvalue())


def encode_image(image: np.ndarray) -> Markup:
    """`image` has shape (channels, height, width), and values from 0 to 1."""
    pixels = np.moveaxis(image, 0, -1) if len(image) == 3 else image.mean(0)
    return encode_png(255 * pixels.clip(0, 1), MAX_IMAGE_SIDE)


def encode_heat_map(perturbation: np.ndarray) -> Markup:
    """Draw a perturbation of any shape: red where it is positive, blue where it is negative."""
    plane = reduce_to_plane(perturbation)
    intensity = np.abs(plane)[..., None] / (np.abs(plane).max() or 1)
    return encode_png(255 + intensity * (np.where(plane[..., None] > 0, _POSITIVE_RGB, _NEGATIVE_RGB) - 255))
