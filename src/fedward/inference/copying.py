"""Copies a model for inference. A simulated round among peers makes hundreds of copies, so this must be fast."""

import copy
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

_IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, str})
_CONTAINER_TYPES = frozenset({OrderedDict, dict, set})


def copy_module(module: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """Return `copy.deepcopy(module, memo)`, without its cost for each layer's flags and empty hook tables."""
    memo = dict(memo or {})
    layers = list(module.modules())
    if not all(map(_has_default_copying, {type(layer) for layer in layers})):
        return copy.deepcopy(module, memo)
    memo |= {id(layer): object.__new__(type(layer)) for layer in layers}
    # Submodules first: a layer's __setstate__ may read them.
    states = [(memo[id(layer)], layer.__getstate__()) for layer in reversed(layers)]
    for layer_copy, state in states:
        layer_copy.__setstate__({name: _copy_attribute(value, memo) for name, value in state.items()})
    return memo[id(module)]


def copy_for_inference(model: nn.Module, replacements: dict[int, Tensor]) -> nn.Module:
    """Return a deterministic, differentiable copy in eval mode, with `replacements[id(tensor)]` for each tensor."""
    memo: dict[int, Any] = dict(replacements)  # this also keeps tied weights tied
    for layer in model.modules():
        # Weight norm and pruning leave non-leaf tensors on a layer, which deepcopy refuses.
        memo |= {id(v): v.detach() for v in vars(layer).values() if isinstance(v, Tensor) and not v.is_leaf}
        # Backward hooks belong to the owner's training loop, as do the hooks with which Opacus records activations.
        memo[id(layer._backward_hooks)] = OrderedDict()
        for hook in layer._forward_hooks.values():
            if str(getattr(hook, "__module__", "")).startswith("opacus."):
                memo[id(hook)] = _ignore_call
        if isinstance(layer, nn.SyncBatchNorm):
            memo[id(layer.process_group)] = layer.process_group
    replica = copy_module(model, memo)
    for layer in replica.eval().modules():
        _configure_layer(layer)
    return replica


def is_uncalibrated_quantizer(layer: Any) -> bool:
    """Return whether `layer` is a fake quantizer or an observer that has seen no data."""
    if "activation_post_process" in layer._modules and "scale" in layer._buffers:
        layer = layer.activation_post_process
    minimum = layer._buffers["min_val"] if "min_val" in layer._buffers else None
    return minimum is not None and not (minimum.numel() and minimum.isfinite().all())


def _configure_layer(layer: Any) -> None:
    if isinstance(layer, nn.RNNBase):
        # cuDNN has a backward pass only in training mode, which without dropout computes the same function.
        layer.training, layer.dropout = True, 0.0
        layer.flatten_parameters()
    elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        layer.sparse = False
    elif isinstance(layer, nn.TransformerEncoder):
        # This fast path runs only under no_grad and zeroes padded positions, so outputs would depend on grad mode.
        layer.use_nested_tensor = False
    elif "observer_enabled" in layer._buffers:
        # An enabled observer makes each output depend on the earlier inputs.
        layer.disable_observer()
        if is_uncalibrated_quantizer(layer):
            layer.disable_fake_quant()
    elif "_orig_mod" in layer._modules:
        vars(layer)["forward"] = layer._orig_mod  # torch.compile would compile each copy again


def _ignore_call(*args: Any) -> None:
    return None


def _has_default_copying(layer_type: type[nn.Module]) -> bool:
    return (
        layer_type.__reduce_ex__ is object.__reduce_ex__
        and layer_type.__reduce__ is object.__reduce__
        and layer_type.__getstate__ is nn.Module.__getstate__
        and not hasattr(layer_type, "__deepcopy__")
    )


def _copy_attribute(value: Any, memo: dict[int, Any]) -> Any:
    if (value_type := type(value)) in _IMMUTABLE_TYPES:
        return value
    if value_type in _CONTAINER_TYPES and not value:
        return memo.setdefault(id(value), value_type())
    return copy.deepcopy(value, memo)
