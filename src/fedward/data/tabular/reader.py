"""Reads CSV, JSON Lines and Parquet files into one Arrow table of strings."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.files import read_text
from fedward.data.formats.parquet import read_parquet
from fedward.data.limits import MAX_TABLE_BYTES, check_row_count, check_size
from fedward.data.sources import File, filter_files, list_files
from fedward.data.splits import get_path_split, parse_split, select_examples
from fedward.data.tabular.cells import CONTROL_CHARACTERS, normalise_name
from fedward.data.tabular.delimited import find_header, read_rows

_LABEL_COLUMNS = ("label", "labels", "class", "class index", "target", "answer", "category", "y")
_LOCATION = "LOCATION"  # upper case, so no normalised column name equals it
_JSON_GAP = re.compile(r"(?:[\s,\[\]\ufeff]|(?://|#|```).*)*")


@dataclass(frozen=True)
class Table:
    """Rows of strings under normalised column names. A cell is null only if its file lacks the column."""

    path: Path
    rows: pa.Table  # the test rows come last
    test_count: int
    label_name: str  # "" if the table has no column of groups
    input_names: list[str]  # the other non-empty columns, sorted
    may_use_decimal_comma: bool

    def encode_column(self, name: str) -> tuple[list[str], np.ndarray]:
        """Return a column's distinct values, and each row's index into them."""
        if name not in (self.label_name, *self.input_names):
            raise FedwardError(f"{self.path} has no column {name!r}; {format_suggestion(name, self.input_names)}")
        if self.rows[name].null_count:
            location = self.rows[_LOCATION].filter(self.rows[name].is_null())[0]
            raise FedwardError(f"{location} lacks the column {name!r}, which other files have; add it or move the file")
        encoded = self.rows[name].combine_chunks().dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def locate_cell(self, name: str, value: str) -> str:
        """Return the line and file of the first row that has `value` in the column `name`."""
        return self.rows[_LOCATION][pc.index(self.rows[name], value).as_py()].as_py()


def read_table(
    path: Path | None,
    label: str | None = None,
    default_header: Sequence[str] = (),
    *,
    group_names: Sequence[str] = (),
    header_names: Sequence[str] = (),
) -> Table:
    """Read a file, or a directory's files.

    Args:
        default_header: The columns of a CSV file without a header.
        group_names: If given, the label only groups the rows. It is then the first of these columns, and optional.
        header_names: Other column names by which a CSV file's header is recognised.
    """
    if path is None:
        raise FedwardError("this dataset needs data.path: a CSV, JSON Lines or Parquet file with a column of labels")
    files = filter_files(list_files([path]), r".*\.(csv|tsv|jsonl|ndjson|parquet)" if path.is_dir() else ".*")
    if not files:
        raise FedwardError(f"{path} holds no CSV, JSON Lines or Parquet file")
    label_names = (group_names or _LABEL_COLUMNS) if label is None else (normalise_name(label),)
    is_label_required = label is not None or not group_names
    tables, splits, separators, hub_columns = [], [], set[str](), set[str]()
    for file in files:
        if file.name.endswith(".parquet"):
            table, class_names = read_parquet(file)
            hub_columns.update(map(normalise_name, class_names))
            columns = [_to_strings(column.to_pylist()) for column in table.columns]
            table = _build_table(table.column_names, columns, range(1, len(table) + 1), "row", file)
        elif file.name.endswith((".jsonl", ".ndjson", ".json")):
            table = _read_json(file)
        else:
            table, separator = _read_csv(file, (*label_names, *header_names), default_header)
            separators.add(separator)
        tables.append(table)
        splits += [get_path_split(file.parts)] * len(table)
        check_row_count(len(splits), path)
    rows = pa.concat_tables(tables, promote_options="default")
    if not splits:
        raise FedwardError(f"{path} has no rows of data")
    names = [name for name in rows.column_names if name != _LOCATION and pc.max(rows[name]).as_py()]
    if not (label := next((name for name in label_names if name in names), "")) and is_label_required:
        raise FedwardError(
            f"{path} has no column {label_names[0]!r} with values, only {sorted(names)!r:.300}; "
            "add a header row, and name the column of labels in data.label"
        )
    if f"{label}.1" in names:
        raise FedwardError(f"{path} has the label column {label!r} twice; remove or rename one")
    if "split" in names and label != "split":
        row_splits = [parse_split(cell or "") for cell in rows["split"].to_pylist()]
        splits = [row_split or file_split for row_split, file_split in zip(row_splits, splits, strict=True)]
        names = [name for name in names if name != "split" or not all(row_splits)]
    labels = None if group_names else rows[label].fill_null("").to_pylist()
    indices, test_count = select_examples(splits, labels, path, is_hub=label in hub_columns)
    rows = rows.take(indices)
    input_names = sorted(name for name in names if name != label and rows[name].null_count < len(rows))
    return Table(path, rows, test_count, label, input_names, bool(separators & {";", "\t"}))


def _build_table(header: Sequence[str], columns: list[Any], numbers: Iterable[int], unit: str, file: File) -> pa.Table:
    """Drop unnamed columns, and number repeated names as pandas does: `length`, `length.1`."""
    named, counts = dict[str, Any](), Counter[str]()
    for name, column in zip(map(normalise_name, header), columns, strict=True):
        while (unique_name := f"{name}.{counts[name]}" if counts[name] else name) in named:
            counts[name] += 1
        named |= {unique_name: column} if name else {}
    return pa.table(named | {_LOCATION: _to_strings(f"{unit} {number} of {file}" for number in numbers)})


def _to_strings(values: Iterable[Any]) -> pa.Array:
    return pa.array(["" if v is None else CONTROL_CHARACTERS.sub("", str(v)).strip() for v in values], pa.string())


def _read_text(file: File) -> str:
    if file.name.endswith((".xlsx", ".xls", ".ods")):
        raise FedwardError(f"{file} is a workbook; save its sheet as 'CSV UTF-8'")
    if not (text := read_text(Path(file.location), MAX_TABLE_BYTES)).strip():
        raise FedwardError(f"{file} is empty")
    return text


def _read_csv(file: File, label_names: Sequence[str], default_header: Sequence[str]) -> tuple[pa.Table, str]:
    """Return the table and its separator."""
    text = CONTROL_CHARACTERS.sub("", _read_text(file)).rstrip("\n").removesuffix("\n```")
    separator, header, line = find_header(text, label_names)
    names = list(map(normalise_name, header))
    label_index = next((names.index(name) for name in label_names if name in names), None)
    if label_index is None and default_header:
        separator, header, line = ",", list(default_header), 0
    return _build_table(header, *read_rows(text, separator, header, line, label_index, file), "line", file), separator


def _read_json(file: File) -> pa.Table:
    """Read consecutive objects or one array of them. pyarrow's reader rejects arrays and columns of mixed types."""
    text, decoder, records, lines = _read_text(file), json.JSONDecoder(strict=False), [], []
    start, end, line = 0, 0, 1
    while (gap := _JSON_GAP.match(text, end)) and gap.end() < len(text):
        start, line = gap.end(), line + text.count("\n", start, gap.end())
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise FedwardError(f"line {line} of {file} is not valid JSON: {error}") from None
        if not isinstance(record, dict):
            raise FedwardError(f'line {line} of {file} is not an object such as {{"text": "...", "label": "..."}}')
        cells = {normalise_name(CONTROL_CHARACTERS.sub("", key)): value for key, value in record.items()}
        if len(cells) < len(record):
            raise FedwardError(f"line {line} of {file} has keys that differ only in case or spacing; rename one")
        if any(value not in (None, "") for value in cells.values()):
            records.append(cells)
            lines.append(line)
            check_row_count(len(records), file)
    names = list({name for record in records for name in record})
    check_size(64 * len(names) * len(records), file)
    columns = [_to_strings(record.get(name) for record in records) for name in names]
    return _build_table(names, columns, lines, "line", file)
