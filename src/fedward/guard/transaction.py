"""Makes a guard's calls atomic: each one completes or changes nothing."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate


def atomic[Owner, **Arguments, Result](
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """Restore the object's attributes and its `_log` if `method` raises anything, KeyboardInterrupt included.

    Built-in containers are copied. Tensors and other objects are not, so the method must not modify them in place.
    """

    @wraps(method)
    def call_atomically(owner: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        snapshot, log = _copy_containers(vars(owner)), getattr(owner, "_log", None)
        last_write = log and log.last_write
        try:
            return method(owner, *args, **kwargs)
        except BaseException:
            vars(owner).update(snapshot)
            if log and log.last_write is not last_write:
                log.undo_last_write()
            raise

    return call_atomically


def _copy_containers(value: Any) -> Any:
    if isinstance(value, dict):
        copied = value.copy()
        dict.update(copied, {key: _copy_containers(item) for key, item in value.items()})
        return copied
    return type(value)(map(_copy_containers, value)) if type(value) in (list, tuple, set) else value
