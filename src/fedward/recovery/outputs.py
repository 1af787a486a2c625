"""The probes and outputs that removal and tracing compare, for any task."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fedward.core.batches import Batch, count_rows, select_rows
from fedward.core.records import State
from fedward.defences.base import Round
from fedward.defences.contrast.config import SERVER_CONFIG
from fedward.defences.contrast.probes.probe_set import add_local_statistics, get_probe_set
from fedward.defences.contrast.probes.synthesis import synthesise_probes
from fedward.inference.runner import ModelReplica
from fedward.tasks.classification import to_class_logits

_MAX_BATCH_SIZE, _MIN_BATCH_SIZE, _MAX_OUTPUT_VALUES = 32, 2, 2**23
_TEMPERATURE = 1.5  # in distillation, a higher one or a loss on the logits transfers part of a backdoor


@torch.enable_grad()
def get_probes(round: Round) -> Batch:
    """Return the caller's probes, or else synthetic ones."""
    probes = round.inputs.probes
    return synthesise_probes(round, SERVER_CONFIG.synthesis_steps) if probes is None else probes


def complete_statistics(round: Round, state: State) -> State:
    """Return `state` with estimates of the running statistics that are not broadcast, unless it has them."""
    if all(key in state for key in round.subject.statistics) or round.inputs.shape is None:
        return state
    return add_local_statistics(round, get_probe_set(round), state)


class OutputReader:
    """Computes a task's outputs: values, or logits with at least two classes on axis 1.

    Attributes:
        is_categorical: Whether the outputs are logits.
        batch_size: The number of inputs per forward pass.
    """

    @torch.no_grad()
    def __init__(self, model: ModelReplica, probes: Batch) -> None:
        output = model.compute_output(select_rows(probes, slice(_MIN_BATCH_SIZE)))
        self.is_categorical = not model.task.predict(output).is_floating_point()
        self.batch_size = min(max(_MAX_OUTPUT_VALUES // output[0].numel(), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)

    def compute_output(self, model: ModelReplica, batch: Batch) -> Tensor:
        output = model.compute_output(batch)
        return to_class_logits(output) if self.is_categorical else output

    @torch.no_grad()
    def predict(self, model: ModelReplica, batch: Batch) -> Tensor:
        """Return the labels or values for any number of inputs."""
        outputs = self._iterate_outputs(model, batch)
        return torch.cat([output.argmax(1) if self.is_categorical else output for output in outputs])

    def measure_distance(self, predictions: Tensor, others: Tensor) -> float:
        """Return the fraction of labels that differ, or the mean absolute difference of values."""
        return float(((predictions != others).float() if self.is_categorical else (predictions - others).abs()).mean())

    def compute_divergences(self, output: Tensor, target: Tensor) -> Tensor:
        """Return each input's KL divergence or squared error."""
        if self.is_categorical:
            output, target = ((logits / _TEMPERATURE).log_softmax(1) for logits in (output, target))
            return F.kl_div(output, target, reduction="none", log_target=True).reshape(len(output), -1).sum(1)
        return (output - target).square().reshape(len(output), -1).sum(1)

    @torch.no_grad()
    def measure_divergences(self, model: ModelReplica, teacher: ModelReplica, batch: Batch) -> Tensor:
        """Return `compute_divergences` for any number of inputs."""
        outputs, targets = (self._iterate_outputs(each, batch) for each in (model, teacher))
        return torch.cat(list(map(self.compute_divergences, outputs, targets)))

    def _iterate_outputs(self, model: ModelReplica, batch: Batch) -> Iterator[Tensor]:
        for rows in torch.arange(count_rows(batch)).split(self.batch_size):
            yield self.compute_output(model, select_rows(batch, rows))
