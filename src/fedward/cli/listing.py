"""`fedward list`."""

import json
from typing import Annotated

import typer

from fedward.core.errors import FedwardError, format_suggestion


def list_names(
    kind: Annotated[str | None, typer.Argument(help="Only this category, such as presets or defences.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the built-in names. These are presets, defences, attacks, triggers, datasets and models."""
    from fedward.lab.config import settings
    from fedward.lab.experiment_file import PRESETS, get_preset_summary

    registries = {
        "defences": settings.LAB_DEFENCES["federated"],
        "peer-defences": settings.LAB_DEFENCES["peers"],
        "attacks": settings.ATTACKS,
        "triggers": settings.TRIGGERS,
        "datasets": settings.DATASETS,
        "models": settings.MODELS,
    }
    catalogue = {"presets": {name: get_preset_summary(name) for name in sorted(PRESETS)}}
    catalogue |= {k: {name: entry.summary for name, entry in r.entries.items()} for k, r in registries.items()}
    if kind is not None:
        if kind.lower() not in catalogue:
            raise FedwardError(f"cannot list {kind!r}; {format_suggestion(kind, catalogue)}")
        catalogue = {kind.lower(): catalogue[kind.lower()]}
    if as_json:
        typer.echo(json.dumps(catalogue, indent=2))
        return
    width = max(len(name) for names in catalogue.values() for name in names)
    for title, names in catalogue.items():
        typer.secho(title, bold=True)
        typer.echo("".join(f"  {name:{width}}  {summary}\n" for name, summary in names.items()))
