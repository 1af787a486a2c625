"""Hashes state dicts, for the verdict log and for peers to compare models."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedward.core.serialization import view_bytes
from fedward.core.state_dicts import is_plain_tensor
from fedward.inference.keys import strip_wrapper_prefixes

_MAX_VIEW_BYTES = 2**24  # a larger expanded view is not hashed: it can have any size at no cost to its sender


def digest(state: Any) -> str | None:
    """Return the SHA-256 of a state dict's tensors, regardless of key order and wrapper prefixes; else None."""
    if not isinstance(state, Mapping):
        return None
    sha256 = hashlib.sha256()
    for key in sorted(state, key=lambda key: strip_wrapper_prefixes(str(key))):
        value = state[key]
        sha256.update(repr(strip_wrapper_prefixes(str(key))).encode())
        if is_plain_tensor(value) and value.nbytes <= max(value.untyped_storage().nbytes(), _MAX_VIEW_BYTES):
            sha256.update(f"{str(value.dtype).removeprefix('torch.')}{tuple(value.shape)}".encode())
            sha256.update(view_bytes(value))
        elif isinstance(value, np.ndarray | np.generic) and (value.nbytes <= _MAX_VIEW_BYTES or 0 not in value.strides):
            sha256.update(f"{value.dtype}{value.shape}".encode())
            sha256.update(value.tobytes())
    return sha256.hexdigest()
