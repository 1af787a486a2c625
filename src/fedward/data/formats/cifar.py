"""CIFAR-10 and CIFAR-100, in their binary and their Python (pickled) form."""

from typing import IO, Any

import numpy as np

from fedward.core.errors import FedwardError
from fedward.data.formats.image_set import ImageSet, merge_splits
from fedward.data.pickles import InertUnpickler, restore_array, restore_bytes
from fedward.data.sources import File, filter_files
from fedward.data.splits import get_path_split

NAME = r"(data_batch_\d+|test_batch|train|test)(\.bin)?"
CLASS_LIST = r"batches\.meta(\.txt)?|meta|fine_label_names\.txt"

_SHAPE, _PIXELS = (3, 32, 32), 3072


def read_images(files: list[File], labelled: bool) -> ImageSet:
    # Reading both the binary and the pickled batches would count each image twice.
    batches = filter_files(files, rf"(?=.*\.bin){NAME}") or filter_files(files, NAME)
    if other := next((file for file in batches if file.parts[:-1] != batches[0].parts[:-1]), None):
        raise FedwardError(f"{batches[0]} and {other} are from different datasets; give one directory's path")
    classes = next(map(_read_class_names, filter_files(files, CLASS_LIST)), ())
    return merge_splits((get_path_split(file.parts[-1:]), _read_batch(file, classes)) for file in batches)


def _read_batch(file: File, classes: tuple[str, ...]) -> ImageSet:
    with file.open() as stream:
        if file.name.endswith(".bin"):
            label_bytes = 1 if "batch" in file.name else 2  # CIFAR-100 has a coarse label before the fine one
            records = np.frombuffer(stream.read(), dtype=np.uint8).reshape(-1, label_bytes + _PIXELS)
            pixels, labels = records[:, label_bytes:], records[:, label_bytes - 1]
        else:
            batch = _read_pickled_dict(stream)
            pixels, labels = batch["data"], np.fromiter(batch.get("fine_labels", batch.get("labels", ())), np.int64)
        if pixels.dtype != np.uint8 or pixels.size == 0:
            raise ValueError("it holds no 8-bit pixels")
        return ImageSet(str(file), pixels.reshape(len(pixels), *_SHAPE), labels, classes=classes)


def _read_class_names(file: File) -> tuple[str, ...]:
    with file.open() as stream:
        if file.name.endswith(".txt"):
            return tuple(stream.read().decode("utf-8-sig").split())
        meta = _read_pickled_dict(stream)
        return tuple(restore_bytes(name).decode() for name in meta.get("fine_label_names") or meta["label_names"])


def _read_pickled_dict(stream: IO[bytes]) -> dict[str, Any]:
    return {restore_bytes(key).decode(): restore_array(value) for key, value in InertUnpickler(stream).load().items()}
