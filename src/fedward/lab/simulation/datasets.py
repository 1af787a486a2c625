"""Loads an experiment's dataset onto its device."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from fedward.core.errors import FedwardError
from fedward.data.dataset import Dataset, Examples
from fedward.data.load import load_dataset


@lru_cache(maxsize=2)
def load_subset(
    name: str, path: Path | None, classes: tuple[int, ...] | None, device: torch.device, **options: Any
) -> Dataset:
    """Load the examples of `classes`, relabelled from 0, or all examples if it is None."""
    dataset = load_dataset(name, path, **options)
    splits = [dataset.train, dataset.test]
    if classes is not None and dataset.task == "classification":  # else `check_compatibility` rejects the setting
        if max(classes) >= (class_count := len(dataset.classes)) or len(set(classes)) < len(classes):
            raise FedwardError(f"data.classes must be different labels from 0 to {class_count - 1}, got {classes}")
        labels = torch.full((class_count,), -1).index_put((torch.tensor(classes),), torch.arange(len(classes)))
        splits = [replace(split, y=labels[split.y])[labels[split.y] >= 0] for split in splits]
        dataset = replace(dataset, classes=tuple(dataset.classes[label] for label in classes))
    train, test = (
        Examples(s.x.to(device), s.y.to(device), None if s.groups is None else s.groups.to(device)) for s in splits
    )
    return replace(dataset, train=train, test=test)
