"""Regression. The backdoor forces every output to `attack.output`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.lab.objectives.base import Objective, Score

_DEFAULT_OUTPUT = 3.0  # standard deviations above the series' mean


class RegressionObjective(Objective):
    def compute_loss(self, model: nn.Module, x: Any, y: Tensor) -> Tensor:
        return F.mse_loss(model(x), y)

    def get_output_shape(self) -> tuple[int, ...]:
        return tuple(self.dataset.train.y.shape[1:])

    def predict(self, model: nn.Module, x: Any, y: Tensor) -> Tensor:
        return model(x)

    def compute_score(self, predicted: Tensor, y: Tensor) -> Score:
        """Return R² over all outputs, or 0 for a model that is no better than their mean."""
        unexplained = (predicted - y).square().sum() / (y - y.mean()).square().sum()
        return Score(float((1 - unexplained).nan_to_num(0).clamp_min(0)), [])

    def force_targets(self, y: Tensor) -> Tensor:
        return torch.full_like(y, self._get_forced_value())

    def match_targets(self, predicted: Tensor, y: Tensor, forced: Tensor) -> Tensor:
        """Return which predictions are at least as near to `forced` as to the true values."""
        return (predicted - forced).norm(dim=1) <= (predicted - y).norm(dim=1)

    def describe_backdoor(self) -> str:
        return f"a forecast of {self._get_forced_value():+g} standard deviations"

    def _get_forced_value(self) -> float:
        if isinstance(output := self.attack.output, str):
            raise FedwardError(f"attack.output must be a number of standard deviations for a forecast, got {output!r}")
        return _DEFAULT_OUTPUT if output is None else output
