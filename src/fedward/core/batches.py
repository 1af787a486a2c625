"""A batch of inputs as a model takes it: a tensor, or a tuple or dict of tensors with one row per input."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

Batch = Tensor | tuple[Tensor, ...] | dict[str, Tensor]


def map_batch(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Apply `function` to each tensor of a batch, and keep the batch's structure."""
    if isinstance(batch, Mapping):
        return {name: function(part) for name, part in batch.items()}
    if isinstance(batch, tuple | list):
        return tuple(function(part) for part in batch)
    return function(batch)


def get_parts(batch: Batch) -> list[Tensor]:
    if isinstance(batch, dict):
        return list(batch.values())
    return list(batch) if isinstance(batch, tuple) else [batch]


def replace_parts(batch: Batch, parts: Sequence[Tensor]) -> Batch:
    """Return a batch with the structure of `batch` and the tensors `parts`."""
    if isinstance(batch, dict):
        return dict(zip(batch, parts, strict=True))
    return tuple(parts) if isinstance(batch, tuple) else parts[0]


def select_rows(batch: Batch, index: Tensor | slice) -> Any:
    return map_batch(lambda part: part[index], batch)


def count_rows(batch: Batch) -> int:
    return len(get_parts(batch)[0])
