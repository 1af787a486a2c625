"""Unlabelled images, for out-of-distribution sets and for triggers."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fedward.core.errors import FedwardError
from fedward.data import DATASETS
from fedward.data.cache import Decoded, load_cached
from fedward.data.formats import read_image_set
from fedward.data.load import load_dataset
from fedward.data.locate import list_sibling_files
from fedward.data.sources import File
from fedward.data.splits import make_holdout_mask

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow


def read_images(source: str | Path) -> Tensor:
    """Return the uint8 NCHW training images of a file, a directory or a named dataset."""
    return _read_splits(source)[0]


def read_image_splits(source: str | Path) -> tuple[Tensor, Tensor]:
    """Return training and test images: the source's own splits, or else a fixed 80/20 split."""
    train, test = _read_splits(source)
    if len(test):
        return train, test
    if len(train) < 2:
        raise FedwardError(f"{source} holds one image, but training and testing need one each; add more")
    is_test = torch.from_numpy(make_holdout_mask(np.zeros(len(train))))
    return train[~is_test], train[is_test]


def resize_images(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Convert NCHW images, uint8 or in [0, 1], to float32 in [0, 1] and `shape` (channels, height, width)."""
    if images.ndim != 4 or len(shape) != 3 or (images.shape[1] != shape[0] and images.shape[1] not in (1, 3)):
        raise FedwardError(
            f"cannot fit images of shape {tuple(images.shape)} to {tuple(shape)}; give grey or RGB "
            "(n, channels, height, width) for a model that takes (channels, height, width)"
        )
    pixels = images / 255 if images.dtype == torch.uint8 else images.float()
    if not ((pixels >= 0) & (pixels <= 1)).all():
        raise FedwardError("images must be uint8, or floating point in [0, 1]; give them before normalising")
    if pixels.shape[1] == 3 and shape[0] != 3:
        pixels = (pixels * pixels.new_tensor(_LUMA)[:, None, None]).sum(dim=1, keepdim=True)
    if pixels.shape[2:] != tuple(shape[1:]):
        pixels = interpolate(pixels, tuple(shape[1:]), mode="bilinear", antialias=True)
    return pixels.expand(-1, *shape).clamp(0, 1).contiguous()


def _read_splits(source: str | Path) -> tuple[Tensor, Tensor]:
    path = Path(source).expanduser()
    # A name wins over a directory of that name, which is still there as ./name; but `images` is no source.
    is_name = isinstance(source, str) and source in DATASETS.entries and source != "images"
    if is_name or not path.exists():
        if len(path.parts) > 1 or (path.suffix and ":" not in path.name):
            raise FedwardError(f"{source} does not exist; give an .npz, a directory of images or a dataset")
        dataset = load_dataset(str(source))
        if dataset.kind != "images":
            raise FedwardError(f"{source} is {dataset.kind} data, and images are needed here")
        return dataset.train.x, dataset.test.x

    def decode(files: list[File]) -> Decoded:
        images = read_image_set(files, path, labelled=False)
        train, test = np.split(images.x, [len(images.x) - images.test_count])
        return {"train": torch.from_numpy(train), "test": torch.from_numpy(test)}, None

    tensors, _ = load_cached("unlabelled", list_sibling_files(path), decode)
    return tensors["train"], tensors["test"]
