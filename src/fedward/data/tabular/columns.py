"""Converts a table's columns to labels, texts and numeric features."""

import html
import re
from collections.abc import Mapping, Sequence

import numpy as np

from fedward.core.errors import FedwardError
from fedward.data.labels import encode_labels
from fedward.data.limits import MAX_CATEGORIES, check_size
from fedward.data.splits import make_test_mask
from fedward.data.tabular.cells import is_missing, normalise_name, parse_number
from fedward.data.tabular.reader import Table

TEXT_COLUMNS = (
    *("title", "headline", "subject", "question"),
    *("text", "sentence", "content", "description", "body", "review", "comment", "message", "tweet"),
)
_ROW_ID_COLUMNS = re.compile(r"id|idx|index|unnamed: \d+|index level \d+")
_HTML_TAG = re.compile(r"</?[a-z][a-z0-9]*(\s[^<>]*)?/?>", re.IGNORECASE)


def extract_labels(table: Table, classes: tuple[str, ...] = ()) -> tuple[np.ndarray, tuple[str, ...], np.ndarray]:
    """Return the class indices, the class names (`classes` if the labels match them) and the mask of test rows."""
    cells, indices = table.encode_column(table.label_name)
    spellings = {normalise_name(name): name for name in classes}
    for cell in (cells[index] for index in np.argsort(-np.bincount(indices), kind="stable")):
        if len(cell) > 200 or (is_missing(cell) and cell.lower() != "none"):
            problem = f"the label {cell!r:.60}, which is no class" if cell else f"no {table.label_name!r}"
            raise FedwardError(f"{table.locate_cell(table.label_name, cell)} has {problem}; correct or remove the row")
        integer = re.fullmatch(r"([+-]?\d{1,18})([.,]0+)?", normalise_name(cell))
        spellings.setdefault(normalise_name(cell), str(int(integer[1])) if integer else cell)
    labels, classes = encode_labels(np.array([spellings[normalise_name(cell)] for cell in cells]), classes, table.path)
    if len(classes) > max(2, len(indices) // 2):
        raise FedwardError(
            f"{table.path} has {len(classes):,} different values of {table.label_name!r} in {len(indices):,} rows; "
            "name a column of classes in data.label"
        )
    y = labels[indices]
    is_test = make_test_mask(y, table.test_count, table.path)
    if not np.isin(y[is_test], y[~is_test]).any():
        raise FedwardError(f"the training and test splits of {table.path} share no label; use the same names in both")
    return y, classes, is_test


def extract_groups(table: Table) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each row's group index, and the group names. A table without a label column is one group."""
    if not table.label_name:
        return np.zeros(len(table.rows), dtype=np.int64), ("",)
    cells, indices = table.encode_column(table.label_name)
    _, first_cells, groups = np.unique(list(map(normalise_name, cells)), return_index=True, return_inverse=True)
    return groups.astype(np.int64)[indices], tuple(cells[index] for index in first_cells)


def list_input_columns(table: Table) -> list[str]:
    return [name for name in table.input_names if not _ROW_ID_COLUMNS.fullmatch(name)]


def extract_texts(table: Table, names: Sequence[str] | None, excluded: Sequence[str] = ()) -> list[str]:
    """Join the columns `names`. The default is the columns with conventional names, or else the only input column."""
    inputs = [name for name in list_input_columns(table) if name not in excluded]
    conventional = [name for stem in TEXT_COLUMNS for name in inputs if re.fullmatch(rf"{stem}(\.\d+)?", name)]
    if not (names := names or conventional or inputs[: len(inputs) == 1]):
        raise FedwardError(f"{table.path} has no column 'text', only {inputs!r:.300}; name it in data.columns")
    encoded = (table.encode_column(normalise_name(name)) for name in names)
    rows = zip(*(np.array(cells, dtype=object)[indices] for cells, indices in encoded), strict=True)
    return [" ".join(html.unescape(_HTML_TAG.sub(" ", " ".join(row))).split()) for row in rows]


def extract_numbers(table: Table, names: Sequence[str], decimal: str | None) -> dict[str, np.ndarray]:
    """Return the columns among `names` of which most values are numbers, with NaN for a missing value."""
    columns, numbers = {name: table.encode_column(name) for name in names}, {}
    for name, (cells, indices) in columns.items():
        parsed = {cell: parse_number(cell) for cell in cells if not is_missing(cell)}
        if np.array([(1 if parsed[cell] else -1) if cell in parsed else 0 for cell in cells])[indices].sum() > 0:
            numbers[name] = parsed
    decimal, arrays = decimal or _infer_decimal_separator(table, numbers), {}
    for name, parsed in numbers.items():
        if invalid := next((cell for cell, values in parsed.items() if decimal not in values), None):
            location = table.locate_cell(name, invalid)
            raise FedwardError(f"{location} has {invalid!r:.60} among the numbers of {name!r}; correct or clear it")
        cells, indices = columns[name]
        arrays[name] = np.array([parsed.get(cell, {}).get(decimal, np.nan) for cell in cells])[indices]
    return arrays


def extract_features(table: Table, names: Sequence[str] | None, decimal: str | None) -> tuple[np.ndarray, list[str]]:
    """Return float32 features and their names. A column is numeric if most values are, and one-hot otherwise."""
    names = list(map(normalise_name, names or list_input_columns(table)))
    numbers, features = extract_numbers(table, names, decimal), {}
    for name in names:
        if (values := numbers.get(name)) is not None:
            finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
            features[name] = np.nan_to_num(values, nan=np.median(finite), posinf=finite.max(), neginf=finite.min())
        else:
            cells, indices = table.encode_column(name)
            words = np.array(["" if is_missing(cell) else normalise_name(cell) for cell in cells], dtype=object)
            if len(categories := sorted(set(words) - {""})) > MAX_CATEGORIES:
                raise FedwardError(
                    f"the column {name!r} of {table.path} has {len(categories):,} categories, over the limit of "
                    f"{MAX_CATEGORIES}; list the columns to use in data.columns, or for texts set data.name=text"
                )
            features |= {f"{name}={category}": (words == category)[indices] for category in categories}
        check_size(4 * len(features) * len(table.rows), table.path)
    if not features:
        raise FedwardError(f"{table.path} has no column of inputs beside {table.label_name!r}")
    return np.stack(list(features.values()), 1, dtype=np.float32), list(features)


def _infer_decimal_separator(table: Table, numbers: Mapping[str, Mapping[str, dict[str, float]]]) -> str:
    """Return the separator that some cell requires. Without one, `1,250` is ambiguous, as `1.250` is in a TSV."""
    evidence: dict[str, str] = {}  # the first cell that only ".", only "," or either (".,") explains
    for name, parsed in numbers.items():
        for cell, values in parsed.items():
            is_ambiguous = len(set(values.values())) > 1 and (table.may_use_decimal_comma or "," in cell)
            if (len(values) == 1 or is_ambiguous) and (key := "".join(values)) not in evidence:
                readings = f" may be {values['.']:g} or {values[',']:g}" if is_ambiguous else ""
                evidence[key] = f"{cell!r} on {table.locate_cell(name, cell)}{readings}"
    if "." in evidence and "," in evidence:
        raise FedwardError(f"{evidence['.']} has a decimal point, but {evidence[',']} a decimal comma; use one of them")
    if list(evidence) == [".,"]:
        raise FedwardError(f"{evidence['.,']}; set data.decimal to '.' or ','")
    return "," if "," in evidence else "."
