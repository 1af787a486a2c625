"""The result of every image format's reader."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedward.core.errors import FedwardError
from fedward.data.limits import check_size
from fedward.data.splits import select_examples


@dataclass(frozen=True)
class ImageSet:
    """Images with their labels as stored, before encoding."""

    source: str  # for error messages
    x: np.ndarray  # uint8 (n, channels, height, width)
    labels: np.ndarray | None = None  # (n,) numbers or names
    groups: np.ndarray | None = None  # (n,) numbers or names
    classes: tuple[str, ...] = ()
    test_count: int = 0  # the test examples come last

    def __post_init__(self) -> None:
        for name, column in (("labels", self.labels), ("groups", self.groups)):
            if column is not None and column.shape != (len(self.x),):
                raise FedwardError(f"{self.source} has {len(self.x)} images but {name} of shape {column.shape}")


def merge_splits(pieces: Iterable[tuple[str, ImageSet]]) -> ImageSet:
    """Merge (split name, images) pairs into training examples followed by test examples."""
    splits, sets = zip(*pieces, strict=True)
    first = sets[0]
    check_size(sum(images.x.size for images in sets), first.source)
    if other := next((images for images in sets if images.x.shape[1:] != first.x.shape[1:]), None):
        raise FedwardError(
            f"{first.source} has images of shape {first.x.shape[1:]} but {other.source} of "
            f"{other.x.shape[1:]}; save them at one size"
        )
    x, labels, groups = (
        None if any(array is None for array in arrays) else np.concatenate(arrays)
        for arrays in zip(*((images.x, images.labels, images.groups) for images in sets), strict=True)
    )
    assert x is not None
    indices, test_count = select_examples(np.repeat(splits, [len(images.x) for images in sets]), labels, first.source)
    labels, groups = (None if column is None else column[indices] for column in (labels, groups))
    return ImageSet(first.source, x[indices], labels, groups, first.classes, test_count)
