"""Reads time series from a table: one per numeric column and site."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import product, repeat, takewhile
from pathlib import Path

import numpy as np

from fedward.core.errors import FedwardError
from fedward.data.series import Series, SeriesCorpus
from fedward.data.tabular.cells import normalise_name
from fedward.data.tabular.columns import extract_groups, extract_numbers, list_input_columns
from fedward.data.tabular.reader import Table, read_table

_SITE_COLUMNS = ("site", "site id", "series", "series id", "unique id", "item id", "station", "sensor", "store")
_DATE_COLUMNS = ("timestamp", "datetime", "ds", "date")
_CALENDAR_COLUMNS = ("quarter", "month", "week", "day")  # they repeat, so they are no sort keys beside a date
_TIME_COLUMNS = ("year", *_DATE_COLUMNS, *_CALENDAR_COLUMNS, "hour", "minute", "time", "t")  # most significant first
_DATE_FORMATS = ("%Y-%m", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%b %d, %Y")
_TIME_FORMATS = ("%H:%M", "%H:%M:%S")
_VALUE_COLUMNS = ("value", "y", "target")


def read_series(path: Path, label: str | None, columns: Sequence[str] | None, decimal: str | None) -> SeriesCorpus:
    """Read the series in `columns`, separately for each value of the column `label`."""
    table = read_table(path, label, group_names=_SITE_COLUMNS, header_names=(*_TIME_COLUMNS, *_VALUE_COLUMNS))
    requested = list(map(normalise_name, columns or ()))
    time_names = [name for name in _TIME_COLUMNS if name in table.input_names and name not in requested]
    others = [name for name in list_input_columns(table) if name not in time_names]
    names = requested or [name for name in _VALUE_COLUMNS if name in others][:1] or others
    numbers = extract_numbers(table, names if requested or time_names else others, decimal)
    # Without a time column, an unknown column of text may hold the times or the sites.
    invalid = [name for name in requested or ([] if time_names else others) if name not in numbers]
    if invalid or not (names := [name for name in names if name in numbers]):
        problem = f"the column {invalid[0]!r}, which is not numeric" if invalid else "no column of numbers"
        raise FedwardError(
            f"{path} has {problem}; name the values in data.columns and the sites in data.label, "
            "and call the column of times 'time'"
        )
    if set(time_names) & set(_DATE_COLUMNS):
        time_names = [name for name in time_names if name not in _CALENDAR_COLUMNS]
    sites, _ = extract_groups(table)
    keys = np.stack([sites, *(_parse_times(table, name) for name in time_names)])
    order = np.lexsort(keys[::-1])
    if time_names and not np.diff(keys[:, order]).any(0).all():
        raise FedwardError(f"{path} has two rows with the same {time_names}; name the column of sites in data.label")
    series = []
    for rows in np.split(order, np.flatnonzero(np.diff(sites[order])) + 1):
        is_test = rows >= len(sites) - table.test_count
        if (np.diff(is_test.astype(int)) < 0).any():
            raise FedwardError(f"{path} has training rows after the first test row of a series; split it by time")
        test_start = int((~is_test).sum()) if table.test_count else len(rows) * 4 // 5
        series += [Series(numbers[name][rows], test_start) for name in names]
    return SeriesCorpus(series)


def _parse_times(table: Table, name: str) -> np.ndarray:
    """Return each row's rank in time, from the formats that fit the whole column."""
    cells, indices = table.encode_column(name)
    formats = [*_DATE_FORMATS, *_TIME_FORMATS, *map(" ".join, product(_DATE_FORMATS, _TIME_FORMATS))]
    rankings, parsed_count = [], 0
    for time_format in ("number", "iso", *formats):
        times = list(takewhile(lambda time: time is not None, map(_parse_time, cells, repeat(time_format))))
        parsed_count = max(parsed_count, len(times))
        if len(times) == len(cells):
            rankings.append(np.unique(np.array(times), return_inverse=True)[1])
        if rankings and time_format == "number":
            break
    remedy = "use ISO 8601, such as 2024-03-31 14:00, or remove the column if the rows are in time order"
    if not rankings:
        cell = cells[parsed_count]
        raise FedwardError(f"{table.locate_cell(name, cell)} has the {name} {cell!r:.60}; {remedy}")
    if (np.array(rankings) != rankings[0]).any():
        raise FedwardError(f"the column {name!r} of {table.path} may have the day or the month first; {remedy}")
    return rankings[0][indices]


def _parse_time(cell: str, time_format: str) -> float | None:
    try:
        if time_format == "number":
            return value if math.isfinite(value := float(cell)) else None
        time = datetime.fromisoformat(cell) if time_format == "iso" else datetime.strptime(cell, time_format)
    except ValueError:
        return None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
