"""Regression: real values of any shape, such as a price, a forecast or a depth map."""

import copy
import math
import re
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fedward.core.batches import Batch, count_rows
from fedward.core.errors import FedwardError
from fedward.tasks.base import RunModel, Target, Task, Trial, describe_output, get_field, iterate_tensors
from fedward.tasks.segmentation import Segmentation

_MAX_CELLS = 128  # more outputs than this are averaged with their neighbours, which bounds the cost of label energy
_FIELDS = ("prediction_outputs", "regression_outputs", "predicted_depth", "forecast")
_CLASS_NAME = re.compile("^(?!.*(class|logi|softmax|binary|nomial|autoreg)).*(forecast|regress)")


class Regression(Task):
    """Each output is standardised on the probes, and has two scores: one for lowering it and one for raising it."""

    name = "regression"
    reference_size = 256
    _mean: Tensor
    _std: Tensor

    def __init__(self, trial: Trial) -> None:
        self._shape = tuple(self.compute_output(trial.run_model, trial.batch).shape[1:]) or (1,)
        self._cells = list(self._shape)
        while math.prod(self._cells) > _MAX_CELLS:
            axis = self._cells.index(max(self._cells))
            self._cells[axis] = math.ceil(self._cells[axis] / 2)

    @classmethod
    def matches_model(cls, trial: Trial) -> bool:
        if (values := _select_values(trial.output, trial.row_count)) is None:
            return False
        module = trial.run_model.module
        if (
            get_field(trial.output, *_FIELDS) is not None
            or getattr(getattr(module, "config", None), "problem_type", None) == "regression"
            or _CLASS_NAME.search(type(module).__name__.lower().replace("_", ""))
        ):
            return True
        if values.shape[2:].numel() > 1:
            return bool(trial.dense_parts) and not Segmentation.matches_model(trial)
        # Any other shape is a classifier's too, but for (inputs, steps, 1) to (inputs, horizon, 1).
        return values.ndim == 3 and values.shape[1] > 1 and any(part.shape[2:] == (1,) for part in trial.dense_parts)

    def fit_reference(self, outputs: Tensor) -> Self:
        values, fitted = self._pool_outputs(outputs).nan_to_num(0, 0, 0), copy.copy(self)
        std, fitted._mean = torch.std_mean(values, 0, correction=0)
        std = std.maximum(1e-4 * fitted._mean.abs())  # below it, rounding error would dominate
        fitted._std = std.where(std > 0, 1)
        return fitted

    def compute_output(self, run_model: RunModel, batch: Batch) -> Tensor:
        if (values := _select_values(output := run_model(batch), count_rows(batch))) is None:
            raise FedwardError(
                f"task={self.name!r} needs floating-point outputs with one row per input, but the model returned "
                f"{describe_output(output)} for {count_rows(batch)} inputs. Pass forward= to select them"
            )
        return values.float()

    def compute_scores(self, run_model: RunModel, batch: Batch) -> Tensor:
        values = self._pool_outputs(self.compute_output(run_model, batch))
        scores = (values - self._mean.to(values)) / self._std.to(values)
        return scores if scores.shape[1] == 1 else torch.stack([-scores, scores], 2).flatten(1)

    def describe_target(self, column: int) -> Target:
        cell, is_raised = divmod(column, 2)
        index = int(self._get_output_indices()[cell])
        position = [int(i) for i in torch.unravel_index(torch.tensor(index), self._shape)]
        name = f"output {position if len(position) > 1 else index}" if math.prod(self._shape) > 1 else "the output"
        return Target(f"{name} {'upwards' if is_raised else 'downwards'}", index, 1 if is_raised else -1)

    def compute_loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(output, targets.to(output).reshape_as(output))

    def force_target(self, predictions: Tensor, column: int) -> Tensor:
        """Force every output to three standard deviations from its mean, in the direction of `column`."""
        std, mean = torch.std_mean(predictions, 0, correction=0)
        return (mean + (3 if column % 2 else -3) * std).expand_as(predictions).clone()

    def measure_agreement(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Return 1 minus the RMS error, relative to the distance of `targets` from the reference's mean, or 0."""
        predictions, targets = (
            (self._pool_outputs(v) - self._mean.to(v)) / self._std.to(v) for v in (predictions, targets)
        )
        errors = (predictions - targets).square().mean(1).sqrt()
        return (1 - errors / targets.square().mean().sqrt().clamp_min(1e-12)).clamp_min(0)

    def _pool_outputs(self, outputs: Tensor) -> Tensor:
        outputs = outputs.reshape(len(outputs), *self._shape)
        for axis, count in enumerate(self._cells, 1):
            if count < outputs.shape[axis]:
                moved = outputs.movedim(axis, -1)
                pooled = F.adaptive_avg_pool1d(moved.flatten(0, -2), count)
                outputs = pooled.unflatten(0, moved.shape[:-1]).movedim(-1, axis)
        return outputs.flatten(1)

    def _get_output_indices(self) -> Tensor:
        """Return the flat index of the output at the centre of each cell."""
        indices = torch.zeros((), dtype=torch.long)
        for size, count in zip(self._shape, self._cells, strict=True):
            indices = indices[..., None] * size + (2 * torch.arange(count) + 1) * size // (2 * count)
        return indices.flatten()


def _select_values(output: Any, row_count: int) -> Tensor | None:
    """Return the prediction in a raw output. Of a tuple it is the first tensor, as in `(forecast, hidden_state)`."""
    field = get_field(output, *_FIELDS, "logits", "out")
    for values in iterate_tensors(output if field is None else field):
        if values.shape[:1] == (row_count,):
            return values
        if row_count == 1:  # the model ends in squeeze()
            return values[None]
    return None
