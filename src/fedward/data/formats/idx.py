"""IDX, plain or gzipped: the original form of MNIST, Fashion-MNIST and EMNIST."""

import gzip
import math
import re
import struct

import numpy as np

from fedward.core.errors import FedwardError
from fedward.data.formats.image_set import ImageSet, merge_splits
from fedward.data.limits import check_size
from fedward.data.pixels import to_images
from fedward.data.sources import File, filter_files
from fedward.data.splits import get_path_split

NAME = r"(.*)(images|labels)[-.]idx[13][-.]ubyte(\.gz)?"


def read_images(files: list[File], labelled: bool) -> ImageSet:
    # EMNIST comes as six splits side by side, and `emnist` is the one called mnist.
    files = filter_files(files, f"(?!emnist-(?!mnist-)){NAME}") or filter_files(files, NAME)
    found: dict[tuple[str, str], File] = {}
    for file in files:
        prefix, content = re.findall(NAME, file.name)[0][:2]
        other = found.setdefault((get_path_split(file.parts), content), file)
        if other.parts[:-1] != file.parts[:-1] or not other.name.startswith(prefix + content):
            raise FedwardError(f"{other} and {file} are from different datasets; keep each in its own directory")
    pieces = []
    for (split, content), file in found.items():
        if (split, other_content := "labels" if content == "images" else "images") not in found:
            raise FedwardError(f"{file} has no file of {other_content} beside it; add that file")
        if content == "images":
            images = _read_array(file, dimensions=3)
            if file.name.startswith("emnist"):  # stored column by column
                images = images.transpose(0, 2, 1)
            labels = _read_array(found[split, "labels"], dimensions=1)
            pieces.append((split, ImageSet(str(file), to_images(images, file), labels)))
    return merge_splits(pieces)


def _read_array(file: File, dimensions: int) -> np.ndarray:
    with file.open() as raw:
        stream = gzip.GzipFile(fileobj=raw) if file.name.endswith(".gz") else raw
        magic, *shape = struct.unpack(f">{1 + dimensions}I", stream.read(4 + 4 * dimensions))
        if magic != 0x800 + dimensions:
            raise ValueError(f"its magic number is {magic}, not {0x800 + dimensions}")
        check_size(size := math.prod(shape), file)
        # Reading one extra byte verifies gzip's checksum and detects a file that is too long.
        return np.frombuffer(stream.read(size + 1), dtype=np.uint8).reshape(shape)
