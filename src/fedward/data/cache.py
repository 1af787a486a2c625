"""Keeps decoded data on disk, so that each worker process maps it instead of decoding it again."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor

from fedward.core.files import write_atomically
from fedward.data.sources import File, expand_archives, list_files

_FORMAT = 2  # increment when a reader's result changes

Decoded = tuple[dict[str, Tensor], Any]  # tensors, and metadata of built-in types


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fedward"
    return Path(os.environ.get("FEDWARD_CACHE") or default).expanduser()


def load_cached(purpose: str, roots: Sequence[Path], decode: Callable[[list[File]], Decoded]) -> Decoded:
    """Decode the files under `roots`, unless their names, sizes and modification times match a cache entry."""
    files = list_files(roots)
    fingerprint = _hash_repr([_FORMAT, *map(_get_fingerprint, files)])
    # The fingerprint is not in the name, so that changed data replaces its old entry.
    entry = get_cache_directory() / "decoded" / f"{purpose}-{_hash_repr([root.resolve() for root in roots])}.pt"
    with suppress(OSError, RuntimeError, UnpicklingError, KeyError):  # absent, damaged or out of date
        return torch.load(entry, weights_only=True, mmap=True)[fingerprint]
    decoded = decode(expand_archives(files))
    torch.save({fingerprint: decoded}, content := BytesIO())
    with suppress(OSError):
        write_atomically(entry, content.getvalue())
    return decoded


def _get_fingerprint(file: File) -> object:
    try:
        status = os.stat(file.location)  # noqa: PTH116 - making 100,000 Paths would double a load's time
    except OSError:  # a broken link matters only if it is read
        return file.parts
    return file.parts, status.st_size, status.st_mtime_ns


def _hash_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
