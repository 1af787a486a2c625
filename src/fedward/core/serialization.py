"""Serializes nested state as a flat dict of tensors, so that nothing needs pickle."""

import json
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.core.files import write_atomically
from fedward.core.state_dicts import move_tensor

_TREE_KEY = "tree"


def pack_tree(tree: Any) -> dict[str, Tensor]:
    """Copy nested dicts, lists, numbers, strings and tensors into named tensors. One holds the structure as JSON."""
    tensors: dict[str, Tensor] = {}

    def encode(node: Any) -> Any:
        if isinstance(node, Tensor):
            name = str(len(tensors))
            tensors[name] = node.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            return {"tensor": name}
        if isinstance(node, Mapping):
            # As pairs, since JSON would turn a client id of 3 into "3".
            return {"pairs": [[encode(key), encode(value)] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            return [encode(item) for item in node]
        if isinstance(node, np.bool_):
            return bool(node)
        if node is None or isinstance(node, bool | str):
            return node
        if isinstance(node, Real):
            return int(node) if isinstance(node, Integral) else float(node)
        raise FedwardError(
            f"cannot save a {type(node).__name__}; keep only dicts, lists, numbers, strings and tensors in memory"
        )

    text = json.dumps(encode(tree))
    return {**tensors, _TREE_KEY: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()}


def unpack_tree(tensors: Mapping[str, Tensor], device: torch.device | str = "cpu") -> Any:
    """Invert `pack_tree`. Tensors are copied to `device`, and tuples that are not keys become lists."""

    def decode(node: Any) -> Any:
        if isinstance(node, list):
            return [decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "tensor" in node:
            return move_tensor(tensors[node["tensor"]], torch.device(device)).clone()
        return {decode_key(key): decode(value) for key, value in node["pairs"]}

    def decode_key(node: Any) -> Any:
        return tuple(map(decode_key, node)) if isinstance(node, list) else node

    try:
        return decode(json.loads(tensors[_TREE_KEY].cpu().numpy().tobytes()))
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise FedwardError("this is not a state that Fedward saved, or part of it is missing") from error


def view_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's values in row-major order. They are copied only if its storage does not hold them so."""
    flat = _to_contiguous(tensor).as_strided((tensor.numel(),), (1,))
    return np.from_dlpack(flat.view(torch.uint8)).data  # `numpy()` would make the caller's storage unresizable


def encode_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Return the content of a safetensors file. Tensors that share a storage, which the format rejects, are copied."""
    dense = {key: _to_contiguous(tensor) for key, tensor in tensors.items()}
    unshared_keys = {tensor.untyped_storage().data_ptr(): key for key, tensor in dense.items()}.values()
    return safetensors.torch.save(dense | {key: dense[key].clone() for key in dense.keys() - unshared_keys})


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file atomically, with mode 600: saved state holds secret seeds and model weights."""
    try:
        write_atomically(path, encode_tensors(tensors), private=True)
    except OSError as error:
        raise FedwardError(f"cannot write {path}: {error.strerror}") from error


def read_tensors(source: Path | bytes) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file, given its path or its content. They do not map the file."""
    try:
        return safetensors.torch.load(source if isinstance(source, bytes) else source.read_bytes())
    except (OSError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
        name = "the data" if isinstance(source, bytes) else source
        raise FedwardError(f"cannot read {name} as safetensors: {error}") from error


def _to_contiguous(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
