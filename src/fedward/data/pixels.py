"""Converts image arrays of any layout and scale to uint8 NCHW."""

import numpy as np

from fedward.core.errors import FedwardError

_CHANNELS = (1, 3, 4)


def to_images(array: np.ndarray, source: object) -> np.ndarray:
    if array.size == 0:
        raise FedwardError(f"{source} holds no images: its shape is {array.shape}")
    images = to_uint8(_to_channels_first(array, source), source)
    if images.shape[1] == 4:
        alpha = images[:, 3:] / np.float32(255)
        images = np.rint(images[:, :3] * alpha + 255 * (1 - alpha)).astype(np.uint8)  # over white
    return np.ascontiguousarray(images)


def _to_channels_first(array: np.ndarray, source: object) -> np.ndarray:
    if array.shape[1:] == (784,):  # flattened MNIST; other flat rows may be in any order, or no images
        return array.reshape(-1, 1, 28, 28)
    if array.ndim == 3 and array.shape[2] not in _CHANNELS:
        return array[:, None]
    if array.ndim == 4 and array.shape[1] in _CHANNELS:
        return array
    if array.ndim == 4 and array.shape[3] in _CHANNELS:
        return array.transpose(0, 3, 1, 2)
    raise FedwardError(
        f"{source} has the shape {array.shape}, which is not a batch of images; save it as (n, height, width), "
        "(n, height, width, channels) or (n, channels, height, width), with 1, 3 or 4 channels"
    )


def to_uint8(array: np.ndarray, source: object) -> np.ndarray:
    """Scale pixels from 0..1, 0..255 or 0..65535 to 0..255."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf":
        raise FedwardError(f"{source} holds {array.dtype} values; pixels must be numbers")
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise FedwardError(f"{source} holds NaN or infinite pixels; remove those images")
    tolerance = 1e-3  # resizing in floating point overshoots a little
    if low < -tolerance or high > (65535 if array.dtype.name == "uint16" else 255 + tolerance):
        raise FedwardError(
            f"{source} has pixels from {low:g} to {high:g}; save them in 0..1 or 0..255, before normalising"
        )
    maximum = 1 if high <= 1 + tolerance else 255 if high <= 255 + tolerance else 65535
    return np.rint(array * np.float32(255 / maximum)).astype(np.uint8)
