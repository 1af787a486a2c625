"""Converts between Flower's ArrayRecords and state dicts. All tensors here are on the CPU; the guard moves them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from torch import Tensor, nn

from fedward.core.records import State
from fedward.inference.positional import map_indices_to_names
from fedward.integrations.session import MalformedReply


class ArrayCodec:
    """The keys of one round's arrays, which are names or else the list indices "0", "1" and so on."""

    def __init__(self, model: nn.Module, arrays: ArrayRecord) -> None:
        names = _map_adapter_indices(model, arrays) or map_indices_to_names(model, list(arrays))
        self._names = {key: names.get(key, key) for key in arrays}

    def decode_state(self, arrays: ArrayRecord) -> dict[str, Tensor]:
        """Decode the server's own arrays."""
        return {self._names.get(key, key): value for key, value in arrays.to_torch_state_dict().items()}

    def decode_reply(self, arrays: ArrayRecord) -> Mapping[str, Any]:
        """Decode a client's arrays, for the guard to validate."""
        if len(arrays) > len(self._names):
            return MalformedReply(f"has {len(arrays)} arrays, but {len(self._names)} were broadcast")
        state = {}
        for key, array in arrays.items():
            try:
                state[self._names.get(key, key)] = array.numpy()  # which does not allow pickle
            except Exception as error:  # NumPy raises many types on malformed bytes
                return MalformedReply(f"has an array in {key!r:.100} that cannot be read ({type(error).__name__})")
        return state

    def encode_state(self, state: State) -> ArrayRecord:
        """Encode in the broadcast's order, since some strategies pair arrays by position."""
        return ArrayRecord({key: Array(state[name].numpy(force=True)) for key, name in self._names.items()})

    def encode_reply(self, reply: State, broadcast: State) -> ArrayRecord:
        """Encode an accepted reply lazily, so that it stays on disk until the strategy reads it."""
        record = ArrayRecord()  # its constructor would load and copy each array
        record.update({key: _LazyArray(reply, name, broadcast[name]) for key, name in self._names.items()})
        return record


class _LazyArray(Array):
    """Loads `state[key]` on each access. Integers become float64, since some strategies scale arrays in place."""

    def __init__(self, state: State, key: str, like: Tensor) -> None:
        self._state, self._key = state, key
        self.dtype = str(like.dtype).removeprefix("torch.") if like.is_floating_point() else "float64"
        self.shape, self.stype = tuple(like.shape), "numpy.ndarray"

    @cached_property
    def data(self) -> bytes:  # type: ignore[override]
        return Array(self.numpy()).data

    def numpy(self) -> np.ndarray:
        return super().numpy() if "data" in vars(self) else self._state[self._key].numpy(force=True).astype(self.dtype)


def _map_adapter_indices(model: nn.Module, arrays: ArrayRecord) -> dict[str, str]:
    """Name a list of the values of `get_peft_model_state_dict`, whose order can differ from that of `parameters()`."""
    if not getattr(model, "peft_config", None):
        return {}
    from peft import get_peft_model_state_dict

    shapes = {key: tuple(array.shape) for key, array in arrays.items()}
    for has_embeddings in (False, True):  # the default, "auto", would query the Hub
        state = get_peft_model_state_dict(model, save_embedding_layers=has_embeddings)
        if shapes == {str(index): tuple(value.shape) for index, value in enumerate(state.values())}:
            return {str(index): name for index, name in enumerate(state)}
    return {}
