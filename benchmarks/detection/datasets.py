"""Datasets that only the benchmark uses."""

from pathlib import Path

import torch

from fedward.data.dataset import Dataset, Examples
from fedward.data.load import load_dataset


def load_fashion_pairs(path: Path | None) -> Dataset:
    """Return a 100-class task: two half-size Fashion-MNIST images on a diagonal, labelled by the ordered pair."""
    source, rng = load_dataset("fashion-mnist", path), torch.Generator().manual_seed(0)

    def pair_examples(examples: Examples) -> Examples:
        small, partners = examples.x[..., ::2, ::2], torch.randperm(len(examples), generator=rng)
        x = torch.zeros_like(examples.x)
        x[..., :14, 14:], x[..., 14:, :14] = small, small[partners]
        return Examples(x, 10 * examples.y + examples.y[partners])

    classes = tuple(f"{first} and {second}" for first in source.classes for second in source.classes)
    return Dataset(pair_examples(source.train), pair_examples(source.test), classes, (0.14,), (0.28,))
