"""Assigns examples to the training and test splits."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from fedward.core.errors import FedwardError

_SPLIT_NAMES = {
    "train": {"train", "training"},
    "test": {"test", "testing", "t10k"},
    "val": {"val", "valid", "validation", "dev"},
    "unsupervised": {"unsupervised", "unlabeled", "unlabelled"},
}


def parse_split(name: str) -> str | None:
    """Return the split that a file or directory name mentions, such as "test" for `mnist_test.npz`."""
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    return next((split for split, spellings in _SPLIT_NAMES.items() if spellings & words), None)


def get_path_split(path_parts: tuple[str, ...]) -> str:
    """Return the innermost split that a path mentions, or "train"."""
    return next(filter(None, map(parse_split, reversed(path_parts))), "train")


def select_examples(
    splits: Sequence[str] | np.ndarray, labels: Iterable[object] | None, source: object, *, is_hub: bool = False
) -> tuple[np.ndarray, int]:
    """Return the indices of the training examples followed by the test examples, and the number of the latter.

    The validation split replaces a test split that is absent or unlabelled, as public benchmarks' often are.
    The label -1 marks an unlabelled example in a Hub ClassLabel column (`is_hub`), if no training example has it,
    or if a whole split has it and two classes remain. Otherwise it is a class, as in (-1, 1).
    """
    names = np.array([""] * len(splits) if labels is None else list(map(str, labels)), dtype=object)
    is_negative = np.isin(names, ("-1", "-1.0"))
    is_labelled = ~is_negative & ~np.isin(names, ("", "nan")) | (labels is None)
    train, *others = (np.asarray(splits) == split for split in _SPLIT_NAMES)
    test = next((mask for mask in others[: 2 if train.any() else 3] if is_labelled[mask].any()), np.zeros_like(train))
    if not train.any():
        train, test = test, train
    is_placeholder = any(mask.any() and is_negative[mask].all() for mask in others) and len(set(names[is_labelled])) > 1
    if is_hub or is_placeholder or not is_negative[train].any():
        train, test = train & ~is_negative, test & ~is_negative
    if not train.any():
        raise FedwardError(f"{source} has no labelled examples; pass data that includes the training split")
    return np.concatenate([np.flatnonzero(train), np.flatnonzero(test)]), int(test.sum())


def make_holdout_mask(labels: np.ndarray) -> np.ndarray:
    """Return a fixed mask over a fifth of each class. A class with one example stays in the training split."""
    order = np.lexsort((np.random.default_rng(0).random(len(labels)), labels))
    rank_in_class = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return (rank_in_class % 5 == 1)[np.argsort(order)]


def make_test_mask(labels: np.ndarray, test_count: int, source: object) -> np.ndarray:
    """Return a mask over the last `test_count` examples, or over a holdout if `test_count` is 0."""
    is_test = np.arange(len(labels)) >= len(labels) - test_count if test_count else make_holdout_mask(labels)
    if not is_test.any():
        raise FedwardError(f"{source} has one example per class, so none is left to test on; add more")
    return is_test
