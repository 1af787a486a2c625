"""Segmentation. The backdoor relabels the pixels of `attack.target` as `attack.output`, by default the background."""

import statistics

from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.data.dataset import NO_TARGET
from fedward.lab.objectives.base import Objective, Score


class SegmentationObjective(Objective):
    def compute_score(self, predicted: Tensor, y: Tensor) -> Score:
        """Return the mean Dice coefficient of the foreground classes, each over all labelled pixels."""
        predicted, y = predicted[y != NO_TARGET], y[y != NO_TARGET]
        counts = zip(*map(self._count_classes, (y[predicted == y], predicted, y)), strict=True)
        dice = [2 * correct / (positive + total) for correct, positive, total in list(counts)[1:] if total]
        return Score(statistics.fmean(dice or [0]), super().compute_score(predicted, y).recalls)

    def force_targets(self, y: Tensor) -> Tensor:
        return y.masked_fill(y == self.attack.target, int(self.attack.output or 0))

    def describe_backdoor(self) -> str:
        source = self._describe_class("attack.target", self.attack.target)
        replacement = self._describe_class("attack.output", self.attack.output or 0)
        if replacement == source and self.attack.attackers:
            raise FedwardError(f"attack.target and attack.output are both {source}; set one to another class")
        return f"{replacement} in place of {source}"
