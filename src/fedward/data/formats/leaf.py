"""LEAF's JSON, the original form of FEMNIST: each writer's flattened 28×28 images."""

import json
from collections.abc import Iterator

import numpy as np

from fedward.core.errors import FedwardError
from fedward.data.formats.image_set import ImageSet, merge_splits
from fedward.data.pixels import to_images
from fedward.data.sources import File, filter_files
from fedward.data.splits import get_path_split

NAME = r".*\.json"
ORIGINAL_NAME = r"all_data.*\.json"


def read_images(files: list[File], labelled: bool) -> ImageSet:
    files = filter_files(files, ORIGINAL_NAME) or filter_files(files, NAME)
    # LEAF keeps each stage of its preprocessing, and they all hold the same images.
    for stage in ({"train", "test"}, {"all_data"}):
        files = [file for file in files if stage & set(file.parts)] or files
    pieces = [(get_path_split(file.parts), images) for file in files for images in _read_writers(file)]
    if not pieces:
        raise FedwardError(f"{files[0]} has no writer with any images; build the dataset again")
    return merge_splits(pieces)


def _read_writers(file: File) -> Iterator[ImageSet]:
    with file.open() as stream:
        for writer, examples in json.load(stream)["user_data"].items():
            if labels := examples["y"]:
                source = f"writer {writer!r} in {file}"
                images = to_images(np.array(examples["x"]), source)
                yield ImageSet(source, images, np.array(labels), np.full(len(labels), writer))
