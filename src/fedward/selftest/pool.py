"""The examples that simulated clients train on."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from fedward.core.batches import Batch, count_rows, get_parts, select_rows
from fedward.core.errors import FedwardError
from fedward.defences.contrast.probes.probe_set import ProbeSet
from fedward.inference.inputs import Inputs
from fedward.inference.runner import ModelReplica, ModelRunner
from fedward.modalities.tokens import Tokens
from fedward.selftest.augmentation import augment_inputs
from fedward.tasks.causal_lm import CausalLanguageModel

BATCH_SIZE = 32
_POOL_SIZE, _MIN_POOL_SIZE, _MAX_POOL_VALUES = 2048, 128, 2**26
_GROUP_COUNT = 8  # for a task without classes
_TARGET_NOISE = 0.3  # of the outputs' standard deviation


@dataclass(frozen=True)
class ExamplePool:
    """Inputs with their training targets.

    Attributes:
        inputs: The inputs, with their own range, and the means to insert a trigger.
        targets: The caller's labels, or else pseudo-labels.
        predictions: The predictions of the caller's model.
        groups: Each row's class, or for other tasks its cluster of outputs. Skewed clients favour some groups.
    """

    inputs: ProbeSet
    targets: Tensor
    predictions: Tensor
    groups: Tensor

    @classmethod
    def build(cls, runner: ModelRunner, model: ModelReplica, source: Inputs, labels: Any) -> Self:
        """Sample a pool from the probes of `source`. Without `labels`, a small `source` is augmented."""
        assert source.probes is not None
        values_per_row = sum(part[0].numel() for part in get_parts(source.probes))
        size = min(max(_MAX_POOL_VALUES // values_per_row, _MIN_POOL_SIZE), _POOL_SIZE)
        rows = torch.randperm(count_rows(source.probes))[:size]
        pool = cls._label_inputs(runner, model, replace(source, probes=select_rows(source.probes, rows)))
        if labels is not None:
            targets = _validate_labels(runner, labels, count_rows(source.probes), pool.targets)[rows]
            return replace(pool, targets=targets, groups=targets if runner.task.has_class_logits else pool.groups)
        if len(rows) == size:
            return pool
        return cls._label_inputs(runner, model, replace(source, probes=augment_inputs(pool.inputs, pool.groups, size)))

    @classmethod
    @torch.no_grad()
    def _label_inputs(cls, runner: ModelRunner, model: ModelReplica, inputs: Inputs) -> Self:
        assert inputs.probes is not None
        task, row_count = runner.task, count_rows(inputs.probes)
        directions = torch.randn(runner.labels or 1, _GROUP_COUNT).to(runner.device)
        predictions, samples, projections = [], [], []
        for rows in torch.arange(row_count).split(BATCH_SIZE):
            output = model.compute_output(batch := select_rows(inputs.probes, rows))
            if output.isnan().any():
                raise FedwardError("the model gives NaN on some inputs; check their scale and its weights")
            predictions.append(task.predict(output))
            # Training on the likeliest next token would sharpen a language model far faster than real text does.
            samples += [torch.multinomial(output.softmax(1), 1)[:, 0]] if task.name == CausalLanguageModel.name else []
            projections += [] if task.has_class_logits else [model(batch) @ directions]
        groups = predicted = torch.cat(predictions)
        targets = torch.cat(samples or predictions)
        if projections:
            groups = (torch.cat(projections) - torch.cat(projections).mean(0)).argmax(1)
        if predicted.is_floating_point():  # exact values would give no gradient
            targets = predicted + _TARGET_NOISE * predicted.std(0) * torch.randn_like(predicted)
        x = inputs.get_dense_probes()
        x = torch.empty(row_count, 0, device=runner.device) if x is None else x
        return cls(ProbeSet(inputs, x, Tokens.find(runner, inputs)), targets, predicted, groups)

    def select_inputs(self, rows: Tensor) -> Batch:
        return self.inputs.build_batch(self.inputs.x[rows], rows)

    def sample_rows(self, count: int, concentration: float | None = None) -> Tensor:
        """Sample with replacement, in group proportions from Dirichlet(`concentration`), or IID if it is None."""
        weights = torch.ones(int(self.groups.max()) + 1, dtype=torch.float64)
        if concentration is not None:
            weights = torch.distributions.Dirichlet(concentration * weights).sample()
        return torch.multinomial(weights[self.groups.cpu()], count, replacement=True).to(self.groups.device)


def _validate_labels(runner: ModelRunner, labels: Any, row_count: int, like: Tensor) -> Tensor:
    """Return `labels` with the row shape, dtype and device of the pseudo-labels `like`."""
    try:
        values = torch.as_tensor(labels).detach().to(like.device)
    except (TypeError, ValueError, RuntimeError):
        raise FedwardError(f"labels must be a tensor or an array of numbers, got {type(labels).__name__}") from None
    shape = (row_count, *like.shape[1:])
    if values.squeeze().shape != tuple(size for size in shape if size != 1):
        raise FedwardError(
            f"labels must have the shape {shape}, as the {runner.task.name} predictions for the inputs do; got "
            f"{tuple(values.shape)}. Without labels, the model's predictions are used"
        )
    converted = values.reshape(shape).to(like)
    if not values.isfinite().all() or not (like.is_floating_point() or (converted == values.reshape(shape)).all()):
        raise FedwardError("labels must be finite, and class labels must be whole numbers")
    if runner.task.has_class_logits and not 0 <= converted.min() <= converted.max() < runner.classes:
        raise FedwardError(
            f"labels must be from 0 to {runner.classes - 1}, as the model has {runner.classes} classes; "
            f"got {int(converted.min())} to {int(converted.max())}"
        )
    return converted
