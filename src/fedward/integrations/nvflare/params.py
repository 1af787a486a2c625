"""Converts between NVFlare's model parameters and state dicts."""

from collections.abc import Mapping
from typing import Any

import torch
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from torch import Tensor, nn

from fedward.core.records import State
from fedward.guard.origin import OriginCheck
from fedward.inference.layout import Layout
from fedward.integrations.session import MalformedReply


def decode_params(params: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return tensors for NumPy arrays, tensors, or the lazy references of `enable_tensor_disk_offload`."""
    return {
        key: value.materialize() if hasattr(value, "materialize") else torch.as_tensor(value)
        for key, value in params.items()
    }


def encode_params(state: State, like: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state` in the exchange format of `like`: tensors or NumPy arrays."""
    return {key: value if isinstance(like[key], Tensor) else value.numpy(force=True) for key, value in state.items()}


class ReplyDecoder:
    """Converts one round's FULL and DIFF replies to whole states, for the guard to validate."""

    def __init__(self, model: nn.Module, broadcast: State, round_number: int) -> None:
        self._layout = layout = Layout.from_state(model, broadcast)
        reference = layout.to_internal(layout.template)
        self._origin = OriginCheck(layout, reference, (), deltas=True, format_only=True, round_number=round_number)

    def decode_reply(self, reply: FLModel) -> Mapping[str, Any]:
        try:
            tensors = decode_params(reply.params)
            return self._apply_difference(tensors) if reply.params_type == ParamsType.DIFF else tensors
        except Exception as error:  # a client can send any object
            return MalformedReply(f"has params that are not a dict of numeric arrays ({type(error).__name__})")

    def _apply_difference(self, tensors: State) -> Mapping[str, Any]:
        state = dict(self._layout.template)  # in NVFlare, a key that a DIFF omits is unchanged
        for key, difference in tensors.items():
            if key not in state or difference.shape != state[key].shape:
                return MalformedReply(f"has a DIFF in {key!r:.100} whose key or shape was not broadcast")
            state[key] = state[key] + difference.to(state[key].device)
        if self._origin.find_error(self._layout.to_internal(state)):
            return MalformedReply("is not a difference from the broadcast; if it is a whole state, send it as FULL")
        return state
