"""The in-memory representation of a dataset."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

NO_TARGET = -100  # an unlabelled pixel or an answer's padding, which PyTorch's cross-entropy ignores


@dataclass(frozen=True)
class Examples:
    """Inputs with their labels.

    Attributes:
        x: The inputs. Images are uint8 (n, channels, height, width); `fedward.data.kinds` has the other types.
        y: The class indices, int64 (n,). For other tasks: masks, forecasts or the token ids of answers.
        groups: The author, site or topic of each example, int64 (n,), if the dataset records it.
    """

    x: Tensor
    y: Tensor
    groups: Tensor | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: Tensor | slice) -> "Examples":
        return Examples(self.x[index], self.y[index], None if self.groups is None else self.groups[index])


@dataclass(frozen=True)
class Dataset:
    """An image classification task.

    Attributes:
        kind: The type of the inputs: "images", "table", "text", "image-text" or "series".
        task: The type of the targets: "classification", "segmentation", "regression" or "causal-lm".
        train: The training split.
        test: The test split.
        classes: The class names, by index.
        mean: The mean of each channel, on pixels in [0, 1].
        std: The standard deviation of each channel.
    """

    kind: ClassVar[str] = "images"
    task: ClassVar[str] = "classification"

    train: Examples
    test: Examples
    classes: tuple[str, ...]
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return tuple(self.train.x.shape[1:])

    def raw(self, x: Tensor, augment: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Convert stored inputs to the values that triggers modify: pixels in [0, 1], from `augment` if given."""
        return x / 255 if augment is None else augment(x)

    def normalise(self, pixels: Tensor) -> Any:
        """Convert the output of `raw` to the model's inputs."""
        mean, std = torch.tensor([self.mean, self.std]).to(pixels.device, non_blocking=True)[:, :, None, None]
        return (pixels - mean) / std


def split_examples(examples: Examples, is_test: np.ndarray) -> tuple[Examples, Examples]:
    """Return the training and the test examples."""
    return examples[torch.from_numpy(~is_test)], examples[torch.from_numpy(is_test)]


def compute_channel_statistics(images: Tensor) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each channel's mean and standard deviation, from its histogram to avoid a floating-point copy."""
    counts = torch.stack([channel.flatten().bincount(minlength=256) for channel in images.unbind(1)]).numpy()
    frequencies, levels = counts / counts.sum(axis=1, keepdims=True), np.arange(256) / 255
    mean = frequencies @ levels
    std = np.sqrt((frequencies * (levels - mean[:, None]) ** 2).sum(axis=1)).round(4)
    return tuple(mean.round(4).tolist()), tuple(np.where(std > 0, std, 1.0).tolist())
