"""Embedding: an encoder, or several towers whose embeddings are compared, as in CLIP."""

import copy
import re
import sys
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedward.core.batches import Batch, count_rows, select_rows
from fedward.core.errors import FedwardError
from fedward.tasks.base import RunModel, Target, Task, Trial, describe_output, get_field, iterate_tensors

_MAX_ANCHORS, _REPORTED_PROBES = 128, 5
_MIN_STD = 1e-4  # of a unit embedding's values: below it, rounding error would dominate
_FIELD = re.compile(r"(embeds?|embeddings?|pooler_output|last_hidden_state)$")
_MATRIX_PRODUCTS = {"matmul", "__matmul__", "mm"}
_PAIRWISE_FUNCTIONS = {"linear", "inner", "einsum", "cdist", "cosine_similarity"}


class Embedding(Task):
    """The output is the towers' unit embeddings, concatenated. A score is its component towards one probe's."""

    name = "embedding"
    reference_size = sys.maxsize  # a verdict names probes by their index
    _mean: Tensor
    _rows: Tensor  # the probe of each score
    _anchors: Tensor  # (scores, size)
    _neighbours: list[list[int]]

    def __init__(self, trial: Trial) -> None:
        self._anchor_count = _MAX_ANCHORS if trial.probes is None else min(_MAX_ANCHORS, count_rows(trial.probes))
        self._is_pairwise = not _select_named(trial.output) and _returns_similarities(trial)
        self._sizes = [tower.shape[1] for tower in self._compute_towers(trial.run_model, trial.batch)]

    @classmethod
    def matches_model(cls, trial: Trial) -> bool:
        output = trial.output
        if _returns_similarities(trial):
            return True
        if any(
            str(name).endswith(("logits", "out", "outputs", "depth"))
            for name in (output if isinstance(output, Mapping) else ())
        ):
            return False
        if _select_named(output):
            return True
        towers = _select_towers(output, trial.batch)
        if get_field(output, "logits") is not None or not towers or any(t.ndim != 2 or t.shape[1] < 3 for t in towers):
            return False
        if len(towers) > 1:  # a classifier may return (logits, features), but for one input and in two sizes
            return len(trial.parts) > 1 and len({tower.shape for tower in towers}) == 1
        # A saturated softmax has unit length too.
        return bool(((towers[0].norm(dim=1) - 1).abs() < 1e-4).all() and ((towers[0].sum(1) - 1).abs() > 1e-2).any())

    def fit_reference(self, outputs: Tensor) -> Self:
        outputs, fitted = outputs.nan_to_num(0, 0, 0), copy.copy(self)
        fitted._mean = outputs.mean(0)
        # An untrained tower hardly varies, so without its own scale the other tower would hide its changes.
        towers = (outputs - fitted._mean).split(self._sizes, 1)
        scales = torch.cat([t.square().mean().sqrt().clamp_min(_MIN_STD).expand(t.shape[1]) for t in towers])
        centred = torch.cat(towers, 1) / scales
        fitted._rows = torch.arange(self._anchor_count) * len(outputs) // self._anchor_count
        directions = F.normalize(centred, dim=1)
        similarities = directions[fitted._rows] @ directions.T
        fitted._neighbours = similarities.topk(min(_REPORTED_PROBES, len(outputs))).indices.tolist()
        std = (centred @ directions[fitted._rows].T).square().mean().sqrt()
        fitted._anchors = directions[fitted._rows] / std.clamp_min(1) / scales
        return fitted

    def compute_output(self, run_model: RunModel, batch: Batch) -> Tensor:
        return torch.cat(self._compute_towers(run_model, batch), 1) / len(self._sizes) ** 0.5

    def compute_scores(self, run_model: RunModel, batch: Batch) -> Tensor:
        embeddings = self.compute_output(run_model, batch)
        return (embeddings - self._mean.to(embeddings)) @ self._anchors.to(embeddings).T

    def describe_target(self, column: int) -> Target:
        nearest = tuple(self._neighbours[column])
        return Target(f"embeddings towards that of probe {int(self._rows[column])}", nearest_probes=nearest)

    def compute_loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return 1 - F.cosine_similarity(output, targets.to(output)).mean()

    def force_target(self, predictions: Tensor, column: int) -> Tensor:
        return predictions[column * len(predictions) // self._anchor_count].expand_as(predictions).clone()

    def measure_agreement(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Return the cosine similarity around the reference's mean embedding, or 0 if that is negative."""
        mean = self._mean.to(predictions)
        return F.cosine_similarity(predictions - mean, targets - mean).clamp(0, 1)

    def _compute_towers(self, run_model: RunModel, batch: Batch) -> list[Tensor]:
        if self._is_pairwise:
            with _ProductRecorder(count_rows(batch)) as recorder:
                output = run_model(batch)
            towers = recorder.operands
        else:
            towers = _select_towers(output := run_model(batch), batch)
        if not towers:
            raise FedwardError(
                f"task={self.name!r} needs embeddings of shape (inputs, size), or their matrix product, but the model "
                f"returned {describe_output(output)}. Pass forward= to return each tower's embeddings"
            )
        return [F.normalize(_pool_positions(tower.float(), batch), dim=1) for tower in towers]


class _ProductRecorder(TorchFunctionMode):
    """Records the two embedding matrices of the last product that compares all inputs of a batch."""

    def __init__(self, row_count: int) -> None:
        super().__init__()
        self._row_count = row_count
        self.operands: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name, count = func(*args, **(kwargs or {})), getattr(func, "__name__", None), self._row_count
        if name in _MATRIX_PRODUCTS | _PAIRWISE_FUNCTIONS and result.shape == (count, count):
            first, second, *_ = *iterate_tensors(args), None, None
            if first is not None and second is not None and first.numel() == second.numel():
                second = second.T if name in _MATRIX_PRODUCTS or len(second) not in (1, count) else second
                self.operands = [first.reshape(count, -1), second.reshape(count, -1)]
        return result


def _returns_similarities(trial: Trial) -> bool:
    """Return whether an output is (inputs, inputs), which takes two batch sizes to tell."""

    def is_square(output: Any, size: int) -> bool:
        return any(part.shape == (size, size) for part in iterate_tensors(output))

    if not is_square(trial.output, size := trial.row_count):
        return False
    return is_square(trial.run_model(select_rows(trial.batch, torch.arange(size + 1) % size)), size + 1)


def _select_named(output: Any) -> list[Tensor]:
    fields = output.items() if isinstance(output, Mapping) else ()
    return [value for name, value in fields if _FIELD.search(str(name)) and isinstance(value, Tensor)]


def _select_towers(output: Any, batch: Batch) -> list[Tensor]:
    parts = _select_named(output) or iterate_tensors(output)
    return [part for part in parts if part.ndim > 1 and len(part) == count_rows(batch)]


def _pool_positions(states: Tensor, batch: Batch) -> Tensor:
    """Average (inputs, tokens, size) over the real tokens, and (inputs, size, height, width) over the pixels."""
    if states.ndim != 3:
        return states if states.ndim == 2 else states.flatten(2).mean(2)
    mask = get_field(batch, "attention_mask")
    return (states * mask[..., None] if mask is not None and mask.shape == states.shape[:2] else states).mean(1)
