"""Decodes image files of mixed sizes and modes into one uint8 NCHW array."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from fedward.core.errors import FedwardError
from fedward.data.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, check_size
from fedward.data.pixels import to_uint8
from fedward.data.sources import File

# Pillow knows more formats, but some of them start external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# HEIC and AVIF are listed so that a phone's photographs fail by name instead of being skipped.
IMAGE_NAME = r".*\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[bgpn]m|hei[cf]|avif)"


def decode_images(files: Sequence[File]) -> np.ndarray:
    """Resize all images to the most common size. The result is greyscale only if every image is."""
    arrays, total = [], 0
    for count, file in enumerate(files, 1):
        arrays.append(np.asarray(_decode_image(file)))
        total += arrays[-1].size
        if count >= 32:  # enough to estimate the total
            check_size(total / count * len(files), f"{len(files):,} images like {file}")
    height, width = Counter(array.shape[:2] for array in arrays).most_common(1)[0][0]
    channels = 3 if any(array.ndim == 3 for array in arrays) else 1
    check_size(len(files) * channels * height * width, f"{len(files):,} images like {files[0]}")
    images = np.empty((len(files), channels, height, width), dtype=np.uint8)
    for image, array in zip(images, arrays, strict=True):
        if array.shape[:2] != (height, width):
            array = np.asarray(Image.fromarray(array).resize((width, height), Image.Resampling.BILINEAR))
        image[:] = np.atleast_3d(array).transpose(2, 0, 1)
    return images


def _decode_image(file: File) -> Image.Image:
    with file.open() as stream:
        image: Image.Image = Image.open(stream, formats=_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise FedwardError(
                f"{file} is {image.width}×{image.height}, over the limit of {MAX_IMAGE_PIXELS:,} pixels; shrink it"
            )
        image.draft(None, (MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))  # a large JPEG decodes faster at a small scale
        ImageOps.exif_transpose(image, in_place=True)
        image = _to_grey_or_rgb(image, file)
        image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
        return image


def _to_grey_or_rgb(image: Image.Image, file: File) -> Image.Image:
    # Pillow's own conversion clips deep pixels at 255 instead of scaling them.
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        return Image.fromarray(to_uint8(np.asarray(image), file))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
