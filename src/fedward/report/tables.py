"""Writes a study's results as CSV, LaTeX and Markdown."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedward.core.files import write_atomically
from fedward.report.matrix import Cells, format_matrices
from fedward.report.roc import compute_roc
from fedward.report.run import read_runs
from fedward.report.text import escape_control_characters
from fedward.results.pooling import format_table_cells, pool_results
from fedward.results.summary import Record

_TEXT_COLUMNS = ("Setting", "Defence", "Attack", "Trigger", "Note")
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # After a row's \\, a bare [ or * would be parsed as its option.
    | {character: "{" + character + "}" for character in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"²": "$^2$", "<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--"}
)


def write_tables(folder: Path) -> None:
    """Write `results.csv`, `results.tex`, `matrix.tex` and `matrix.md` into the output directory of a run or study."""
    rows = pool_results(results := read_runs(folder))
    matrices = format_matrices(rows).items()
    files = {
        "results.csv": _format_csv(list(map(_build_csv_record, results))),
        "results.tex": _format_latex("Results pooled over seeds", format_table_cells(rows)),
        "matrix.tex": "\n".join(_format_latex(*matrix) for matrix in matrices),
        "matrix.md": "\n".join(_format_markdown(*matrix) for matrix in matrices),
    }
    for name, content in files.items():
        write_atomically(folder / name, content)


def _build_csv_record(result: Record) -> Record:
    metrics = {key: value for key, value in result.items() if isinstance(value, int | float | None)}
    metrics["auroc"] = roc.area if (roc := compute_roc(result["scores"])) else None
    labels = {key: result[key] for key in ("seed", "status", "rounds", "metric")}
    return {
        "defence": result["defence"],
        **result["variant"],
        **labels,
        # The metrics of an unfinished run are left empty, so that nobody averages them with the others.
        **{k: v if result["finished"] else None for k, v in metrics.items() if k not in (*labels, "finished", "error")},
        "error": result["error"],
        "folder": result["run"].path.name,
    }


def _format_csv(records: Sequence[Record]) -> str:
    columns = list(dict.fromkeys(key for record in records for key in record))
    writer = csv.writer(stream := io.StringIO())
    writer.writerows(map(_escape_formula, row) for row in (columns, *(map(r.get, columns) for r in records)))
    return stream.getvalue()


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    if isinstance(value, int | float | None):
        return value
    text = escape_control_characters(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _format_latex(caption: str, cells: Cells) -> str:
    alignment = "".join("l" if title in _TEXT_COLUMNS else "r" for title in cells[0])
    escaped = ([escape_control_characters(cell).translate(_LATEX_ESCAPES) for cell in row] for row in cells)
    header, *rows = (" & ".join(row) + r" \\" for row in escaped)
    start = [rf"% {caption}. Needs \usepackage{{booktabs}}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    return "\n".join([*start, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _format_markdown(caption: str, cells: Cells) -> str:
    header, *rows = ([re.sub(r"[][\\`*_<>|&~$]", r"\\\g<0>", escape_control_characters(c)) for c in r] for r in cells)
    alignment = ["---" if title in _TEXT_COLUMNS else "---:" for title in cells[0]]
    return f"{caption}:\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in (header, alignment, *rows))
