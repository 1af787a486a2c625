"""Arranges pooled results as attack × defence matrices, with the names that papers use."""

from collections.abc import Sequence

from fedward.results.pooling import PooledResult, format_variant, get_metric_titles
from fedward.results.summary import group_pairs

Cells = list[list[str]]

_METRICS = {
    "Attack success rate / main-task {metric}, in percent": ("backdoor_accuracy", "accuracy"),
    "True positive rate / false positive rate, in percent": ("poisoned", "honest"),
}
# Any other built-in name only needs a capital letter.
_ACRONYMS = "3DFed A3FL AlignIns BaDFL DBA DeepSight FLAME FLTrust FoolsGold IBA MARS Multi-Krum P2PCD PGD RFLBAT RLR"
_DISPLAY_NAMES = {name.lower(): name for name in _ACRONYMS.split()} | {"edge": "Edge-case"}


def get_display_name(name: str) -> str:
    """Return "Multi-Krum + FLAME" for "multi-krum+flame". A plug-in's `module:object` is kept."""
    return " + ".join(part if ":" in part else _DISPLAY_NAMES.get(part, part.capitalize()) for part in name.split("+"))


def format_metric_name(rows: Sequence[PooledResult]) -> str:
    """Return the name of the main-task metric, as it is written inside a sentence."""
    return get_metric_titles(rows)["accuracy"].replace("Accuracy", "accuracy").replace("Next", "next")


def format_matrices(rows: Sequence[PooledResult]) -> dict[str, Cells]:
    """Return each matrix by its caption, with a row for each attack scenario and a column for each defence."""
    defences = list(dict.fromkeys(row.defence for row in rows))
    scenarios = group_pairs((_describe_scenario(row), row) for row in rows)
    names = ["No defence" if name == "none" else get_display_name(name) for name in defences]
    matrices = {}
    for caption, keys in _METRICS.items():
        cells = [["Attack", "Trigger", "Setting", *names, "Note"]]
        for labels, members in scenarios.items():
            metrics = {row.defence: " / ".join(_format_percent(row.compute_metric(k)) for k in keys) for row in members}
            notes = group_pairs((row.note, get_display_name(row.defence)) for row in members if row.note)
            note = "; ".join(f"{text} ({', '.join(dict.fromkeys(affected))})" for text, affected in notes.items())
            cells.append([*labels, *(metrics.get(defence, "–") for defence in defences), note])
        filled_columns = (column for column in zip(*cells, strict=True) if any(column[1:]))
        matrices[caption.format(metric=format_metric_name(rows))] = list(map(list, zip(*filled_columns, strict=True)))
    return matrices


def _describe_scenario(row: PooledResult) -> tuple[str, str, str]:
    attack = row.all_runs[0]["run"].manifest["settings"]["attack"]
    other_settings = {key: value for key, value in row.variant.items() if key not in ("attack.name", "attack.trigger")}
    name, trigger = ("No attack", "") if attack["name"] == "none" else (attack["name"], attack["trigger"])
    return get_display_name(name), get_display_name(trigger), format_variant(other_settings)


def _format_percent(rate: float | None) -> str:
    return "–" if rate is None else f"{100 * rate:.1f}"
