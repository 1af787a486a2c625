"""Finds every copy of a model among a checkpoint's entries, whatever wraps or nests it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.core.state_dicts import to_tensor
from fedward.data.arrays import is_array
from fedward.inference.keys import KeyIndex
from fedward.inference.positional import map_indices_to_names, parse_index

MAX_MODELS = 8  # in one checkpoint

_PRIMARY_PREFIX = re.compile(r"(state_dict|model|model_state_dict)\.")
# Optimiser state has the shapes of the weights, but is not a model.
_OPTIMISER_STATE = re.compile(
    r"(^|\.)state\..+\."
    r"(\w*exp_(avg|inf)\w*|momentum\w*|(square|grad)_avg|(row|col)_var|variance|acc_delta|sum|prev|step_size)$"
)


def find_models(model: nn.Module, entries: Mapping[str, Any], path: Path) -> dict[str, dict[str, Any]]:
    """Return each copy of the model in `entries` by its key prefix, under the model's names. The main one is first.

    A copy may be partial. An array that could be a weight but belongs to no copy raises FedwardError.
    """
    own = model.state_dict()
    remaining = dict(entries)
    models: dict[str, dict[str, Any]] = {}
    for prefix, names in _propose_models(model, remaining, path):
        names = {key: name for key, name in names.items() if key in remaining}
        arrays = [(remaining[key], own[name]) for key, name in names.items() if remaining[key] is not None]
        # Metadata can share a name with a weight, such as a loss function's `weight`.
        if any(not models or array.ndim > 1 or array.shape == getattr(like, "shape", None) for array, like in arrays):
            if len(set(names.values())) < len(names):
                raise FedwardError(f"{path} has a key of the model twice under {prefix!r}")
            if prefix in models or len(models) == MAX_MODELS:
                raise FedwardError(
                    f"{path} holds two models under {prefix!r}, or over {MAX_MODELS}, which is the limit"
                )
            models[prefix] = {name: remaining.pop(key) for key, name in names.items()}
    if not models:
        raise FedwardError(
            f"{path} holds none of the model's tensors: its keys are like {list(entries)[:2]}, and the model's "
            f"are like {list(own)[:2]}; check the model"
        )
    shapes = {parameter.shape for parameter in model.parameters() if parameter.ndim > 1}
    shapes.add(torch.Size([sum(parameter.numel() for parameter in model.parameters())]))
    for key, value in remaining.items():
        if value is None or value.ndim == 0 or "_extra_state." in key or _OPTIMISER_STATE.search(key):
            continue
        if isinstance(value, Tensor) and key.startswith(tuple(models)):
            raise FedwardError(f"{path} has the tensor {key!r}, which the model lacks; check the model")
        if value.shape in shapes or getattr(value, "is_meta", False):
            raise FedwardError(f"{path} has {key!r}, which could be weights but has no name that the model knows")
    return models


def named_entries(model: nn.Module, entries: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the entries of the main model in a checkpoint, under the model's names."""
    return next(iter(find_models(model, entries, path).values()))


def match_state(model: nn.Module, entries: Mapping[str, Any], path: Path) -> dict[str, Tensor]:
    """Return the tensors of a checkpoint's only model, or of the one under `state_dict` or `model`."""
    models = find_models(model, entries, path)
    prefixes = [prefix for prefix in models if _PRIMARY_PREFIX.match(prefix)] or list(models)
    if len(prefixes) > 1:
        raise FedwardError(f"{path} holds two models, under {prefixes[0]!r} and {prefixes[1]!r}; save one alone")
    return convert_state(model, models[prefixes[0]], path)


def convert_state(model: nn.Module, entries: Mapping[str, Any], path: Path) -> dict[str, Tensor]:
    """Return `entries` in the model's dtypes and on its devices. A tied weight appears under each of its names."""
    own = model.state_dict(keep_vars=True)
    values: dict[int, Tensor] = {}
    for name, value in entries.items():
        if not is_scanned(name, like := own[name]):
            continue
        if not is_array(value) or (value := to_tensor(value)).is_meta:
            raise FedwardError(f"{path} has no plain tensor of numbers in {name!r}")
        if value.shape != like.shape:
            shapes = f"{tuple(value.shape)} in {name!r}, but the model has {tuple(like.shape)}"
            raise FedwardError(f"{path} has the shape {shapes}; check the model")
        if value.is_complex() or (like.is_floating_point() and not value.is_floating_point()):
            raise FedwardError(f"{path} has the dtype {value.dtype} in {name!r}, not {like.dtype}")
        value = value.to(like.device, like.dtype).contiguous()
        if values.setdefault(id(like), value) is not value and not torch.equal(value, values[id(like)]):
            raise FedwardError(f"{path} has values in {name!r} that differ from the weights tied to it")
    return {name: values[id(like)] for name, like in own.items() if id(like) in values}


def is_scanned(name: str, value: Any) -> bool:
    """BatchNorm's counter has no effect on outputs, and frameworks save it in any shape and dtype."""
    return isinstance(value, Tensor) and not name.endswith("num_batches_tracked")


def _propose_models(model: nn.Module, entries: Mapping[str, Any], path: Path) -> list[tuple[str, dict[str, str]]]:
    """Return (prefix, the model's name for each key) for each prefix that could hold a model, the largest first."""
    index = KeyIndex(model.state_dict(), model)
    named: dict[str, dict[str, str]] = defaultdict(dict)
    listed: dict[str, dict[str, str]] = defaultdict(dict)
    for key, value in entries.items():
        for prefix in _iterate_prefixes(key):
            if name := index.find(key[len(prefix) :]):
                named[prefix][key] = name
        if value is not None and parse_index(key[len(prefix) :]) is not None:
            listed[prefix][key] = key[len(prefix) :]
    proposals = list(named.items())
    for prefix, indices in listed.items():
        try:
            names = map_indices_to_names(model, list(indices.values()))
        except FedwardError as error:
            if not named and len(listed) == 1:
                raise FedwardError(f"{path}: {error}") from None
        else:
            proposals.append((prefix, {key: names[index] for key, index in indices.items() if names}))
    return sorted(
        proposals, key=lambda pair: (-len(pair[1]), not _PRIMARY_PREFIX.match(pair[0]), len(pair[0]), pair[0])
    )


def _iterate_prefixes(key: str) -> Iterator[str]:
    yield ""
    yield from (key[: end + 1] for end, character in enumerate(key) if character == ".")
