"""Markdown output."""

from collections.abc import Iterable


def print_table(header: str, rows: Iterable[Iterable[str]]) -> None:
    print(f"| {header} |\n|{'---|' * (header.count('|') + 1)}")
    print(*(f"| {' | '.join(cells)} |" for cells in rows), sep="\n", end="\n\n")
