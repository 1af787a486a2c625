"""Reads checkpoints and probes. No code from a file is run."""

import mmap
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedward.core.batches import count_rows, select_rows
from fedward.core.errors import FedwardError
from fedward.core.serialization import read_tensors
from fedward.data.arrays import is_array, read_all_arrays
from fedward.data.limits import MAX_BYTES, check_unpacked_size
from fedward.data.pickles import PickledObject, restore_array
from fedward.data.probes import select_inputs
from fedward.data.sources import require_path, wrap_read_errors
from fedward.scan.shards import group_checkpoints, list_pretrained_files, list_shards
from fedward.scan.torch_format import TorchUnpickler, restore_tensor

MAX_ENTRIES = 100_000
MAX_DEPTH = 16
MAX_KEY_LENGTH = 512
MAX_PROBES = 256

_SEQUENCES = (list, tuple, set, frozenset)
_SCALARS = (str, bytes, int, float, type(None))
_CHECKPOINT_FORMAT_ERROR = (
    "is empty, damaged, no checkpoint, or in the format of PyTorch before 1.6; "
    "save it as .safetensors, as .npz, or with torch.save(model.state_dict(), path)"
)
_INPUT_FORMAT_ERROR = (
    "is not an .npz, .npy, .safetensors or torch.save file. A CSV, text or image file does not show how the model's "
    "inputs are encoded and scaled; save them as the model takes them, with np.savez(path, x=...)"
)


def require_file(path: str | Path) -> Path:
    """Return `path`, which must be a readable file or a directory that `save_pretrained` wrote."""
    path = require_path(path)
    if path.is_dir() and list_pretrained_files(path):
        return path
    if not path.is_file():
        raise FedwardError(f"{path} is not a file" + (f"; name the files in it, as {path / '*'}" * path.is_dir()))
    with wrap_read_errors(path), path.open("rb"):
        return path


def read_entries(path: Path, format_error: str = _CHECKPOINT_FORMAT_ERROR) -> dict[str, Any]:
    """Return the arrays in a checkpoint, with nested containers and objects flattened to dotted keys.

    The key of anything other than a tensor or a numeric array maps to None. `format_error` completes the message
    about a file in an unknown format.
    """
    checkpoints = group_checkpoints(list_pretrained_files(path)) if path.is_dir() else [path]
    # A directory may hold the model in several formats, and a loader could choose any of them.
    files = {file: (each.name,) * (len(checkpoints) > 1) for each in checkpoints for file in list_shards(each)}
    entries: dict[str, Any] = {}
    node_count = 0

    def add_entries(node: Any, parts: tuple[str, ...], ancestors: frozenset[int]) -> None:
        nonlocal node_count
        if id(node) in ancestors:  # a reference to a parent, as in an OmegaConf configuration
            return
        node, key = restore_array(restore_tensor(node)), ".".join(parts)
        # A pickle can refer to one long sequence or array many times, so its size counts at every reference.
        node_count += 1 + (len(node) // 100 if isinstance(node, _SEQUENCES) else 0)
        node_count += node.nbytes * MAX_ENTRIES // MAX_BYTES if isinstance(node, np.ndarray) else 0
        _check_entry_count(node_count - 1, path)
        if not is_array(node):
            if parts:
                entries.setdefault(key[:MAX_KEY_LENGTH], None)
            for name, child in _iterate_children(node):
                add_entries(child, (*parts[:MAX_DEPTH], name[: MAX_KEY_LENGTH + 1]), ancestors | {id(node)})
        elif len(parts) > MAX_DEPTH or len(key) > MAX_KEY_LENGTH:
            raise FedwardError(f"{path} is over the limit of {MAX_DEPTH} levels or {MAX_KEY_LENGTH} characters a key")
        elif entries.setdefault(key, node) is not node:
            raise FedwardError(f"{path} has the key {key!r} twice")

    with wrap_read_errors(path):
        if sum(file.stat().st_size for file in files) > MAX_BYTES:
            raise FedwardError(f"{path} is over the limit of {MAX_BYTES / 2**30:g} GiB")
    for file, prefix in files.items():
        with wrap_read_errors(file):
            add_entries(_read_file(file, format_error), prefix, frozenset())
    return entries


def read_input_entries(path: str | Path) -> dict[str, Any]:
    """Return `read_entries` for a file of a model's inputs."""
    return read_entries(require_file(path), _INPUT_FORMAT_ERROR)


def read_probes(path: str | Path, *, has_parts: bool = False) -> tuple[Any, list[int]]:
    """Return a fixed sample of `MAX_PROBES` rows of what `select_inputs` finds in a file, and their indices."""
    probes = select_inputs(read_input_entries(path), path, has_parts=has_parts)
    indices = torch.arange(count_rows(probes))
    if len(indices) > MAX_PROBES:
        indices = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))[:MAX_PROBES]
    return select_rows(probes, indices), indices.tolist()


def _read_file(path: Path, format_error: str) -> Any:
    """Return a file's content. The number of entries is checked on the raw header, before any is parsed."""
    suffix = path.suffix.lower()
    with path.open("rb") as stream:
        magic = stream.read(8)
        if suffix == ".safetensors":
            _check_entry_count(stream.read(min(int.from_bytes(magic, "little"), 10**8)).count(b"{") - 1, path)
            return read_tensors(path)
        if suffix not in (".npz", ".npy") and not magic.startswith(b"PK\x03\x04"):
            raise FedwardError(f"{path} {format_error}")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            # This signature starts each member's record in a zip file's central directory.
            _check_entry_count(sum(1 for _ in islice(re.finditer(b"PK\x01\x02", content), MAX_ENTRIES + 1)), path)
    if suffix in (".npz", ".npy"):
        return read_all_arrays(path)
    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(sum(entry.file_size for entry in archive.infolist()), path.stat().st_size, path)
    return TorchUnpickler(path, MAX_ENTRIES).load()


def _iterate_children(node: Any) -> Iterator[tuple[str, Any]]:
    """Yield the named values in a container. Scalars in a sequence are skipped, since a log may have millions."""
    if isinstance(node, dict):
        for index, (name, child) in enumerate(node.items()):
            yield str(name) if isinstance(name, str | int) else f"<key {index}>", child
    if isinstance(node, _SEQUENCES):
        yield from ((str(index), child) for index, child in enumerate(node) if not isinstance(child, _SCALARS))
    if isinstance(node, PickledObject):
        members = {"<arguments>": node.arguments, "<state>": node.state, "<elements>": node.elements}
        yield from ((name, member) for name, member in members.items() if member is not None)


def _check_entry_count(entry_count: int, path: Path) -> None:
    if entry_count > MAX_ENTRIES:
        raise FedwardError(f"{path} holds over {MAX_ENTRIES:,} entries, which is the limit")
