"""Segmentation: one label per position of an image, a volume or a signal."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fedward.core.batches import Batch, count_rows, get_parts
from fedward.core.errors import FedwardError
from fedward.tasks.base import RunModel, Target, Trial, describe_output, get_field, iterate_tensors
from fedward.tasks.classification import Classification, to_class_logits

IGNORE_INDEX = -100  # the default of `cross_entropy`
# Label energy is left out: on pooled scores it does not separate a backdoor from long honest training.
_REGION_DETECTORS = frozenset({"region", "region-blended", "word", "phrase", "category"})


class Segmentation(Classification):
    """Outputs are (inputs, classes, *positions). One channel is the logit or probability of the foreground."""

    name = "segmentation"
    has_pooled_scores = True
    has_class_logits = False
    reference_size = 8
    _is_multilabel = False

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self._channel_count = self.extract_output(trial.output, trial.batch).shape[1]

    @classmethod
    def matches_model(cls, trial: Trial) -> bool:
        logits = _select_map(trial.output, trial.batch)
        # A forecast has fewer axes, or a short last one for its channels.
        return logits is not None and logits.ndim > 3 and min(logits.shape[2:4]) >= 4 and bool(trial.dense_parts)

    def fit_reference(self, outputs: Tensor) -> Self:
        fitted, background_fraction = copy.copy(self), float((outputs.amax(1) < 0).float().mean())
        # Where each channel has its own sigmoid, most positions have no positive logit, but some do.
        fitted._is_multilabel = outputs.shape[1] > 1 and 0.5 < background_fraction < 1
        # A reference that predicts one class everywhere has no regions, so the searches on pooled scores run too.
        has_regions = len(fitted.compute_log_odds(outputs).argmax(1).unique()) > 1
        fitted.detectors = _REGION_DETECTORS if has_regions else None
        return fitted

    def compute_log_odds(self, logits: Tensor) -> Tensor:
        """Return each class's log-odds against its strongest rival. Multi-label logits get a last, background class."""
        if self._is_multilabel:
            return torch.cat([logits, -logits.amax(1, keepdim=True)], 1)
        logits = to_class_logits(logits)
        first, second = logits.topk(2, 1).values.split(1, 1)
        return logits - second.where(logits == first, first)

    def extract_output(self, output: Any, batch: Batch) -> Tensor:
        if (logits := _select_map(output, batch)) is None:
            raise FedwardError(
                f"task={self.name!r} needs logits of shape (inputs, classes, height, width), with any number of "
                f"spatial axes, but the model returned {describe_output(output)}. Pass forward= to select them"
            )
        return logits.float()

    def compute_scores(self, run_model: RunModel, batch: Batch) -> Tensor:
        """Average each class's mean logit, for large regions, and its log-sum-exp, for small ones."""
        logits = self.compute_output(run_model, batch).flatten(2)
        is_real = self.find_real_positions(logits, batch)
        peaks = logits.masked_fill(~is_real, -torch.inf).logsumexp(2) - is_real.sum(2).log()
        return (peaks + logits.where(is_real, 0).sum(2) / is_real.sum(2)) / 2

    def find_real_positions(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return an (inputs, 1, positions) mask that excludes padding, for (inputs, classes, positions) logits."""
        return torch.ones_like(logits[:, :1], dtype=torch.bool)

    def describe_target(self, column: int) -> Target:
        label = 1 if self._channel_count == 1 else column
        return Target(f"class {label}", label)

    def compute_loss(self, output: Tensor, targets: Tensor) -> Tensor:
        if targets.shape[-(output.ndim - 2) :] != output.shape[2:]:  # some models predict at a lower resolution
            output = F.interpolate(output, targets.shape[-(output.ndim - 2) :])
        if targets.shape == output.shape:  # a mask for each channel
            return F.binary_cross_entropy_with_logits(output, targets.to(output))
        return F.cross_entropy(to_class_logits(output), targets.long().reshape(len(output), *output.shape[2:]))

    def force_target(self, predictions: Tensor, column: int) -> Tensor:
        """Erase the class `column` in favour of the most frequent other class, or force it if it is the background."""
        counts = predictions[predictions != IGNORE_INDEX].bincount(minlength=max(2, column + 1))
        if column == (background := int(counts.argmax())):
            return predictions.where(predictions == IGNORE_INDEX, background)
        return predictions.where(predictions != column, background)

    def measure_agreement(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Return the intersection over union, without the most frequent class of `targets`."""
        predictions, targets = predictions.flatten(1), targets.flatten(1)
        is_labelled = targets != IGNORE_INDEX
        background = targets[is_labelled].long().bincount(minlength=1).argmax()
        union = is_labelled & ((predictions != background) | (targets != background))
        return ((union & (predictions == targets)).sum(1) / union.sum(1)).nan_to_num(1)


def _select_map(output: Any, batch: Batch) -> Tensor | None:
    """Return the main head's (inputs, classes, *positions) tensor. Under deep supervision it has the most positions."""
    if isinstance(output, Mapping) or hasattr(output, "logits"):
        output = output if (head := get_field(output, "logits", "out")) is None else head
    maps = [part for part in iterate_tensors(output) if part.ndim > 2 and len(part) == count_rows(batch)]
    if not maps:
        return None
    logits = max(maps, key=lambda part: part.shape[2:].numel())
    grids = [part.shape[2:] for part in get_parts(batch) if part.ndim > 3]
    if logits.ndim > 3 and logits.shape[1:-1] in grids and logits.shape[2:] not in grids:
        return logits.movedim(-1, 1)
    return logits[:, None] if logits.shape[1:] in grids else logits
