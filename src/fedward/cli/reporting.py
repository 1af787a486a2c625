"""`fedward report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    source: Annotated[Path, typer.Argument(help="The directory of a run or a study, or a guard's JSON Lines log.")],
    out: Annotated[Path | None, typer.Option(help="The page to write; by default, beside the source.")] = None,
    charts: Annotated[Path | None, typer.Option(help="A directory that gets each chart as a PDF file.")] = None,
) -> None:
    """Write the HTML report of a run, a study or a verdict log."""
    from fedward.report import write_report

    typer.echo(write_report(source, out, charts=charts))
