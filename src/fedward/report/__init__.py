"""Reports: an offline HTML page, chart files, and tables for spreadsheets and papers."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedward.core.errors import FedwardError
from fedward.report.images import encode_heat_map
from fedward.report.log import summarise_log
from fedward.report.page import write_page
from fedward.report.study import summarise_study
from fedward.report.tables import write_tables

if TYPE_CHECKING:  # the records import torch
    from fedward.core.records import Verdict

__all__ = ["write_report", "write_tables", "write_verdict_report"]

MAX_VERDICTS = 200


def write_report(source: Path, out: Path | None = None, *, charts: Path | None = None) -> Path:
    """Write an HTML report, and return its path. Only the files of an earlier report are overwritten.

    Args:
        source: The output directory of a run or a study, or a guard's verdict log.
        out: The page to write. By default `report.html`, in the directory or beside the log.
        charts: A directory that gets each chart as a PDF file. For a run or a study with no `out`, `source/charts`.
    """
    title = source.resolve().name
    if source.is_dir():
        charts = charts or (None if out else source / "charts")
        return write_page(out or source / "report.html", "study.html", charts, title=title, **summarise_study(source))
    if not source.is_file():
        raise FedwardError(f"there is no file or directory {source}; pass the directory of a run or a study, or a log")
    return write_page(out or source.with_name("report.html"), "log.html", charts, title=title, **summarise_log(source))


def write_verdict_report(verdicts: Sequence["Verdict"], out: Path, title: str) -> Path:
    """Write a page of `verdicts` with their recovered triggers, rejections first, to `out`, and return that path."""
    shown = sorted(verdicts, key=lambda verdict: bool(verdict.accepted))[:MAX_VERDICTS]
    cards = [(v, v.trigger is not None and encode_heat_map(v.trigger.float().numpy(force=True))) for v in shown]
    rejected = sum(not verdict.accepted for verdict in verdicts)
    return write_page(out, "verdicts.html", None, title=title, cards=cards, total=len(verdicts), rejected=rejected)
