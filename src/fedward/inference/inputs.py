"""Describes the model's inputs: the probes (calibration inputs), or only their shape and range."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedward.core.batches import Batch, count_rows, get_parts, map_batch, replace_parts, select_rows
from fedward.core.errors import FedwardError
from fedward.core.state_dicts import move_tensor, to_tensor

MAX_INPUT_VALUES = 2**24


@dataclass(frozen=True)
class Text:
    """Probes that hold token ids, with their vocabulary, so that verdicts name tokens instead of ids.

    Attributes:
        probes: The token ids, as the model takes them.
        vocabulary: A Hugging Face tokenizer, a dict from token to id, or a list of the tokens in id order.
    """

    probes: Any
    vocabulary: Any

    @property
    def words(self) -> tuple[str, ...]:
        """The tokens in id order."""
        tokens = self.vocabulary.get_vocab() if hasattr(self.vocabulary, "get_vocab") else self.vocabulary
        if isinstance(tokens, Mapping) and tokens and all(isinstance(token_id, int) for token_id in tokens.values()):
            by_id = {token_id: token for token, token_id in tokens.items()}
            tokens = [by_id.get(token_id, f"#{token_id}") for token_id in range(max(by_id) + 1)]
        if not isinstance(tokens, list | tuple) or not tokens or not all(isinstance(token, str) for token in tokens):
            raise FedwardError("Text's vocabulary must be a tokenizer, a dict from token to id, or a list of tokens")
        return tuple(tokens)


@dataclass(frozen=True)
class Inputs:
    """Example inputs, or only their shape and range.

    A tuple or dict has one main part: the largest floating-point one. Defences perturb that part
    and the token ids, if there are any, and take the other parts from the probes.

    Attributes:
        probes: The example inputs, or None.
        labels: The class index of each probe, or None.
        shape: The shape of one input's main part, or None if it is unknown.
        low: The minimum input value. It broadcasts against `shape`.
        high: The maximum input value. It broadcasts against `shape`.
        main: The index of the main part in `get_parts(probes)`.
        words: The tokens in id order, if the caller passed a `Text`.
        vocabulary: The tokenizer, dict or list of that `Text`.
    """

    probes: Batch | None
    labels: Tensor | None
    shape: tuple[int, ...] | None
    low: Tensor
    high: Tensor
    main: int | None = None
    words: tuple[str, ...] | None = None
    vocabulary: Any = None

    @classmethod
    def describe(
        cls, probes: Any, labels: Any, shape: Sequence[int] | None, bounds: tuple[float, float] | None
    ) -> "Inputs":
        """Validate and copy a guard's `probes`, `labels`, `input_shape` and `input_range` arguments."""
        if isinstance(probes, Text):
            inputs = cls.describe(probes.probes, labels, shape, bounds)
            return replace(inputs, words=probes.words, vocabulary=probes.vocabulary)
        low, high = _validate_bounds((0, 1) if bounds is None else bounds)
        shape = None if shape is None else _validate_shape(shape)
        if probes is None:
            if labels is not None:
                raise FedwardError("labels belong to probes; pass probes= too")
            return cls(None, None, shape, low, high)
        probes = copy_batch(probes, "probes")
        labels = None if labels is None else _copy_labels(labels, count_rows(probes))
        dense = {i: part.numel() for i, part in enumerate(get_parts(probes)) if _is_dense(part, get_parts(probes))}
        if not dense:
            return cls(probes, labels, None, low, high)
        main = max(dense, key=dense.__getitem__)
        x = get_parts(probes)[main].float()
        if shape is not None and shape != x.shape[1:]:
            raise FedwardError(f"input_shape is {shape}, but each probe is {tuple(x.shape[1:])}")
        if bounds is None:
            # Per channel or per column: each may have a scale of its own.
            reduced_dims = [dim for dim in range(x.ndim) if dim != 1 + get_channel_axis(x.shape[1:])]
            low, high = x.amin(reduced_dims, keepdim=True)[0], x.amax(reduced_dims, keepdim=True)[0]
        return cls(probes, labels, _validate_shape(x.shape[1:]), low, high, main)

    def to(self, device: torch.device) -> "Inputs":
        """Return these inputs on `device`."""
        return replace(
            self,
            probes=None if self.probes is None else map_batch(lambda part: move_tensor(part, device), self.probes),
            labels=None if self.labels is None else self.labels.to(device),
            low=self.low.to(device),
            high=self.high.to(device),
        )

    def require_shape(self, defence: str) -> tuple[int, ...]:
        """Return `shape`, or raise a `FedwardError` that names `defence` if it is unknown."""
        if self.shape is not None:
            return self.shape
        if self.probes is None:
            raise FedwardError(f"{defence} must know the model's inputs: pass probes= or input_shape=")
        raise FedwardError(
            f"{defence} needs floating-point inputs, or token ids that go into an nn.Embedding; the probes have none. "
            "For uint8 images, pass them as floats, the way that the model takes them"
        )

    def get_dense_probes(self) -> Tensor | None:
        """Return the main part of the probes, in float32."""
        return None if self.probes is None or self.main is None else get_parts(self.probes)[self.main].float()

    def complete(self, x: Tensor, rows: Tensor | None = None) -> Batch:
        """Return a batch with `x` as its main part, and the probes' `rows` (by default, cycled) as the others."""
        if self.probes is None or (isinstance(self.probes, Tensor) and self.main is not None):
            return x
        parts = get_parts(
            select_rows(self.probes, torch.arange(len(x)) % count_rows(self.probes) if rows is None else rows)
        )
        if self.main is not None:
            parts[self.main] = x
        return replace_parts(self.probes, parts)

    def scale_from_unit(self, values: Tensor) -> Tensor:
        """Map values in [0, 1] to the input range."""
        return self.low + values.to(self.low.device) * (self.high - self.low)

    def sample(self) -> Batch | None:
        """Return three inputs for a trial forward pass, or None if nothing is known of the inputs."""
        if self.probes is not None:
            return select_rows(self.probes, slice(3))
        if self.shape is None:
            return None
        return self.scale_from_unit(torch.rand(3, *self.shape, generator=torch.Generator().manual_seed(0)))


