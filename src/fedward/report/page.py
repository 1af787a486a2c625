"""Renders a template, and writes the page and its chart files without overwriting other files."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedward.core.errors import FedwardError
from fedward.core.files import write_atomically
from fedward.report.charts import Chart
from fedward.report.images import encode_data_url
from fedward.report.text import escape_control_characters
from fedward.results.pooling import format_variant

_PAGE_SIGNATURE = b"<!DOCTYPE html><!-- A Fedward report -->"
_PDF_SIGNATURE = b"\n% A Fedward chart\n"  # a PDF comment, appended after the end-of-file marker


def write_page(out: Path, template: str, chart_directory: Path | None, **content: Any) -> Path:
    """Render `template` to `out`. With a `chart_directory`, replace the chart files there with this page's."""
    charts: dict[str, Chart] = {}

    def embed_chart(chart: Chart, section: str) -> Markup:
        slug = "-".join(re.findall(r"[a-z0-9]+", f"{section[:80]} {chart.title[:60]}".lower()))
        charts[f"{len(charts) + 1:02}-{slug}.pdf"] = chart
        return encode_data_url("svg+xml", chart.render("svg"))

    environment = Environment(
        loader=PackageLoader("fedward.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else escape_control_characters(value),
    )
    environment.filters |= {
        "percent": lambda value: "–" if value is None else f"{value:.1%}",
        "number": lambda value: "–" if value is None else f"{value:.4g}",
        "thousands": "{:,}".format,
        "count_distinct": lambda records, key: len({record[key] for record in records}),
        "format_variant": format_variant,
        "embed_chart": embed_chart,
    }
    files = {out: _PAGE_SIGNATURE + b"\n" + environment.get_template(template).render(content).encode()}
    if chart_directory is not None:
        files |= {chart_directory / name: chart.render("pdf") + _PDF_SIGNATURE for name, chart in charts.items()}
    try:
        for path in files:
            check_report_path(path, "--out" if path == out else "--charts")
        for path in filter(_is_report_file, chart_directory.glob("[0-9][0-9]*-*.pdf") if chart_directory else ()):
            path.unlink()
        for path, data in files.items():
            write_atomically(path, data)
    except OSError as error:
        flag = "--out" if path == out else "--charts"
        raise FedwardError(f"cannot write {path}: {error.strerror}; pass another {flag}") from None
    return out


def check_report_path(path: Path, flag: str) -> None:
    """Raise a `FedwardError` that names `flag` if `path` exists and is not a file of an earlier report."""
    if path.exists() and not _is_report_file(path):
        raise FedwardError(f"{path} exists and is not a Fedward report; pass another {flag}")


def _is_report_file(path: Path) -> bool:
    # No report reaches 100 MB, so a larger file need not be read.
    data = path.read_bytes() if path.is_file() and path.stat().st_size < 10**8 else b""
    return data.startswith(_PAGE_SIGNATURE) or data.endswith(_PDF_SIGNATURE)
