"""The table of results in a terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from fedward.results.pooling import format_table_cells, pool_results
from fedward.results.summary import Record, group_pairs

_UNWRAPPED_WIDTH = 400


def print_table(results: Sequence[Record]) -> None:
    """Print the pooled `results`: as one table per setting if the terminal is too narrow for a Setting column."""
    header, *rows = format_table_cells(pool_results(results))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED_WIDTH
    table = _build_table(header, rows)
    table_width = console.measure(table, options=console.options.update_width(_UNWRAPPED_WIDTH)).maximum
    if header[0] != "Setting" or table_width <= console.width:
        console.print(table)
        return
    for setting, setting_rows in group_pairs((cells[0], cells[1:]) for cells in rows).items():
        console.print(setting)
        console.print(_build_table(header[1:], setting_rows))


def _build_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in header:
        table.add_column(title, justify="left" if title in ("Defence", "Setting", "Note") else "right", overflow="fold")
    for cells in rows:
        table.add_row(*cells)
    return table
