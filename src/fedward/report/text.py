"""Makes users' text safe to display."""

from collections.abc import Sequence


def escape_control_characters(value: object, limit: int = 400) -> str:
    """Return at most `limit` characters of `value`, with unprintable ones escaped so that no id can mimic another."""
    text = str(value)
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_rows(rows: Sequence[Sequence[str]]) -> str:
    """Return aligned columns. A row is never wrapped, so that grep finds a value beside its name."""
    cells = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
