"""Builds a Dataset from image files of any format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fedward.core.errors import FedwardError
from fedward.data.cache import Decoded, load_cached
from fedward.data.dataset import Dataset, Examples, compute_channel_statistics
from fedward.data.formats import read_image_set
from fedward.data.labels import encode_labels
from fedward.data.sources import File, list_files
from fedward.data.splits import make_test_mask


def read_dataset(name: str | None, roots: Sequence[Path], expected_classes: tuple[str, ...] = ()) -> Dataset:
    """Read the dataset under `roots`. It is cached under `name`, unless that is None."""

    def decode(files: list[File]) -> Decoded:
        images = read_image_set(files, roots[0], labelled=True)
        assert images.labels is not None
        labels, classes = encode_labels(images.labels, images.classes or expected_classes, images.source)
        if images.classes and classes != images.classes:
            unknown = min(set(classes) - set(images.classes))
            raise FedwardError(f"{images.source} has the label {unknown!r}, which is not among its classes; add it")
        is_test = make_test_mask(labels, images.test_count, images.source)
        if not (images.classes or expected_classes) and len(unseen := np.setdiff1d(labels[is_test], labels[~is_test])):
            raise FedwardError(
                f"{images.source} has the class {classes[unseen[0]]!r} in its test split only; "
                "use the same class names in both splits"
            )
        columns = {"x": images.x, "y": labels}
        if images.groups is not None:
            columns["groups"] = np.unique(images.groups, return_inverse=True)[1].astype(np.int64)
        tensors = {
            f"{split}.{key}": torch.from_numpy(column[mask])
            for split, mask in (("train", ~is_test), ("test", is_test))
            for key, column in columns.items()
        }
        return tensors, (classes, *compute_channel_statistics(tensors["train.x"]))

    tensors, metadata = load_cached(name, roots, decode) if name else decode(list_files(roots))
    train, test = (
        Examples(tensors[f"{split}.x"], tensors[f"{split}.y"], tensors.get(f"{split}.groups"))
        for split in ("train", "test")
    )
    return Dataset(train, test, *map(tuple, metadata))
