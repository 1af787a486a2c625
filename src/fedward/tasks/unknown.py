"""A model whose outputs fit no task. Defences that only read weights accept it."""

from torch import Tensor, tensor

from fedward.core.batches import Batch, count_rows
from fedward.tasks.base import RunModel, Task, Trial, describe_output, iterate_tensors


class UnknownTask(Task):
    name = "unknown"

    def __init__(self, trial: Trial) -> None:
        self.error = (
            f"the model must return class logits of shape (inputs, labels), or the outputs of another task, but "
            f"returned {describe_output(trial.output)} for {trial.row_count} inputs. "
            "Pass task=, or forward=lambda model, batch: ... to select the outputs"
        )

    def compute_output(self, run_model: RunModel, batch: Batch) -> Tensor:
        """Return one value, which is NaN if any output is. An infinite output may be a mask."""
        total = sum((part.float().tanh().sum() for part in iterate_tensors(run_model(batch))), tensor(0.0))
        return total.expand(count_rows(batch), 1)
