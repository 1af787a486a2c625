"""Tabular, text and image-text datasets. In each, an example is one row of a tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fedward.data.dataset import Dataset, Examples, compute_channel_statistics, split_examples
from fedward.data.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class TableDataset(Dataset):
    """Rows of unscaled float32 features. `mean` and `std` are per feature."""

    kind: ClassVar[str] = "table"
    columns: tuple[str, ...]  # the feature names

    @classmethod
    def of(
        cls, x: np.ndarray, columns: Sequence[str], y: np.ndarray, classes: Sequence[str], is_test: np.ndarray
    ) -> "TableDataset":
        """Build from features `x` and class indices `y`, with a boolean mask `is_test` over the test rows."""
        mean, std = x[~is_test].mean(0, dtype=float), x[~is_test].std(0, dtype=float)
        splits = _split_examples(torch.from_numpy(x).float(), y, is_test)
        scales = tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist())
        return cls(*splits, tuple(classes), *scales, columns=tuple(columns))

    def raw(self, x: Tensor, augment: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        return x

    def normalise(self, rows: Tensor) -> Tensor:
        return (rows - rows.new_tensor(self.mean)) / rows.new_tensor(self.std)


@dataclass(frozen=True, kw_only=True)
class TextDataset(Dataset):
    """Rows of int64 token ids, padded on the right."""

    kind: ClassVar[str] = "text"
    vocabulary: Vocabulary  # the tokenizer that encoded the texts

    def raw(self, x: Tensor, augment: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        return x

    def normalise(self, rows: Tensor) -> Any:
        return rows

    def tokens(self, rows: Tensor) -> Tensor:
        """Return the token ids in `rows`."""
        return rows


@dataclass(frozen=True, kw_only=True)
class PairedDataset(TextDataset):
    """Each row holds an image's pixels and then a text's ids. The model takes the two as a tuple."""

    kind: ClassVar[str] = "image-text"
    image_shape: tuple[int, ...]  # (channels, height, width)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.image_shape

    def raw(self, x: Tensor, augment: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        return concatenate_batches(Dataset.raw(self, self.images(x).byte(), augment), self.tokens(x))

    def normalise(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return Dataset.normalise(self, self.images(rows)), self.tokens(rows)

    def images(self, rows: Tensor) -> Tensor:
        """Return the images in `rows`."""
        return rows[:, : math.prod(self.image_shape)].unflatten(1, self.image_shape)

    def tokens(self, rows: Tensor) -> Tensor:
        return rows[:, math.prod(self.image_shape) :].long()


def concatenate_batches(images: Tensor, tokens: Tensor) -> Tensor:
    """Return rows of a PairedDataset. float32 holds every id exactly."""
    return torch.cat([images.flatten(1).float(), tokens.float()], 1)


@dataclass(frozen=True)
class Corpus:
    """Labelled texts before tokenization, which depends on the model.

    Attributes:
        texts: One text per example.
        y: The class indices.
        classes: The class names, by index.
        is_test: A boolean mask over the test examples.
        images: Optionally one image per example, uint8 (n, channels, height, width).
    """

    texts: Sequence[str]
    y: np.ndarray
    classes: tuple[str, ...]
    is_test: np.ndarray
    images: Tensor | None = None

    def encode(self, length: int, pretrained: str | None) -> TextDataset:
        """Tokenize to `length` ids per text, with the tokenizer of `pretrained` or a new vocabulary."""
        training = (text for text, is_test in zip(self.texts, self.is_test, strict=True) if not is_test)
        vocabulary = Vocabulary.from_texts(training) if pretrained is None else Vocabulary.from_pretrained(pretrained)
        ids = vocabulary.encode(self.texts, length)
        if self.images is None:
            return TextDataset(*_split_examples(ids, self.y, self.is_test), self.classes, vocabulary=vocabulary)
        return PairedDataset(
            *_split_examples(concatenate_batches(self.images, ids), self.y, self.is_test),
            self.classes,
            *compute_channel_statistics(self.images[torch.from_numpy(~self.is_test)]),
            vocabulary=vocabulary,
            image_shape=tuple(self.images.shape[1:]),
        )


def _split_examples(x: Tensor, y: np.ndarray, is_test: np.ndarray) -> tuple[Examples, Examples]:
    return split_examples(Examples(x, torch.from_numpy(y).long()), is_test)
