"""Converts between the caller's state dicts (external form) and the states that defences receive (internal form).

The internal form holds each floating-point parameter and buffer once, under the model's own key and on its device.
Everything else exists only in the external form and keeps its broadcast value, so no reply can change it.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.records import State
from fedward.core.state_dicts import LazyState, find_non_finite_keys, move_tensor
from fedward.inference.copying import is_uncalibrated_quantizer
from fedward.inference.keys import KeyIndex
from fedward.inference.lora import LoraPair, find_lora_pairs


@dataclass(frozen=True)
class Layout:
    """The keys, shapes and dtypes of one broadcast.

    Attributes:
        template: A private copy of the state that the caller passed, under the caller's keys.
        internal_keys: The internal key for each external key whose tensor is aggregated.
        parameters: The internal keys of the parameters. Norms and clipping cover these.
        trainable: Those of `parameters` that are not frozen, or all of them if every one is.
        buffers: The internal keys of the buffers.
        device: The device of the model, and of the internal form.
        adapters: The LoRA adapters that have a factor in `parameters`.
        external_keys: The caller's key for each broadcast key of the model's `state_dict()`.
        opaque_keys: The keys of the model's `state_dict()` whose values are not plain tensors of a fixed shape, such
            as `_extra_state`. A reply's values for them are ignored.
        metadata: The layers' version numbers, which `load_state_dict` reads from a state dict's `_metadata`.
    """

    template: dict[str, Any] = field(repr=False)
    internal_keys: dict[str, str]
    parameters: tuple[str, ...]
    trainable: tuple[str, ...]
    buffers: tuple[str, ...]
    device: torch.device
    adapters: tuple[LoraPair, ...] = ()
    external_keys: dict[str, str] = field(default_factory=dict)
    opaque_keys: frozenset[str] = frozenset()
    metadata: Any = field(default=None, repr=False)

    @classmethod
    def from_state(cls, model: nn.Module, state: Any) -> "Layout":
        """Validate `state` against `model`, and return its layout."""
        if not isinstance(state, Mapping) or not state:
            raise FedwardError("pass the model's tensors by name, such as model.state_dict()")
        own = model.state_dict(keep_vars=True)
        index, opaque_keys = KeyIndex(own, model), _find_opaque_keys(model, own)
        template: dict[str, Any] = {}
        external_keys: dict[str, str] = {}
        floats: dict[str, str] = {}
        for key, value in state.items():
            if (name := index.find(key)) is None:
                raise FedwardError(f"the guard's model has no tensor {key!r}; {_suggest_key(key, state, own)}")
            if external_keys.setdefault(name, key) != key:
                raise FedwardError(f"{external_keys[name]!r} and {key!r} are both the model's {name!r}; pass one")
            if name not in opaque_keys:
                _check_tensor(key, value, own[name])
                if own[name].is_floating_point() and value.is_floating_point():
                    floats[key] = name
            template[key] = _copy_value(value)
        for key in find_non_finite_keys({key: template[key] for key in floats}):
            if isinstance(own[floats.pop(key)], nn.Parameter):
                raise FedwardError(f"the model's own {key!r} holds NaN or infinity; restore an earlier checkpoint")
        first_names: dict[int, str] = {}
        internal_keys = {key: first_names.setdefault(id(own[name]), name) for key, name in floats.items()}
        parameters = tuple(name for name in first_names.values() if isinstance(own[name], nn.Parameter))
        if not parameters:
            raise FedwardError("the state holds none of the model's parameters")
        return cls(
            template,
            internal_keys,
            parameters,
            tuple(name for name in parameters if own[name].requires_grad) or parameters,
            tuple(name for name in first_names.values() if not isinstance(own[name], nn.Parameter)),
            next(model.parameters()).device,
            tuple(find_lora_pairs(model, own, parameters)),
            external_keys,
            opaque_keys,
            getattr(state, "_metadata", None),
        )

    def exclude_factors(self, keys: Iterable[str]) -> list[str]:
        """Return `keys` without those of LoRA factors."""
        factors = {key for pair in self.adapters for key in pair.keys}
        return [key for key in keys if key not in factors]

    def to_internal(self, state: State) -> dict[str, Tensor]:
        """Convert a trusted state from the external form to the internal one."""
        return {name: move_tensor(state[key], self.device) for key, name in self.internal_keys.items()}

    def to_external(self, state: State) -> dict[str, Tensor]:
        """Convert the internal form to new tensors with the caller's keys, dtypes and devices."""
        copies = {
            name: state[name].detach().to(self.template[key].device).to(self.template[key].dtype, copy=True)
            for key, name in self.internal_keys.items()
        }
        external = {
            k: copies[self.internal_keys[k]] if k in self.internal_keys else _copy_value(v)
            for k, v in self.template.items()
        }
        if self.metadata is not None:
            external = OrderedDict(external)
            vars(external)["_metadata"] = self.metadata
        return external

    def to_external_view(self, state: State) -> State:
        """Return `to_external(state)` as a lazy view, which may share memory with `state`."""

        def load_tensor(key: str) -> Tensor:
            like, name = self.template[key], self.internal_keys.get(key)
            return _copy_value(like) if name is None else state[name].to(like.device).to(like.dtype)

        return LazyState(self.template, load_tensor)


def _find_opaque_keys(model: nn.Module, own: Mapping[str, Any]) -> frozenset[str]:
    layers = list(model.modules())
    # A quantizer's buffers change shape when it first sees data.
    resizable = {id(buffer) for layer in filter(is_uncalibrated_quantizer, layers) for buffer in layer.buffers()}
    plain = {
        id(tensor)
        for layer in layers
        for tensor in (*layer._parameters.values(), *layer._buffers.values())
        if tensor is not None and tensor.layout == torch.strided and tensor.numel()
        if not (tensor.is_complex() or tensor.is_quantized or id(tensor) in resizable)
    }
    return frozenset(key for key, value in own.items() if id(value) not in plain or key.endswith("_extra_state"))


def _check_tensor(key: str, value: Any, like: Tensor) -> None:
    if not isinstance(value, Tensor) or value.is_complex() or value.layout != torch.strided:
        raise FedwardError(f"{key!r} is not a dense real tensor, as it is in the guard's model")
    if value.shape != like.shape:
        raise FedwardError(f"{key!r} has the shape {tuple(value.shape)}, but {tuple(like.shape)} in the guard's model")


def _copy_value(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _suggest_key(key: Any, state: Mapping[str, Any], own: Mapping[str, Any]) -> str:
    """Suggest only keys that could be meant: those of the same shape that `state` does not have already."""
    shape = getattr(state[key], "shape", None)
    candidates = [name for name, value in own.items() if name not in state and getattr(value, "shape", None) == shape]
    return format_suggestion(str(key), candidates) if candidates else f"its keys are like {list(own)[:3]}"
