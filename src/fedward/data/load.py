"""Loads a dataset by name and validates it, because a plug-in may return anything."""

import inspect
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.data import DATASETS
from fedward.data.dataset import NO_TARGET, Dataset, Examples
from fedward.data.kinds import Corpus
from fedward.data.prompts import PromptCorpus
from fedward.data.series import SeriesCorpus
from fedward.data.sources import require_path

_CLASS_TASKS = ("classification", "segmentation")


def load_dataset(
    name: str,
    path: Path | None = None,
    *,
    length: int = 32,
    output_length: int = 6,
    pretrained: str | None = None,
    **options: Any,
) -> Dataset:
    """Load and validate a dataset.

    Args:
        name: A built-in dataset, or a plug-in as `module:function`.
        path: Its files. A built-in dataset is otherwise looked up in `FEDWARD_DATA` or downloaded.
        length: The number of tokens per text, or of past values per window of a series.
        output_length: The number of tokens per answer, or of values per forecast.
        pretrained: The model whose tokenizer is used. By default a vocabulary is built from the training texts.
        options: Passed to the dataset's function: `label`, `columns` or `decimal`.
    """
    load = DATASETS.load(name)
    if not callable(load):
        raise FedwardError(f"the dataset {name!r} must be a function that takes a path and returns a Dataset")
    for key in options.keys() - inspect.signature(load).parameters.keys():
        raise FedwardError(f"the dataset {name!r} has no use for data.{key}; remove that setting")
    dataset = load(None if path is None else require_path(path), **options)
    if isinstance(dataset, Corpus):
        dataset = dataset.encode(length, pretrained)
    elif isinstance(dataset, PromptCorpus):
        dataset = dataset.encode(length, output_length, pretrained)
    elif isinstance(dataset, SeriesCorpus):
        dataset = dataset.encode(length, output_length)
    if error := next(_find_errors(dataset), None):
        raise FedwardError(f"the dataset {name!r} cannot be used: {error}")
    return dataset


def _find_errors(dataset: Dataset) -> Iterator[str]:
    """Yield validation errors. Only the first is consumed, so each check may rely on the earlier ones."""
    if not isinstance(dataset, Dataset):
        yield f"it must return a fedward.data.dataset.Dataset, not {_describe_value(dataset)}"
    if dataset.task in _CLASS_TASKS and (not isinstance(dataset.classes, tuple | list) or len(dataset.classes) < 2):
        yield f"classes must be a tuple of two or more names, not {dataset.classes!r}"
    for split in ("train", "test"):
        yield from _find_split_errors(split, getattr(dataset, split), dataset)
    if dataset.test.x.shape[1:] != dataset.train.x.shape[1:]:
        yield f"test.x is {_describe_value(dataset.test.x)}, but training images are {dataset.input_shape}"
    lengths = {len(values) if isinstance(values, tuple | list) else 0 for values in (dataset.mean, dataset.std)}
    if lengths not in ({1}, {dataset.input_shape[0]}):
        yield "mean and std must both be tuples of one number, or of one for each channel"
    if not all(map(math.isfinite, (*dataset.mean, *dataset.std))) or min(dataset.std) <= 0:
        yield f"mean must be finite and std positive, not {dataset.mean} and {dataset.std}"


def _find_split_errors(split: str, examples: Examples, dataset: Dataset) -> Iterator[str]:
    if not isinstance(examples, Examples):
        yield f"{split} must be a fedward.data.dataset.Examples, not {_describe_value(examples)}"
    x, kind, class_count = examples.x, dataset.kind, len(dataset.classes)
    if kind == "images" and not (isinstance(x, Tensor) and x.dtype == torch.uint8 and x.ndim == 4 and x.shape[1] <= 4):
        yield f"{split}.x must be a uint8 tensor (n, channels, height, width), not {_describe_value(x)}"
    if x.numel() == 0:
        yield f"{split} is empty; give it at least one example"
    shapes: dict[str, tuple[int, ...]] = {} if examples.groups is None else {"groups": (len(x),)}
    if dataset.task in _CLASS_TASKS:
        shapes = {"y": (len(x), *(x.shape[2:] if dataset.task == "segmentation" else ())), **shapes}
    for key, shape in shapes.items():
        column = getattr(examples, key)
        if not (isinstance(column, Tensor) and column.dtype == torch.int64 and column.shape == shape):
            yield f"{split}.{key} must be an int64 tensor of shape {shape}, not {_describe_value(column)}"
    if dataset.task not in _CLASS_TASKS:
        return
    labels = examples.y.masked_fill(examples.y == NO_TARGET, 0) if dataset.task == "segmentation" else examples.y
    low, high = map(int, labels.aminmax())
    if low < 0 or high >= class_count:
        yield f"{split}.y runs from {low} to {high}; with {class_count} classes it must be in 0 to {class_count - 1}"


def _describe_value(value: object) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
