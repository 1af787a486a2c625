"""Reads the tensors of a `torch.save` file.

`torch.load(weights_only=True)` rejects a whole file for one object of an unknown class, such as a hyper-parameter.
Here the pickle is parsed into inert records, and tensors are built from those.
"""

from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.data.pickles import InertUnpickler, PickledObject

# Stands for a tensor whose values are not read: a sparse, quantized or subclassed one, or a bare storage.
_UNREADABLE = torch.empty(0, 0, device="meta")


class TorchUnpickler(InertUnpickler):
    """Parses the pickle of a `torch.save` archive, and resolves its storages."""

    def __init__(self, path: Path, max_tensors: int) -> None:
        self._path, self._max_tensors, self._tensor_count = path, max_tensors, 0
        self._archive = torch.PyTorchFileReader(str(path))  # the same zip parser as torch.load's
        self._storages: dict[Any, Tensor] = {}
        records = self._archive.get_all_records()
        if "constants.pkl" in records:
            raise FedwardError(f"{path} is a TorchScript program, which could run code; save its state_dict()")
        if "byteorder" in records and self._archive.get_record("byteorder") != b"little":
            raise FedwardError(f"{path} is big-endian; save it again on a little-endian machine")
        super().__init__(BytesIO(self._archive.get_record("data.pkl")))

    def persistent_load(self, identifier: Any) -> "_Storage":
        _, storage_class, key, _, _ = identifier
        self._tensor_count += 1
        if self._tensor_count > self._max_tensors:
            raise FedwardError(f"{self._path} holds over {self._max_tensors:,} entries, which is the limit")
        name = storage_class.name.rpartition(".")[2]
        dtype = torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype
        if key not in self._storages:
            content = bytearray(self._archive.get_record(f"data/{key}"))
            self._storages[key] = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0)
        if len(storage := self._storages[key]) and storage.dtype != dtype:
            raise ValueError(f"storage {key!r} has two dtypes")
        return _Storage(storage.to(dtype))


class _Storage:
    """A flat tensor that a pickle can refer to but not modify."""

    def __init__(self, values: Tensor) -> None:
        self._values = values

    def __setstate__(self, state: Any) -> None:
        raise ValueError("it modifies a storage")

    def create_view(self, dtype: torch.dtype | None, offset: int, shape: Any, strides: Any) -> Tensor:
        """Return a tensor over this storage. `as_strided` checks the bounds."""
        return self._values.view(dtype or self._values.dtype).as_strided(shape, strides, offset)


def restore_tensor(value: Any) -> Any:
    """Return the tensor that `value` records, or else `value`."""
    if isinstance(value, _Storage):
        return _UNREADABLE
    if not isinstance(value, PickledObject) or not value.name.startswith(("torch._utils._rebuild", "torch._tensor.")):
        return value
    if value.state is not None or value.elements or value:  # the pickle would modify the tensor after building it
        return _UNREADABLE
    function, arguments = value.name.rpartition("._rebuild_")[2], value.arguments
    if function == "from_type_v2" and arguments[1].name == "torch.Tensor":  # a tensor with attributes
        function, arguments = arguments[0].name.rpartition("._rebuild_")[2], arguments[2]
    if function in ("parameter", "parameter_with_state"):
        return restore_tensor(arguments[0])
    if function == "tensor_v2" and not any(arguments[6:]):  # a further argument would set the negation bit
        return arguments[0].create_view(None, *arguments[1:4])
    if function == "tensor_v3" and not any(arguments[7:]):
        return arguments[0].create_view(vars(torch)[arguments[6].name.removeprefix("torch.")], *arguments[1:4])
    return _UNREADABLE
