"""Reads probes from a file. A model with several inputs has one array for each."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedward.core.batches import Batch, get_parts
from fedward.core.errors import FedwardError
from fedward.core.state_dicts import to_tensor
from fedward.data.arrays import is_array, read_all_arrays


def select_inputs(entries: Mapping[str, Any], path: str | Path, *, has_parts: bool = False) -> Batch:
    """Return the array `x` of a file's `entries`, `x.0`, `x.1`, ... as a tuple, or each `x.NAME` in a dict.

    Without these, return the only array or, if the model `has_parts`, all arrays in a dict.
    """
    arrays = {key: to_tensor(value) for key, value in entries.items() if is_array(value)}
    parts = {key.removeprefix("x."): array for key, array in arrays.items() if key.startswith("x.")}
    indices = [str(index) for index in range(len(parts))]
    if not has_parts and (keys := [key for key in arrays if key.lower() == "x"]):
        inputs: Batch = arrays[keys[0]]
    elif parts:
        inputs = tuple(parts[index] for index in indices) if set(indices) == parts.keys() else parts
    elif has_parts and arrays:
        inputs = arrays
    elif len(arrays) == 1 and not any(key.lower() == "x" for key in entries):
        (inputs,) = arrays.values()
    else:
        raise FedwardError(
            f"{path} has no array 'x' of numbers; its keys are {list(entries)!r:.200}. "
            "Save it with np.savez(path, x=...)"
        )
    for x in get_parts(inputs):
        if x.ndim < (2 if x is inputs else 1) or x.is_meta or x.is_complex():
            raise FedwardError(
                f"{path} must hold real numbers with one row for each input; its shape is {tuple(x.shape)}"
            )
    if len(row_counts := {len(part) for part in get_parts(inputs)}) > 1:
        raise FedwardError(f"each part of the inputs in {path} needs the same number of rows, got {sorted(row_counts)}")
    return inputs


def read_probe_arrays(path: str | Path) -> Batch:
    """Return the inputs in an `.npz` or `.npy` file."""
    return select_inputs(read_all_arrays(Path(path).expanduser(), "x"), path)
