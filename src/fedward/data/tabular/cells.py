"""Parses the text of a cell: names, missing values, and numbers with either decimal separator."""

import re
import unicodedata

CONTROL_CHARACTERS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\u200b\ufeff\ud800-\udfff]")

_MISSING = re.compile(r"|-+|\?|n/?a|nan|null|none|#n/a", re.IGNORECASE)
_INFINITY = re.compile(r"([+-]?)(inf|infinity|∞)")
_SYMBOLS = re.compile(r"[$€£¥₹%]|(?<=\d)[ '’](?=\d{3}(?!\d))")  # noqa: RUF001
_NUMBER = r"[+-]?((\d+|[1-9]\d?\d?(GROUP\d\d\d?)*GROUP\d\d\d)(POINT\d*)?|POINT\d+)(e[+-]?\d+)?"
_NUMBER_FORMATS = [
    (point, group, re.compile(_NUMBER.replace("POINT", f"[{point}]").replace("GROUP", f"[{group}]")))
    for point, group in (".,", ",.")
]


def normalise_name(text: str) -> str:
    """Return a column name, label or category without differences of case, spacing and final punctuation."""
    words = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", text).casefold()).strip()
    return words.rstrip(".:") or words


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell) is not None


def parse_number(cell: str) -> dict[str, float]:
    """Return the value of `cell` under each decimal separator for which it is a number."""
    text = _SYMBOLS.sub("", unicodedata.normalize("NFKC", cell).lower()).replace("−", "-").strip()
    if text[:1] + text[-1:] == "()":  # accounting notation for a negative number
        text = "-" + text[1:-1]
    if infinity := _INFINITY.fullmatch(text):
        return dict.fromkeys(".,", float(f"{infinity[1]}inf"))
    values = {p: float(text.replace(g, "").replace(",", ".")) for p, g, form in _NUMBER_FORMATS if form.fullmatch(text)}
    # A value that float32 cannot standardise is not a usable number.
    return {point: value / (100 if cell.endswith("%") else 1) for point, value in values.items() if abs(value) < 1e30}
