"""Reads CSV and TSV with pyarrow, after detecting the header, the separator and whether fields are quoted."""

import re
from collections.abc import Sequence
from csv import reader as split_lines
from io import BytesIO, StringIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fedward.core.errors import FedwardError
from fedward.data.limits import check_row_count, check_size
from fedward.data.tabular.cells import normalise_name

_MAX_HEADER_LINE = 50
_TOTALS = re.compile(r"(grand |sub ?)?(totals?|sum)|average|mean")
_UNITS = re.compile(r"(\s|-|\([^()]*\)|\[[^][]*\])*")


def find_header(text: str, label_names: Sequence[str]) -> tuple[str, list[str], int]:
    """Return the separator, cells and line number of the header: the first wide line that names a label column."""
    candidates = [
        (separator, next(split_lines([line[: 2**17]], delimiter=separator, skipinitialspace=True)), number)
        for number, line in enumerate(text.split("\n", _MAX_HEADER_LINE)[:_MAX_HEADER_LINE], 1)
        for separator in ",;\t|"
    ]
    if normalise_name(candidates[0][1][0] if len(candidates[0][1]) == 1 else "") in label_names:
        return candidates[0]  # a single column
    named = [row for row in candidates if len(row[1]) > 1 and set(label_names) & set(map(normalise_name, row[1]))]
    # A narrower line such as "Category,Sales" may be metadata above the table.
    widths = [sum(bool(cell.strip()) for cell in cells) for _, cells, _ in named or candidates[:12]]
    return next(row for row, width in zip(named or candidates, widths, strict=False) if width >= 0.75 * max(widths))


def read_rows(
    text: str, separator: str, header: Sequence[str], header_line: int, label_index: int | None, source: object
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Return the columns of the data rows below `header_line`, and each row's line number."""
    text = f"{text}\n".split("\n", header_line)[-1] + "\n"
    check_size(4 * len(header) * text.count("\n"), source)
    text, quote = _resolve_quotes(text, separator, len(header), header_line, source)
    names, long_rows = list(map(str, range(len(header) + 1))), []  # the extra column allows a trailing separator

    def skip_long_row(row: csv.InvalidRow) -> str:
        long_rows.append(row.number - 1)
        return "skip"

    options = {"newlines_in_values": True, "ignore_empty_lines": False, "pad_short_rows": True}
    table = csv.read_csv(
        BytesIO(text.encode()),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=4 * len(text)),
        csv.ParseOptions(delimiter=separator, quote_char=quote, invalid_row_handler=skip_long_row, **options),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    check_row_count(len(table) - 2, source)
    rows = pc.binary_join_element_wise(*table.columns, " ", null_handling="skip").to_pylist()
    lines = np.cumsum([header_line + 1, *(1 + row.count("\n") for row in rows)])
    *columns, extra = map(pc.utf8_trim_whitespace, table.columns)
    if long_rows := long_rows[:1] + np.flatnonzero(extra.fill_null("").to_numpy() != "").tolist():
        raise FedwardError(
            f"line {lines[min(long_rows)]} of {source} has more cells than the header's {len(header)}; "
            f"put quotes around text that contains {separator!r}"
        )
    skipped = ("", normalise_name(" ".join(header)))  # concatenated files repeat the header
    kept = [index for index, row in enumerate(rows) if normalise_name(row) not in skipped]
    if kept and _UNITS.fullmatch(rows[kept[0]]):
        del kept[0]
    if kept and _TOTALS.fullmatch(normalise_name(columns[0][kept[-1]].as_py())):
        *labels, last_label = columns[label_index or 0].take(kept).to_pylist()
        kept = kept if last_label in labels else kept[:-1]
    width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=1)
    if short_rows := sorted(set(kept) & set(np.flatnonzero(columns[width - 1].is_null()))):
        raise FedwardError(f"line {lines[short_rows[0]]} of {source} has fewer cells than the header's {width}")
    return [column.take(pa.array(kept, pa.int64())).fill_null("") for column in columns], lines[kept]


def _resolve_quotes(text: str, separator: str, width: int, header_line: int, source: object) -> tuple[str, str | bool]:
    """Return the text to parse and its quote character, which is False if quotes are part of the values.

    pyarrow lets an unbalanced quote consume the following rows, and many TSV writers never quote. So quotes are
    literal if every line is a complete row, and the file is either tab-separated or not valid RFC 4180.
    """
    start, end = rf"(?:^|(?<=[{separator}])) *+", rf"[^{separator}\n]*"
    field = re.compile(rf'{start}("(?:[^"]++|"")*+)("?)({end})', re.MULTILINE)
    invalid = next((m for m in field.finditer(text) if not m[2] or (m[3].strip() and "\n" in m[1])), None)
    is_rectangular = all(line.count(separator) == width - 1 for line in StringIO(text) if line.strip())
    if is_rectangular and (separator in "\t|" or (invalid and invalid[2])):
        quoted_cell = re.compile(rf'{start}"((?:[^"{separator}\n]++|"")*+)" *(?=[{separator}\n])', re.MULTILINE)
        return quoted_cell.sub(lambda match: match[1].replace('""', '"'), text), False
    if invalid:
        line = header_line + 1 + text.count("\n", 0, invalid.start())
        raise FedwardError(f'line {line} of {source} has a quote that is never closed; write a literal quote as ""')
    return field.sub(r"\1\2\3", text), '"'  # pyarrow does not skip spaces before a quote
