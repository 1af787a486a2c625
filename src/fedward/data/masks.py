"""Data for segmentation: images with a class for each pixel."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from fedward.core.errors import FedwardError
from fedward.data.arrays import ArrayFile, open_arrays
from fedward.data.dataset import NO_TARGET, Dataset, Examples, compute_channel_statistics, split_examples
from fedward.data.formats.npz import find_column_key, list_split_names, read_class_names
from fedward.data.limits import MAX_CATEGORIES, check_size
from fedward.data.pixels import to_images
from fedward.data.splits import make_test_mask


@dataclass(frozen=True)
class SegmentationDataset(Dataset):
    """`y` holds int64 masks (n, height, width), and class 0 is the background."""

    task: ClassVar[str] = "segmentation"


def read_masks(path: Path) -> SegmentationDataset:
    """Read an .npz of images `x` and masks `y`, or of `x_train`, `y_train`, `x_test` and `y_test`."""
    if path.is_dir() or path.suffix.lower() != ".npz":
        raise FedwardError(f"{path} must be an .npz with images under 'x' and their masks under 'y'")
    with open_arrays(path) as arrays:
        splits = [_read_split(arrays, split, path) for split in list_split_names(arrays)[:2]]
        names = read_class_names(arrays)
    if len({images.shape[1:] for images, _ in splits}) > 1:
        raise FedwardError(f"the training and test images of {path} have different shapes")
    images, masks = map(np.concatenate, zip(*splits, strict=True))
    labels, classes = _encode_masks(masks, names, path)
    # An image's group is its largest foreground class, by which a non-IID split partitions.
    groups = np.array([np.bincount(mask[mask > 0], minlength=1).argmax() for mask in labels])
    is_test = make_test_mask(groups, sum(len(images) for images, _ in splits[1:]), path)
    train, test = split_examples(Examples(*map(torch.from_numpy, (images, labels, groups))), is_test)
    return SegmentationDataset(train, test, classes, *compute_channel_statistics(train.x))


def _read_split(arrays: ArrayFile, split: str, file: Path) -> tuple[np.ndarray, np.ndarray]:
    x_key, y_key = (find_column_key(arrays, column, split, is_required=True) for column in ("x", "y"))
    images, masks = to_images(arrays[x_key], f"{x_key!r} in {file}"), arrays[y_key]
    expected = (len(images), *images.shape[2:])
    if masks.dtype.kind not in "biuf" or masks.shape not in (expected, (*expected, 1), (len(images), 1, *expected[1:])):
        raise FedwardError(
            f"{y_key!r} in {file} must hold a class number per pixel, of shape {expected}; "
            f"it holds {masks.dtype} of shape {masks.shape}"
        )
    check_size(8 * masks.size, file)
    return images, masks.reshape(expected)


def _encode_masks(masks: np.ndarray, names: tuple[str, ...], path: Path) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return class indices and names. Negative values mark unlabelled pixels, as 255 does beside classes 1, 2, …"""
    values, indices = np.unique(masks, return_inverse=True)
    values = values.astype(float)
    if not np.isfinite(values).all() or (values % 1).any() or len(values) > MAX_CATEGORIES:
        raise FedwardError(f"the masks in {path} must hold at most {MAX_CATEGORIES} different whole numbers")
    is_class = (values >= 0) & ((values != 255) | (not ((values > 0) & (values < 64)).any()))
    if is_class.sum() < max(2, len(names)) and not (is_class.sum() > 1 and values[is_class].max() < len(names)):
        raise FedwardError(f"the masks in {path} must hold {max(2, len(names))} classes, but hold {is_class.sum()}")
    if 0 < len(names) < is_class.sum():
        raise FedwardError(f"'classes' in {path} has {len(names)} names, but the masks hold {is_class.sum()} classes")
    numbers = values if len(names) > is_class.sum() else is_class.cumsum() - 1
    labels = np.where(is_class, numbers, NO_TARGET).astype(np.int64)[indices].reshape(masks.shape)
    return labels, names or tuple(str(int(value)) for value in values[is_class])
