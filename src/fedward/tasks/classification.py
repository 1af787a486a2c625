"""Classification: one label per input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedward.core.batches import Batch, count_rows
from fedward.core.errors import FedwardError
from fedward.tasks.activations import OutputType, compute_logits, detect_output_type
from fedward.tasks.base import RunModel, Target, Task, Trial, describe_output, get_field


def to_class_logits(logits: Tensor) -> Tensor:
    """Return logits with one column per class: a single logit becomes two."""
    return torch.cat([-logits, logits], 1) / 2 if logits.shape[1] == 1 else logits


class Classification(Task):
    """Outputs are logits, probabilities or log-probabilities, with the classes on axis 1."""

    name = "classification"
    has_class_logits = True

    def __init__(self, trial: Trial | None = None) -> None:
        self.output_type: OutputType = "logits"
        if trial is not None:
            self.output_type = detect_output_type(lambda run: self.extract_output(run(trial.batch), trial.batch), trial)

    @classmethod
    def matches_model(cls, trial: Trial) -> bool:
        return _is_matrix(_get_logits(trial.output), trial.row_count)

    def extract_output(self, output: Any, batch: Batch) -> Tensor:
        """Return the tensor in a raw output, before any conversion to logits."""
        if not _is_matrix(logits := _get_logits(output), row_count := count_rows(batch)):
            raise FedwardError(
                f"the model must return class logits of shape (inputs, labels), but returned {describe_output(logits)} "
                f"for {row_count} inputs. Pass forward=lambda model, batch: ... to select the logits"
            )
        return logits.reshape(row_count, -1).float()

    def compute_output(self, run_model: RunModel, batch: Batch) -> Tensor:
        return compute_logits(lambda: self.extract_output(run_model(batch), batch), self.output_type)

    def describe_target(self, column: int) -> Target:
        return Target(f"label {column}", column)

    def predict(self, output: Tensor) -> Tensor:
        return to_class_logits(output).argmax(1)

    def compute_loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(to_class_logits(output), targets)

    def force_target(self, predictions: Tensor, column: int) -> Tensor:
        return torch.full_like(predictions, column)


def _get_logits(output: Any) -> Any:
    return output if (logits := get_field(output, "logits")) is None else logits


def _is_matrix(logits: Any, row_count: int) -> bool:
    return (
        isinstance(logits, Tensor)
        and logits.is_floating_point()
        and logits.shape[:1] == (row_count,)
        and all(size == 1 for size in logits.shape[2:])
    )
