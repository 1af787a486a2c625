"""Observes a model's operators, and stops in-place writes to its weights, such as `nn.Embedding(max_norm=...)`'s."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class SharedWriteError(BaseException):
    """An operator was about to modify a protected tensor. It is no `Exception`, so that no model catches it."""

    def __init__(self, address: int) -> None:
        self.address = address


class WriteBarrier(TorchDispatchMode):
    """Raises `SharedWriteError` before any operator writes to the storage of one of `tensors`.

    Attributes:
        operators: The names of the operators that have run.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._addresses = set(map(get_storage_address, tensors)) - {0}
        self.operators: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.operators.add(func._schema.name.removeprefix("aten::").removesuffix("_"))
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                for tensor in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(tensor, Tensor) and (address := get_storage_address(tensor)) in self._addresses:
                        raise SharedWriteError(address)
        return func(*args, **kwargs)


def get_storage_address(tensor: Tensor) -> int:
    """Return the address of a dense tensor's storage, which its views share, or 0 for any other tensor."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
