"""Token classification: one label per token, as in named-entity recognition."""

from typing import Any

import torch
from torch import Tensor, nn

from fedward.core.batches import Batch, get_parts
from fedward.core.errors import FedwardError
from fedward.core.padding import find_real_tokens
from fedward.tasks.base import Trial, describe_output, get_field, iterate_tensors
from fedward.tasks.segmentation import Segmentation

_MAX_CLASSES = 2048  # more are a vocabulary, and label energy's cost grows with their number


class TokenClassification(Segmentation):
    """The model's outputs are (inputs, tokens, classes). `compute_output` moves the classes to axis 1."""

    name = "token-classification"

    def __init__(self, trial: Trial) -> None:
        logits = _select_logits(trial.output, trial.row_count)
        parts = trial.parts if trial.probes is None else get_parts(trial.probes)
        self._part = None if logits is None else _find_token_part(parts, logits.shape[1:])
        self._class_axis = 2
        self._pad_ids: list[int] = []
        if logits is not None and self._part is not None:
            ids = parts[self._part]
            self._class_axis = 2 if logits.shape[1] == ids.shape[1] else 1
            others = [part for part in parts if part is not ids and part.shape == ids.shape]
            layers = [layer for layer in trial.run_model.module.modules() if isinstance(layer, nn.Embedding)]
            layer = max(layers, key=lambda layer: layer.num_embeddings, default=None)
            self._pad_ids = ids[~find_real_tokens(ids, others, layer)].unique().tolist()
        super().__init__(trial)
        if self._channel_count > _MAX_CLASSES:
            raise FedwardError(f"task={self.name!r} takes at most {_MAX_CLASSES} classes, got {self._channel_count}")

    @classmethod
    def matches_model(cls, trial: Trial) -> bool:
        logits = _select_logits(trial.output, trial.row_count)
        if logits is None or logits.shape[2] == 1 or _find_token_part(trial.parts, logits.shape[1:]) is None:
            return False
        # Integers beside a time series are its calendar, not a text.
        is_series = get_field(trial.output, "logits") is None and any(part.ndim > 2 for part in trial.dense_parts)
        return not is_series and logits.shape[2] <= _MAX_CLASSES

    def extract_output(self, output: Any, batch: Batch) -> Tensor:
        if (logits := _select_logits(output, len(get_parts(batch)[0]))) is None:
            raise FedwardError(
                f"task={self.name!r} needs logits of shape (inputs, tokens, classes), but the model returned "
                f"{describe_output(output)}. Pass forward= to select them"
            )
        return logits.movedim(self._class_axis, 1).float()

    def find_real_positions(self, logits: Tensor, batch: Batch) -> Tensor:
        if self._part is None:
            return super().find_real_positions(logits, batch)
        ids = get_parts(batch)[self._part][:, None, : logits.shape[2]]  # a packed RNN drops the common padding
        is_real = ~torch.isin(ids, ids.new_tensor(self._pad_ids))
        return is_real | ~is_real.any(2, keepdim=True)


def _select_logits(output: Any, row_count: int) -> Tensor | None:
    logits = next(iterate_tensors(output if (field := get_field(output, "logits")) is None else field), None)
    if logits is None or logits.ndim < 2 or logits.ndim > 3 or len(logits) != row_count:
        return None
    return logits if logits.ndim == 3 else logits[..., None]


def _find_token_part(parts: list[Tensor], sizes: tuple[int, ...]) -> int | None:
    """Return the index of the token ids: the integer part of a length in `sizes` that has the most distinct values."""
    matches = [i for i, p in enumerate(parts) if p.ndim == 2 and not p.is_floating_point() and p.shape[1] in sizes]
    return max(matches, key=lambda index: len(parts[index].unique()), default=None)