def copy_batch(batch: Any, argument: str) -> Batch:
    """Validate a batch of tensors or arrays, and return it as new tensors. Errors name the caller's `argument`."""
    batch = map_batch(lambda part: _copy_to_tensor(part, argument), batch)
    row_counts = {len(part) for part in get_parts(batch)}
    if row_counts <= {0}:
        raise FedwardError(f"the {argument} have 0 rows")
    if len(row_counts) > 1:
        raise FedwardError(f"each part of the {argument} needs the same number of rows, got {sorted(row_counts)}")
    return batch


def get_channel_axis(shape: Sequence[int]) -> int:
    """Return the axis of one input's channels. A time series has more steps than channels, in either order."""
    return int(len(shape) == 2 and shape[1] < shape[0])


def _is_dense(part: Tensor, others: Sequence[Tensor]) -> bool:
    """Return whether `part` holds continuous values. A floating-point attention mask does not."""
    if not part.is_floating_point() or part.ndim < 2:
        return False
    matches_ids = any(other.shape == part.shape and not other.is_floating_point() for other in others)
    return not (matches_ids and part.ndim == 2 and bool(((part == 0) | (part == 1)).all()))


def _copy_to_tensor(values: Any, argument: str) -> Tensor:
    try:
        tensor = torch.as_tensor(to_tensor(values) if isinstance(values, np.ndarray) else values).detach().clone()
    except (TypeError, ValueError, RuntimeError):
        raise FedwardError(
            f"{argument} must be a tensor, or a tuple or dict of tensors; got {type(values).__name__}. "
            "For texts, pass tokenizer(texts, padding=True, truncation=True, return_tensors='pt')"
        ) from None
    if tensor.ndim == 0 or not tensor.isfinite().all():
        raise FedwardError(f"{argument} must have one row per input, and hold no NaN or infinity")
    return tensor


def _copy_labels(labels: Any, row_count: int) -> Tensor:
    with suppress(FedwardError):
        labels = _copy_to_tensor(labels, "labels")
        if labels.shape == (row_count,) and not labels.is_floating_point() and labels.min() >= 0:
            return labels.long()
    raise FedwardError("labels must hold one class number, from 0, for each probe; other tasks take none")


def _validate_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not shape or not all(isinstance(n, Integral) and n > 0 for n in shape):
        raise FedwardError(f"an input's shape must be like (1, 28, 28), without the batch; got {shape}")
    shape = tuple(map(int, shape))
    if math.prod(shape) > MAX_INPUT_VALUES:
        raise FedwardError(f"an input of shape {shape} is over the limit of {MAX_INPUT_VALUES:,} values")
    return shape


def _validate_bounds(bounds: tuple[float, float]) -> tuple[Tensor, Tensor]:
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise FedwardError(f"input_range must be (low, high) with low below high, got {bounds}")
    return torch.tensor(low, dtype=torch.float32), torch.tensor(high, dtype=torch.float32)
