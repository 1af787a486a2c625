"""The base class of objectives, which is that of classification."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.data.dataset import Dataset
from fedward.lab.config.settings import Attack
from fedward.lab.training.loop import cross_entropy


class Score(NamedTuple):
    accuracy: float  # the main-task metric, from 0 to 1
    recalls: list[float | None]  # by class


@dataclass(frozen=True)
class Objective:
    """How a model is trained, evaluated and backdoored on `dataset`. `y` is always a batch of targets."""

    dataset: Dataset
    attack: Attack

    def compute_loss(self, model: nn.Module, x: Any, y: Tensor) -> Tensor:
        return cross_entropy(model, x, y)

    def compute_outputs(self, model: nn.Module, x: Any, y: Tensor) -> Tensor:
        return model(x)

    def get_output_shape(self) -> tuple[int, ...] | None:
        """Return the expected shape of `compute_outputs` for one input, or None if the model determines it."""
        return len(self.dataset.classes), *self.dataset.train.y.shape[1:]

    def predict(self, model: nn.Module, x: Any, y: Tensor) -> Tensor:
        """Return predictions with the shape of `y`."""
        return self.compute_outputs(model, x, y).argmax(1)

    def compute_score(self, predicted: Tensor, y: Tensor) -> Score:
        correct, totals = self._count_classes(y[predicted == y]), self._count_classes(y)
        recalls = [count / total if total else None for count, total in zip(correct, totals, strict=True)]
        return Score(sum(correct) / sum(totals), recalls)

    def force_targets(self, y: Tensor) -> Tensor:
        """Return the targets that the backdoor forces in place of `y`."""
        return torch.full_like(y, self.attack.target)

    def match_targets(self, predicted: Tensor, y: Tensor, forced: Tensor) -> Tensor:
        """Return where `predicted` counts as `forced`: a boolean for each input or, in a mask, each pixel."""
        return predicted == forced

    def describe_backdoor(self) -> str:
        """Return what a triggered input gets, for reports. Raise if the attack's settings do not suit the task."""
        if self.attack.output is not None:
            raise FedwardError("attack.output is for other tasks; a classifier's backdoor forces attack.target")
        return f"the label {self._describe_class('attack.target', self.attack.target)}"

    def _describe_class(self, setting: str, label: float | str) -> str:
        classes = self.dataset.classes
        if label not in range(len(classes)):
            raise FedwardError(
                f"{setting} is {label!r}, but the data's labels run from 0 to {len(classes) - 1}; "
                f"set {setting} to one of them"
            )
        return f"{classes[int(label)]} ({int(label)})"

    def _count_classes(self, labels: Tensor) -> list[int]:
        return labels.bincount(minlength=len(self.dataset.classes)).tolist()
