"""Stores streamed replies on disk, so that memory does not grow with their number."""

import os
import tempfile
import threading
import weakref
from pathlib import Path

import torch
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.core.records import State
from fedward.core.serialization import view_bytes
from fedward.core.state_dicts import LazyState


class Spool:
    """An append-only temporary file of tensors.

    The file has mode 600 and no name. The operating system frees it when the last view of it is released, or when
    the process ends in any way.
    """

    def __init__(self, directory: str | Path | None) -> None:
        self._directory = Path(directory or tempfile.gettempdir()).expanduser()
        try:
            # Unbuffered, so that no bytes of a failed write remain to be flushed by a later call.
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._directory)  # noqa: SIM115
        except OSError as error:
            raise self._make_error(error) from error
        self._lock = threading.Lock()  # an executor's threads read concurrently
        weakref.finalize(self, self._file.close)

    def store(self, state: State) -> State:
        """Write the tensors of `state`, and return a view that reads one from disk on each access."""
        entries = {}
        try:
            with self._lock:
                for key, tensor in state.items():
                    entries[key] = self._file.seek(0, os.SEEK_END), tensor.shape, tensor.dtype
                    remaining = view_bytes(tensor)
                    while remaining:
                        remaining = remaining[self._file.write(remaining) :]
        except OSError as error:
            raise self._make_error(error) from error
        return LazyState(entries, lambda key: self._read_tensor(*entries[key]))

    def _read_tensor(self, offset: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        buffer = torch.empty(shape.numel() * dtype.itemsize, dtype=torch.uint8, device="cpu")
        remaining = buffer.numpy().data
        with self._lock:
            self._file.seek(offset)
            while remaining and (byte_count := self._file.readinto(remaining)):
                remaining = remaining[byte_count:]
        return buffer.view(dtype).view(shape)

    def _make_error(self, error: OSError) -> FedwardError:
        return FedwardError(
            f"cannot spool replies to {self._directory}: {error.strerror}; "
            "free some space there, or set TMPDIR or spool_directory= to another directory"
        )
