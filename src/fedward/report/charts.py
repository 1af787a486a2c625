"""Draws the charts. On a page, titles and legends are HTML, so that they wrap; a PDF file includes them."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedward.report.text import escape_control_characters

MAX_POINTS = 500  # for each series
MAX_TICKS = 12
_ATTACK_COLOUR, _THRESHOLD_COLOUR = "#fbe6e2", "#1c2430"
_STYLE = ["default", "fedward.report.templates.charts"]


class Series(NamedTuple):
    label: str
    colour: str
    values: Mapping[Any, Sequence[float]]  # for each x, one y per seed or per verdict


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    legend: Sequence[tuple[str, str]]  # labels and colours
    draw: Callable[[Axes], None]

    def render(self, file_format: Literal["svg", "pdf"]) -> bytes:
        is_standalone = file_format == "pdf"
        metadata = {"CreationDate" if is_standalone else "Date": None}
        with matplotlib.style.context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser has its own fonts
            figure, stream = Figure(), io.BytesIO()
            axes = figure.add_subplot(xlabel=escape_control_characters(self.x_label, 60))
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
            self.draw(axes)
            if is_standalone:
                labels = [escape_control_characters(label, 60) for label, _ in self.legend]
                axes.legend([Patch(color=colour) for _, colour in self.legend], labels, loc=(1.02, 0))
                axes.set_title(escape_control_characters(self.title, 60))
                figure.set_layout_engine("none")  # the file grows to fit the legend instead
            figure.savefig(
                stream, format=file_format, metadata=metadata, bbox_inches="tight" if is_standalone else None
            )
        return stream.getvalue()


def build_rate_chart(
    title: str, x_label: str, series: Sequence[Series], attack_rounds: range = range(0), ticks: Sequence[str] = ()
) -> Chart | None:
    """Plot the mean rate at each integer x, in a band from minimum to maximum. `ticks` labels x = 0, 1, …"""
    series = [line for line in series if line.values]

    def draw(axes: Axes) -> None:
        for _, colour, values in series:
            xs = _subsample(sorted(values), MAX_POINTS)
            low, mean, high = ([reduce(values[x]) for x in xs] for reduce in (np.min, np.mean, np.max))
            axes.plot(xs, mean, color=colour, marker="o" if len(xs) <= 20 else "")
            axes.fill_between(xs, low, high, color=colour, alpha=0.15, linewidth=0)
        if attack_rounds:
            axes.axvspan(attack_rounds[0] - 0.5, attack_rounds[-1] + 0.5, fc=_ATTACK_COLOUR, alpha=0.6, zorder=0)
        _format_rate_axis(axes)
        if ticks:
            positions = _subsample(range(len(ticks)), MAX_TICKS)
            labels = [escape_control_characters(ticks[position], 24) for position in positions]
            rotation: Any = {"rotation": 25, "ha": "right"} if len(labels) * max(map(len, labels)) > 40 else {}
            axes.set_xticks(positions, labels, **rotation)
            axes.figure.set_layout_engine("constrained")  # type: ignore[union-attr]

    legend = [line[:2] for line in series] + ([("attack on", _ATTACK_COLOUR)] if attack_rounds else [])
    return Chart(title, x_label, legend, draw) if series else None


def build_roc_chart(defences: Sequence[tuple[str, str, Sequence[Any], Sequence[np.ndarray] | None]]) -> Chart | None:
    """Plot each defence, given as its label, colour, operating point (FPR, TPR) and optional ROC curve."""
    defences = [defence for defence in defences if None not in defence[2]]

    def draw(axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], color="#c5ccd6", linestyle=":", linewidth=1)
        for _, colour, point, curve in defences:
            axes.plot(*(_subsample(rates, MAX_POINTS) for rates in curve or ()), color=colour, linewidth=1.2)
            axes.plot(*point, "o", color=colour, markersize=8, markeredgecolor="white", zorder=3)
        _format_rate_axis(axes)
        axes.set(ylabel="true positive rate", xticks=np.linspace(0, 1, 6))
        axes.xaxis.set_major_formatter(PercentFormatter(1))

    return Chart("ROC", "false positive rate", [defence[:2] for defence in defences], draw) if defences else None


def build_score_chart(title: str, series: Sequence[Series], thresholds: Mapping[int, Sequence[float]]) -> Chart | None:
    """Plot each value against its round, with each round's median threshold."""
    series = [group for group in series if group.values]

    def draw(axes: Axes) -> None:
        magnitudes = []
        for _, colour, values in series:
            # Subsampling in order of value keeps both extremes and the distribution between them.
            ys, xs = zip(*_subsample(sorted((y, x) for x in values for y in values[x]), MAX_POINTS), strict=True)
            axes.plot(xs, _clip_values(ys), "o", color=colour, alpha=0.7, markeredgewidth=0, rasterized=True)
            magnitudes += [abs(y) for y in _clip_values(ys) if y]
        rounds = _subsample(sorted(thresholds), MAX_POINTS)
        medians = np.repeat([np.median(_clip_values(thresholds[number])) for number in rounds], 2)
        axes.plot([number + half for number in rounds for half in (-0.5, 0.5)], medians, c=_THRESHOLD_COLOUR, lw=1)
        if magnitudes and max(magnitudes) > 100 * (median := max(float(np.median(magnitudes)), 1e-12)):
            axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(median)))
            axes.autoscale_view()
        axes.yaxis.set_major_formatter("{x:g}")

    legend = [group[:2] for group in series] + ([("threshold", _THRESHOLD_COLOUR)] if thresholds else [])
    return Chart(title, "round", legend, draw) if series else None


def _format_rate_axis(axes: Axes) -> None:
    axes.set(ylim=(-0.04, 1.04), yticks=np.linspace(0, 1, 5))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _subsample(items: Any, max_count: int) -> list[Any]:
    """Return at most `max_count` evenly spaced items, including the first and the last."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)]


def _clip_values(values: Sequence[float]) -> np.ndarray:
    """Matplotlib's axis limits overflow near the largest float, which a malicious update can score."""
    return np.clip(values, -1e30, 1e30)
