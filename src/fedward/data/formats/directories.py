"""Image files in one directory per class, optionally under train/ and test/. Tiny ImageNet uses this layout."""

from itertools import takewhile

import numpy as np

from fedward.core.errors import FedwardError
from fedward.data.formats.image_files import IMAGE_NAME, decode_images
from fedward.data.formats.image_set import ImageSet
from fedward.data.sources import File, filter_files
from fedward.data.splits import parse_split, select_examples

NAME = IMAGE_NAME


def read_images(files: list[File], labelled: bool) -> ImageSet:
    images, annotations = filter_files(files, NAME), _read_annotations(files)
    levels = zip(*{file.parts[:-1] for file in images}, strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))  # common ancestors are not classes
    top_splits = {name: parse_split(name) for file in images for name in file.parts[depth:-1][:1]}
    # "train" can also be a class, beside "car" and "ship".
    has_splits = "train" in top_splits.values() and bool({"test", "val"} & set(top_splits.values()))
    splits, labels = [], []
    for file in images:
        if (split := top_splits.get(file.parts[depth]) if has_splits else "train") is None:
            raise FedwardError(f"{file} is beside the train and test directories; move it into one, or remove it")
        directories = file.parts[depth + has_splits : -1]
        if has_splits and len(directories) > 1 and parse_split(directories[0]):  # train.zip unpacked as train/train/
            directories = directories[1:]
        label = annotations.get(file.name) or "".join(directories[:1])
        splits.append(split)
        labels.append("" if (split, label) == ("test", "images") else label)  # Tiny ImageNet's unlabelled test split
    source = images[0].location[: -len("/".join(images[0].parts[depth:]))].rstrip("/\\")
    indices, test_count = select_examples(splits, labels if labelled else None, source)
    if labelled and (unlabelled := next((images[index] for index in indices if not labels[index]), None)):
        raise FedwardError(f"{unlabelled} has no class; put the images in two or more directories, one per class")
    x = decode_images([images[index] for index in indices])
    return ImageSet(source, x, np.array(labels)[indices], test_count=test_count)


def _read_annotations(files: list[File]) -> dict[str, str]:
    """Return Tiny ImageNet's validation labels, by file name."""
    labels = {}
    for file in filter_files(files, r"val_annotations\.txt"):
        with file.open() as stream:
            for line in filter(str.strip, stream.read().decode("utf-8-sig").splitlines()):
                name, label, *_ = line.split()
                labels[name.lower()] = label
    return labels
