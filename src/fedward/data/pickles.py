"""Parses a pickle without importing or calling anything that it names."""

import pickle
import re
from collections.abc import Iterable
from itertools import count
from typing import IO, Any

import numpy as np

_MAX_CLASSES = 10_000
# The functions, as opposed to classes, that Python, NumPy and torch call to restore plain data.
_DATA_FUNCTIONS = re.compile(
    r"(__builtin__|builtins)\.(set|frozenset|slice|x?range|complex|bytes|bytearray|getattr|type)|_codecs\.encode"
    r"|copy_?reg\._reconstructor|(collections|datetime)\.\w+|functools\.partial|torch\.(device|_\w+\._rebuild_\w+)"
    r"|numpy\.(dtype|random\.[\w.]+|[\w.]+\.(_reconstruct|_mareconstruct|_frombuffer|scalar))|pandas\.[\w.]+\._\w+"
    r"|torch\.serialization\._get_layout|_?operator\.getitem"
)


class PickledObject(dict[Any, Any]):
    """A record of how a pickle would build an object. As a dict, it holds the items assigned to that object."""

    name: str  # of the class or function, with its module
    arguments: tuple[Any, ...]
    state: Any = None  # the argument of `__setstate__`
    elements: list[Any]  # the values appended to the object
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "PickledObject":
        self = super().__new__(cls)
        self.arguments, self.elements = (*arguments, *keywords.values()), []
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        """Runs only where the pickle requests a call. The result of an unknown function cannot be inspected."""
        is_class = re.search(r"\._*[A-Z][^.]*$", self.name) and not self.name.startswith("subprocess.")
        if not (is_class or _DATA_FUNCTIONS.fullmatch(self.name)):
            raise pickle.UnpicklingError(f"it asks to run {self.name:.100}, and a data file must not run code")

    def __setstate__(self, state: Any) -> None:
        self.state = (self.state, state) if self.state is not None else state

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


class InertUnpickler(pickle.Unpickler):
    """Returns built-in values, with a PickledObject for each other object.

    Not even NumPy is called, because a pickle can make it treat bytes as pointers.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="latin1")  # for the byte strings of Python 2
        self._class_counter = count()

    def find_class(self, module: str, name: str) -> type:
        if next(self._class_counter) > _MAX_CLASSES:
            raise pickle.UnpicklingError(f"it names over {_MAX_CLASSES:,} classes")
        return type("PickledObject", (PickledObject,), {"name": f"{module}.{name}"})


def restore_array(value: Any) -> Any:
    """Return the numeric NumPy array that `value` records, or else `value`."""
    if not isinstance(value, PickledObject) or not re.fullmatch(r"numpy\..*\._(reconstruct|frombuffer)", value.name):
        return value
    if value.state is None:  # protocol 5
        content, dtype, shape, order = value.arguments
    else:
        _, shape, dtype, is_fortran, content = value.state
        order = "F" if is_fortran else "C"
    if not re.fullmatch(r"[biufc]\d+", dtype.arguments[0]):
        return value
    return np.frombuffer(restore_bytes(content), dtype.state[1] + dtype.arguments[0]).reshape(shape, order=order)


def restore_bytes(value: Any) -> bytes:
    """Return the bytes that `value` records. Protocol 2 writes them as a call to `_codecs.encode`, or `bytes()`."""
    if isinstance(value, PickledObject):
        value = value.arguments[0] if value.arguments else b""
    return value.encode("latin1") if isinstance(value, str) else value
