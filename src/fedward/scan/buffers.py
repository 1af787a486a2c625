"""Exposes an update's buffers to the detectors, which inspect parameters and use the reference's buffers."""

from collections.abc import Collection, Iterator

from torch import Tensor, nn

from fedward.core.records import State
from fedward.core.state_dicts import upcast
from fedward.inference.runner import ModelRunner

_STATISTICS = ("running_mean", "running_var")
_ROUNDING_TOLERANCE = 2**-7  # relative; covers a file in bfloat16


def list_foldable_statistics(model: nn.Module) -> list[str]:
    """Return the keys of the running statistics that `fold_statistics` handles."""
    return [prefix + name for prefix, _ in _iterate_norm_layers(model) for name in _STATISTICS]


def fold_statistics(model: nn.Module, state: State, statistics: State) -> dict[str, Tensor]:
    """Return a state that has the running `statistics` but computes the same function as `state` in eval mode.

    The difference between the two sets of statistics moves into each layer's weight and bias.
    """
    folded = {**state, **statistics}
    for prefix, eps in _iterate_norm_layers(model):
        keys = weight_key, bias_key, mean_key, var_key = [prefix + n for n in ("weight", "bias", *_STATISTICS)]
        if all(key in state for key in keys) and mean_key in statistics and var_key in statistics:
            weight, bias, mean, variance = (upcast(state[key]) for key in keys)
            slope = weight / (variance + eps).sqrt()
            folded[weight_key] = (slope * (upcast(statistics[var_key]) + eps).sqrt()).to(state[weight_key])
            folded[bias_key] = (bias + slope * (statistics[mean_key] - mean)).to(state[bias_key])
    return folded


def find_changed_buffers(model: nn.Module, state: State, reference: State) -> set[str]:
    """Return the keys of the buffers, other than foldable statistics, that differ by more than rounding."""
    keys = state.keys() & reference.keys() - dict(model.named_parameters(remove_duplicate=False)).keys()
    return {key for key in keys - set(list_foldable_statistics(model)) if not _is_close(state[key], reference[key])}


def promote_buffers(model: nn.Module, keys: Collection[str]) -> nn.Module:
    """Return a copy of `model` in which the buffers `keys` are parameters."""
    if keys:
        model = ModelRunner(model).build({}).module
    for key in keys:
        owner, _, name = key.rpartition(".")
        layer = model.get_submodule(owner)
        setattr(layer, name, nn.Parameter(getattr(layer, name), requires_grad=False))
    return model


def _is_close(value: Tensor, expected: Tensor) -> bool:
    if not value.is_floating_point():
        return value.equal(expected)
    return value.allclose(expected, rtol=_ROUNDING_TOLERANCE, atol=1e-7, equal_nan=True)


def _iterate_norm_layers(model: nn.Module) -> Iterator[tuple[str, float]]:
    """Yield the key prefix and epsilon of each affine BatchNorm or InstanceNorm layer with running statistics."""
    for name, layer in model.named_modules(remove_duplicate=False):
        tensors = (getattr(layer, attribute, None) for attribute in ("weight", "bias", *_STATISTICS))
        if all(isinstance(tensor, Tensor) for tensor in tensors):
            yield f"{name}." if name else "", getattr(layer, "eps", 1e-5)
