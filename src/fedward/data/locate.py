"""Finds one dataset's files in a directory that may hold several datasets."""

import re
from pathlib import Path

from fedward.core.errors import FedwardError
from fedward.data.formats import cifar, idx
from fedward.data.sources import is_archive, is_visible, wrap_read_errors
from fedward.data.splits import parse_split

# The first match wins, because "fashion-mnist" and "emnist" both hold "mnist".
_NAME_PATTERNS = {
    "fashion-mnist": r"fashion|\bf.?mnist",
    "femnist": r"femnist",
    "emnist": r"\bemnist",
    "mnist": r"\bmnist",
    "cifar100": r"cifar.?100",
    "cifar10": r"cifar.?10",
    "tiny-imagenet": r"tiny.?image.?net",
    "ag-news": r"\bag.?news",
}
_MULTI_FILE_PATTERNS = (idx.NAME, f"{cifar.NAME}|{cifar.CLASS_LIST}")


def _infer_dataset_name(path: Path) -> str | None:
    name = path.name.lower().replace("_", "-")
    return next((dataset for dataset, pattern in _NAME_PATTERNS.items() if re.search(pattern, name)), None)


def _list_children(directory: Path) -> list[Path]:
    with wrap_read_errors(directory):
        return sorted(child for child in directory.iterdir() if is_visible(child.name)) if directory.is_dir() else []


def _holds_all_splits(path: Path) -> bool:
    is_container = path.is_dir() or is_archive(path.name) or path.suffix.lower() in (".npz", ".csv", ".jsonl")
    return is_container and parse_split(path.name) is None


def list_sibling_files(path: Path) -> list[Path]:
    """Expand one IDX file or CIFAR batch to all the files of its dataset. Any other `path` is returned alone."""
    for pattern in _MULTI_FILE_PATTERNS:
        if path.is_file() and re.fullmatch(pattern, path.name.lower()):
            siblings = [file for file in _list_children(path.parent) if re.fullmatch(pattern, file.name.lower())]
            return [file for file in siblings if _infer_dataset_name(file) == _infer_dataset_name(path)]
    return [path]


def find_named_paths(name: str, directory: Path) -> list[Path]:
    """Return the paths at or under `directory` that are named after the dataset `name`."""
    matches = [child for child in _list_children(directory) if _infer_dataset_name(child) == name]
    if containers := sorted(filter(_holds_all_splits, matches), key=Path.is_file):  # unpacked before packed
        return find_named_paths(name, containers[0])
    if split_paths := [child for child in matches if parse_split(child.name)]:
        return split_paths
    return [directory] if _infer_dataset_name(directory) == name and directory.exists() else []


def locate_dataset(name: str, path: Path) -> list[Path]:
    """Return the files of the dataset `name` at a user-supplied `path`, which need not be named after it."""
    if path.is_dir() and (found := find_named_paths(name, path)):
        return found
    if others := {_infer_dataset_name(item) or name for item in (path, *_list_children(path))} - {name}:
        raise FedwardError(
            f"by its names, {path} holds {', '.join(sorted(others))} and not {name}; "
            f"change data.name, or set data.path to the files of {name}"
        )
    return list_sibling_files(path)
