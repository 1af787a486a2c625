"""Pickles tasks and their results. By default torch writes an archive for each tensor, which is slow."""

import io
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from fedward.core.options import Options


def reduce_tensor(tensor: Tensor) -> Any:
    """Reduce a CPU tensor to its storage and strides, on which the last digits of a convolution depend."""
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    if is_special or not tensor.is_cpu or tensor.layout != torch.strided or vars(tensor) or not tensor.numel():
        return tensor.__reduce_ex__(5)
    # Not `numpy()`, which would make the storage non-resizable.
    storage = np.from_dlpack(torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()))
    return _rebuild_tensor, (storage, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())


def _rebuild_tensor(storage: np.ndarray, dtype: torch.dtype, *layout: Any) -> Tensor:
    # A copy in torch's memory, because the last digits of a matrix product can depend on its alignment.
    return torch.empty(0, dtype=dtype).set_(torch.tensor(storage).untyped_storage(), *layout)


def serialize(value: Any, rewrite: Callable[[Options], Options] = lambda options: options) -> bytes:
    """Pickle `value`, with `rewrite` applied to each `Options` object in it."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if type(item) is Tensor:
                return reduce_tensor(item)
            return rewrite(item).__reduce_ex__(5) if isinstance(item, Options) else super().reducer_override(item)

    Pickler(stream := io.BytesIO(), protocol=5).dump(value)
    return stream.getvalue()
