"""Reads `.npz` and `.npy` files, without running any code from them."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import SEEK_END
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.core.state_dicts import to_tensor
from fedward.data.limits import check_size, check_unpacked_size
from fedward.data.pickles import InertUnpickler
from fedward.data.sources import File, require_path


class ArrayFile:
    """The arrays of one open file, by key. An `.npy` has one, under `x`."""

    def __init__(self, file: File, stream: IO[bytes]) -> None:
        self._file, self._stream = file, stream
        file_size = stream.seek(0, SEEK_END)
        check_size(file_size, file)
        self._zip = None if file.name.endswith(".npy") else ZipFile(stream)
        self.keys = ["x"]
        if self._zip:
            check_unpacked_size(sum(entry.file_size for entry in self._zip.infolist()), file_size, file)
            self.keys = [name[:-4] for name in self._zip.namelist() if name.endswith(".npy")]

    def find_key(self, *spellings: str) -> str | None:
        """Return the first of `spellings` that is a key, ignoring case."""
        keys = {key.lower(): key for key in self.keys}
        return next((keys[word.lower()] for word in spellings if word.lower() in keys), None)

    def make_key_error(self, key: str) -> FedwardError:
        return FedwardError(
            f"{self._file} has no array {key!r}, only {self.keys}; save it with np.savez(path, {key}=...)"
        )

    def read_value(self, key: str) -> Any:
        """Return an array. For an array of Python objects, return the record of its pickle."""
        stream = self._zip.open(f"{key}.npy") if self._zip else self._stream
        stream.seek(0)
        try:
            return np.lib.format.read_array(stream, allow_pickle=False)
        except ValueError as error:
            if "Object arrays" not in str(error):
                raise
            return InertUnpickler(stream).load()  # NumPy has consumed the header

    def __getitem__(self, key: str) -> np.ndarray:
        if not isinstance(array := self.read_value(key), np.ndarray):
            raise FedwardError(
                f"{key!r} in {self._file} holds Python objects; save numbers of one shape, or text with .astype(str)"
            )
        return array


@contextmanager
def open_arrays(file: File | Path) -> Iterator[ArrayFile]:
    file = File(str(file), (file.name,)) if isinstance(file, Path) else file
    with file.open() as stream:
        yield ArrayFile(file, stream)


def is_array(value: Any) -> bool:
    """Return whether `value` is a tensor or a numeric NumPy array."""
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def read_array(path: str | Path, key: str = "x") -> Tensor:
    """Return the array under `key` in an `.npz` or `.npy` file, with its shape and dtype."""
    with open_arrays(path := require_path(path)) as arrays:
        if (found := key if key in arrays.keys else arrays.find_key(key)) is None:
            raise arrays.make_key_error(key)
        if not is_array(array := arrays[found]):
            raise FedwardError(f"{key!r} in {path} holds {array.dtype} values; it must hold numbers")
        return to_tensor(array)


def read_all_arrays(path: Path, only_key: str | None = None) -> dict[str, Any]:
    """Return `ArrayFile.read_value` for each key of an `.npz` or `.npy` file, with numeric arrays as tensors.

    If the file has `only_key`, no other array is read.
    """
    with open_arrays(path) as arrays:
        values = {key: arrays.read_value(key) for key in ([only_key] if only_key in arrays.keys else arrays.keys)}
    return {key: to_tensor(value) if is_array(value) else value for key, value in values.items()}
