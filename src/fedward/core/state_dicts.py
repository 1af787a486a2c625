"""Arithmetic on state dicts. Nothing here changes its arguments."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedward.core.records import State

_CACHE_BLOCK_VALUES = 2**18


class LazyState(Mapping[str, Tensor]):
    """A read-only state dict that loads or computes a tensor on each access, and retains none.

    `view | other` and `other | view` are lazy too. `dict(view)` and pickling materialise every tensor.

    Args:
        keys: The keys, in order.
        load_tensor: Returns the tensor of a key.
    """

    def __init__(self, keys: Collection[str], load_tensor: Callable[[str], Tensor]) -> None:
        self._keys, self._load_tensor = keys, load_tensor
        self.cached_norm: tuple[State, float] | None = None  # (origin, norm of the update), set by `Round.norm`

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._keys:
            raise KeyError(key)
        return self._load_tensor(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __or__(self, other: State) -> "LazyState":
        return overlay_state(self, other)

    def __ror__(self, other: State) -> "LazyState":
        return overlay_state(other, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def overlay_state(state: State, overrides: State) -> LazyState:
    """Return `{**state, **overrides}` as a lazy view."""
    keys = state.keys() if all(key in state for key in overrides) else dict.fromkeys([*state, *overrides])
    return LazyState(keys, lambda key: overrides[key] if key in overrides else state[key])


def to_floats(scalars: Iterable[Tensor]) -> list[float]:
    """Convert scalar tensors with one device synchronisation, where `item()` would need one for each."""
    scalars = list(scalars)
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist() if scalars else []


@torch.no_grad()
def compute_extremes(state: State) -> dict[str, tuple[float, float]]:
    """Return each tensor's minimum and maximum. NaN propagates to both, so this is a fast `isfinite` too."""
    # aminmax would copy a tensor whose dimensions are not in storage order, such as a channels_last weight.
    tensors = (tensor if tensor.is_contiguous() else tensor.permute(tensor.dim_order()) for tensor in state.values())
    extremes = iter(to_floats(value for tensor in tensors for value in tensor.aminmax()))
    return {key: (next(extremes), next(extremes)) for key in state}


def find_non_finite_keys(state: State) -> list[str]:
    """Return the keys of the tensors that hold NaN or infinity."""
    return [key for key, extremes in compute_extremes(state).items() if not all(map(math.isfinite, extremes))]


def is_plain_tensor(value: Any) -> bool:
    """Return whether `value` is a dense, unquantized tensor that holds its data."""
    is_strided = isinstance(value, Tensor) and value.layout == torch.strided
    return is_strided and not (value.is_meta or value.is_nested or value.is_quantized)


def to_tensor(array: np.ndarray | np.generic | Tensor) -> Tensor:
    """Convert a numeric array of any byte order and memory layout. Extended precision, which torch lacks, is lost."""
    if isinstance(array, Tensor):
        return array
    dtype = {"g": "d", "G": "D"}.get(array.dtype.char) or array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def move_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to `device`, as float32 if it is float64 and the device (Apple's `mps`) has no such dtype."""
    return (tensor.float() if device.type == "mps" and tensor.dtype == torch.float64 else tensor).to(device)


def upcast(tensor: Tensor) -> Tensor:
    """Promote to at least float32: sums lose too much accuracy in half precision."""
    return tensor if tensor.dtype == torch.float32 else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def average_states(states: Sequence[State], weights: Sequence[float]) -> dict[str, Tensor]:
    """Return the weighted mean. A running mean needs one copy of memory, and is exact where the states are equal."""
    (first, first_weight), *rest = [pair for pair in zip(states, weights, strict=True) if pair[1] > 0]
    result = {}
    for key in first:
        mean, total = upcast(first[key]).clone(), first_weight
        for state, weight in rest:
            total += weight
            mean.lerp_(upcast(state[key]), weight / total)
        result[key] = mean
    return result


def scale_update_lazily(state: State, origin: State, factor: float, keys: Iterable[str]) -> LazyState:
    """Return a view of `origin + factor × (state − origin)` for `keys`, and of `state` for the other keys."""
    scaled = LazyState(dict.fromkeys(keys), lambda key: torch.lerp(upcast(origin[key]), upcast(state[key]), factor))
    return overlay_state(state, scaled)


def scale_update(state: State, origin: State, factor: float, keys: Iterable[str]) -> dict[str, Tensor]:
    """Return the tensors of `scale_update_lazily`, each computed once."""
    return dict(scale_update_lazily(state, origin, factor, keys))


def split_rows(tensors: Sequence[Tensor], max_values: int) -> Iterable[tuple[Tensor, ...]]:
    """Split tensors of one shape into corresponding views of at most `max_values` values each, or of one row."""
    if (value_count := tensors[0].numel()) <= max_values:
        return [tuple(tensors)]
    row_count = max(1, max_values * len(tensors[0]) // value_count)
    return zip(*(tensor.split(row_count) for tensor in tensors), strict=True)


def compute_distance(state: State, origin: State, keys: Iterable[str]) -> float:
    """Return the L2 norm of `state − origin` over `keys`, taken as one vector."""
    # On a CPU, blocks that fit the cache are several times as fast as torch.dist.
    blocks = (pair for key in keys for pair in split_rows([state[key], origin[key]], _CACHE_BLOCK_VALUES))
    differences = ((upcast(end) - upcast(start)).flatten() for end, start in blocks)
    return math.sqrt(sum(to_floats(difference.dot(difference) for difference in differences)))


def clip_update(state: State, origin: State, bound: float, keys: Sequence[str]) -> State:
    """Return `state` if its L2 distance from `origin` is at most `bound`, and else a lazy view at that distance."""
    norm = compute_distance(state, origin, keys)
    return state if norm <= bound else scale_update_lazily(state, origin, bound / norm, keys)


def flatten_state(state: State, keys: Iterable[str]) -> Tensor:
    return torch.cat([upcast(state[key]).flatten() for key in keys])
