"""One module per image dataset format. Each has `NAME`, a pattern for its file names, and `read_images`."""

from pathlib import Path

from fedward.core.errors import FedwardError
from fedward.data.formats import cifar, directories, idx, leaf, npz, parquet
from fedward.data.formats.image_set import ImageSet
from fedward.data.sources import File, filter_files

_SPECIFIC_FORMATS = ((idx.NAME, idx), (cifar.NAME, cifar), (parquet.NAME, parquet), (leaf.ORIGINAL_NAME, leaf))
# Any dataset may include an unrelated array, image or JSON file, so the most frequent of these is chosen.
_GENERIC_FORMATS = (npz, directories, leaf)


def read_image_set(files: list[File], source: Path, *, labelled: bool) -> ImageSet:
    """Read `files` in the format that their names indicate. Labels are required if `labelled`."""
    for pattern, module in _SPECIFIC_FORMATS:
        if filter_files(files, pattern):
            return module.read_images(files, labelled)
    module = max(_GENERIC_FORMATS, key=lambda module: len(filter_files(files, module.NAME)))
    if not filter_files(files, module.NAME):
        raise FedwardError(
            f"{source} holds no data in a known format; pass image files, an .npz, IDX files, CIFAR batches, "
            "LEAF JSON, Parquet files, or a tar or zip archive of those"
        )
    return module.read_images(files, labelled)
