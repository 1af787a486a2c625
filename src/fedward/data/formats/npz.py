"""NumPy files: `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`."""

from collections.abc import Iterator

from fedward.core.errors import FedwardError
from fedward.data.arrays import ArrayFile, open_arrays
from fedward.data.formats.image_set import ImageSet, merge_splits
from fedward.data.labels import to_label_column
from fedward.data.pixels import to_images
from fedward.data.sources import File, filter_files
from fedward.data.splits import parse_split

NAME = r".*\.np[yz]"

_SPELLINGS = {"x": ("x", "images"), "y": ("y", "labels", "masks"), "groups": ("groups",)}


def read_images(files: list[File], labelled: bool) -> ImageSet:
    files = filter_files(files, NAME)
    splits = [parse_split(file.name) or "train" for file in files]
    if len(set(splits)) < len(splits):
        raise FedwardError(f"there are several NumPy files, such as {files[0]} and {files[1]}; give one's path")
    pieces: list[tuple[str, ImageSet]] = []
    for file, split in zip(files, splits, strict=True):
        with open_arrays(file) as arrays:
            pieces += _read_splits(arrays, file, split, labelled)
    return merge_splits(pieces)


def _read_splits(arrays: ArrayFile, file: File, file_split: str, labelled: bool) -> Iterator[tuple[str, ImageSet]]:
    classes = read_class_names(arrays) if labelled else ()
    for split in list_split_names(arrays):
        x, y, groups = (find_column_key(arrays, c, split, is_required=labelled and c == "y") for c in _SPELLINGS)
        labels, writers = (
            to_label_column(arrays[key], f"{key!r} in {file}") if key and labelled else None for key in (y, groups)
        )
        source = f"{x!r} in {file}"
        yield split or file_split, ImageSet(source, to_images(arrays[x], source), labels, writers, classes)


def read_class_names(arrays: ArrayFile) -> tuple[str, ...]:
    return tuple(arrays[key].astype(str).ravel().tolist()) if (key := arrays.find_key("classes")) else ()


def list_split_names(arrays: ArrayFile) -> list[str]:
    """Return the splits that have inputs, in the order training, test, validation. "" stands for plain `x`."""
    splits = [split for split in ("", "train", "test", "val") if find_column_key(arrays, "x", split)]
    if not splits:
        raise arrays.make_key_error("x")
    return splits[1:] if splits[:2] == ["", "train"] else splits


def find_column_key(arrays: ArrayFile, column: str, split: str, *, is_required: bool = False) -> str:
    """Return the file's key for `column` in `split`, or "" if it has none."""
    forms = ("{word}_{split}", "{split}_{word}") if split else ("{word}",)
    spellings = (form.format(word=word, split=split) for word in _SPELLINGS[column] for form in forms)
    if not (key := arrays.find_key(*spellings) or "") and is_required:
        raise arrays.make_key_error(f"{column}_{split}".rstrip("_"))
    return key
