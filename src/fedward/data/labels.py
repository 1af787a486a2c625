"""Encodes labels as class indices."""

import numpy as np

from fedward.core.errors import FedwardError


def to_label_column(labels: np.ndarray, source: object) -> np.ndarray:
    """Return one label per example, from a column vector or one-hot rows."""
    if labels.ndim != 2:
        return labels
    if 1 in labels.shape:
        return labels.ravel()
    if labels.dtype.kind in "biuf" and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1)
    raise FedwardError(f"{source} has the shape {labels.shape} but is not one-hot; give one label per image")


def encode_labels(labels: np.ndarray, classes: tuple[str, ...], source: object) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return int64 class indices and the class names: `classes` if the labels match them, else the sorted labels."""
    indices, classes = _index_labels(labels, classes, source)
    if len(classes) < 2:
        raise FedwardError(f"{source} has only the class {classes[0]!r}; at least two are required")
    # Labels such as (-1, 1), (-1, 0, 1) and (-2, ..., 2) are a scale. Beside any others, -1 is ambiguous.
    if "-1" in classes and len(classes) > 2 and "-2" not in classes and set(classes) != {"-1", "0", "1"}:
        raise FedwardError(
            f"{source} has the label -1 among {len(classes)} labels; remove those examples if they are unlabelled, "
            "or rename the label if it is a class"
        )
    return indices.astype(np.int64), classes


def _index_labels(labels: np.ndarray, classes: tuple[str, ...], source: object) -> tuple[np.ndarray, tuple[str, ...]]:
    values, index = np.unique(labels, return_inverse=True)
    if values.dtype.kind in "US":
        names = np.char.strip(np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values)
        if not np.char.isdecimal(names).all():
            order = classes if set(names) <= set(classes) else tuple(sorted(set(names.tolist())))
            indices = {name: position for position, name in enumerate(order)}
            return np.array([indices[name] for name in names])[index], order
        values, index = np.unique(names.astype(float)[index], return_inverse=True)
    if values.dtype.kind not in "biuf":
        raise FedwardError(f"{source} has {values.dtype} labels; use integers or names")
    if invalid := [value for value in values.tolist() if not (value >= 0 and value % 1 == 0)]:
        raise FedwardError(f"{source} has the label {invalid[0]}; use integers from 0 or 1, or names")
    if not classes:
        return index, tuple(str(int(value)) for value in values)
    offset = int(values[0] > 0 and values[-1] == len(classes))
    if values[-1] - offset >= len(classes):
        raise FedwardError(
            f"{source} has labels up to {int(values[-1])}, but there are {len(classes)} classes; "
            "check that it is the dataset you meant"
        )
    return values.astype(np.int64)[index] - offset, classes
