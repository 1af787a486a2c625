"""Finds the columns of the inputs that a model uses as category codes, and the codes that it accepts."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedward.inference.inputs import Batch, get_parts, replace_parts, select_rows
from fedward.inference.runner import ModelRunner

_SAMPLE_SIZE = 48


class CategoryColumn(NamedTuple):
    """A column whose value, plus `offset`, selects a row of a table."""

    part: int  # an index into `get_parts(probes)`
    column: int  # an index into one row of that part, flattened
    codes: range
    table_key: str | None  # the table's name, if it is a parameter
    offset: int


class _LookupRecorder(TorchFunctionMode):
    """Records the (indices, table size, table) of each embedding, one-hot encoding and indexing operation."""

    def __init__(self) -> None:
        super().__init__()
        self.lookups: list[tuple[Tensor, int, Tensor | None]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (F.embedding, F.embedding_bag):
            self.lookups.append((args[0], len(args[1]), args[1]))
        elif func is F.one_hot and args:
            self.lookups.append((args[0], result.shape[-1], None))
        elif func is Tensor.__getitem__ and isinstance(args[1], Tensor) and args[1].dtype in (torch.int32, torch.int64):
            self.lookups.append((args[1], len(args[0]), args[0]))
        return result


def find_category_columns(subject: ModelRunner, probes: Batch, skipped_parts: Collection[int]) -> list[CategoryColumn]:
    """Run the model, and match the indices of each lookup with the integer-valued columns of `probes`."""
    sample = select_rows(probes, slice(_SAMPLE_SIZE))
    tables = [part.reshape(len(part), -1) for part in get_parts(sample)]
    candidates = {
        index: (table == table.long()).all(0)
        for index, (table, part) in enumerate(zip(tables, get_parts(sample), strict=True))
        if index not in skipped_parts and (part.ndim <= 3 or not part.is_floating_point())
    }
    if not any(mask.any() for mask in candidates.values()) or not (lookups := _record_lookups(subject, sample)):
        return []
    # A constant column matches nothing, so it is varied, in whichever direction the model accepts.
    constant = {index: mask & (tables[index] == tables[index][0]).all(0) for index, mask in candidates.items()}
    rng = torch.Generator().manual_seed(0)
    for step in (1, -1) if any(mask.any() for mask in constant.values()) and tables[0].is_cpu else ():
        varied = list(tables)
        for index, mask in constant.items():
            varied[index] = (tables[index] + step * mask * torch.randint(2, tables[index].shape, generator=rng)).to(
                tables[index]
            )
        parts = [table.view_as(part) for table, part in zip(varied, get_parts(sample), strict=True)]
        with suppress(IndexError, RuntimeError, ValueError, AssertionError):
            lookups, tables = _record_lookups(subject, replace_parts(sample, parts)), varied
            break
    by_pattern = defaultdict(list)
    for index, mask in candidates.items():
        for column in mask.nonzero().flatten().tolist():
            if len(set(values := tables[index][:, column].long().tolist())) > 1:
                by_pattern[_subtract_first(values)].append((index, column, values))
    columns: dict[tuple[int, int], CategoryColumn] = {}
    for indices, size, table_key in lookups:
        for looked_up, rows in zip(indices, _split_table(indices, size), strict=True):
            for part, column, values in by_pattern.get(_subtract_first(looked_up), ()):
                offset = looked_up[0] - values[0]
                # Where several lookups read one column, a code must be valid in all of them.
                valid = columns[part, column].codes if (part, column) in columns else range(min(0, *values), 2**24)
                codes = range(max(valid.start, rows.start - offset), min(valid.stop, rows.stop - offset))
                columns[part, column] = CategoryColumn(part, column, codes, table_key, offset)
    return sorted(columns.values(), key=lambda column: column[:2])


def _record_lookups(subject: ModelRunner, sample: Batch) -> list[tuple[list[list[int]], int, str | None]]:
    """Return the index columns, table size and table name of each lookup that has a row for each input."""
    model, row_count = subject.build({}), len(get_parts(sample)[0])
    with _LookupRecorder() as recorder:
        model.predict(sample)
    names = {id(parameter): name for name, parameter in model.module.named_parameters()}
    return [
        (
            indices.movedim(indices.shape.index(row_count), -1).reshape(-1, row_count).tolist(),
            size,
            names.get(id(table)),
        )
        for indices, size, table in recorder.lookups
        if row_count in indices.shape
    ]


def _split_table(columns: Sequence[Sequence[int]], size: int) -> list[range]:
    """Return the rows of a table that belong to each index column: all of them, unless the columns are disjoint."""
    lows, highs = [min(column) for column in columns], [max(column) for column in columns]
    if not all(high < low for high, low in zip(highs, lows[1:], strict=False)):
        return [range(size)] * len(columns)
    # The rows between two columns' observed codes may belong to either.
    return list(map(range, [0, *(high + 1 for high in highs)], [*lows[1:], size]))


def _subtract_first(values: Sequence[int]) -> tuple[int, ...]:
    return tuple(value - values[0] for value in values)
