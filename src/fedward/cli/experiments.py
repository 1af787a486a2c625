"""`fedward demo`, `run`, `compare` and `sweep`."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedward.core.errors import FedwardError

if TYPE_CHECKING:
    from fedward.lab.config.settings import Experiment

Source = Annotated[str, typer.Argument(metavar="EXPERIMENT", help="A preset's name or a TOML file.")]
OutOption = Annotated[Path | None, typer.Option(help="The directory to write to; by default, one under runs/.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print a JSON list with one object for each run.")]
Defences = Annotated[str | None, typer.Option(help="Names with commas between them; a+b chains two.")]
Seeds = Annotated[int, typer.Option(min=1, help="How many seeds, counted from the experiment's.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler whose workers do the work.")]

_DEMO_DEFENCES = {"demo": "indicator,contrast", "demo-peers": "argus,contrast"}
_DEMO_TRIGGERS = ["pixel", "warp"]  # a patch, and one that no trigger search can express
_DEMO_LEGEND = """\
Attackers train a backdoor into a Fashion-MNIST classifier. Attack success rate
is the fraction of triggered test images that get their target label; lower is
better. The controls are none (no defence) and oracle (drops exactly the
poisoned updates)."""


def demo(
    decentralized: Annotated[bool, typer.Option("--decentralized", help="Peers instead of a server.")] = False,
    out: OutOption = None,
    changes: SetOption = None,
    as_json: AsJson = False,
) -> None:
    """Show attacks with and without defences. It runs offline, on the bundled sample."""
    preset = "demo-peers" if decentralized else "demo"
    experiment = _read_experiment(preset, changes)
    is_customised = any(change.startswith(("attack.name", "attack.trigger", "trigger")) for change in changes or ())
    factors = {} if decentralized or is_customised else {"attack.trigger": _DEMO_TRIGGERS}
    typer.echo(_DEMO_LEGEND, err=True)
    _run_study(preset, experiment, out, as_json, experiment.defence.name or _DEMO_DEFENCES[preset], vary=factors)


def run(
    source: Source,
    out: OutOption = None,
    changes: SetOption = None,
    as_json: AsJson = False,
    scheduler: Scheduler = None,
) -> None:
    """Run one experiment. With the same one in --out, resume it, or print it again."""
    from fedward.cli.progress import show_progress

    experiment = _read_experiment(source, changes)
    from fedward.lab.execution.identity import describe_run
    from fedward.lab.study import run_experiment

    with show_progress() as progress:
        # By identity, so that an edited plug-in or input gets a directory of its own.
        out = out or get_default_directory(source, describe_run(experiment)["identity"])
        result = run_experiment(experiment, out, progress, scheduler=scheduler)
    _print_results([result], out, as_json)


def compare(
    source: Source,
    defences: Defences = None,
    seeds: Seeds = 1,
    out: OutOption = None,
    changes: SetOption = None,
    as_json: AsJson = False,
    scheduler: Scheduler = None,
) -> None:
    """Compare defences. They and the controls none and oracle start from one checkpoint."""
    _run_study(source, _read_experiment(source, changes), out, as_json, defences, seeds=seeds, scheduler=scheduler)


def sweep(
    source: Source,
    vary: Annotated[list[str], typer.Option(metavar="KEY=V1,V2", help="A setting and its values. Repeatable.")],
    grid: Annotated[bool, typer.Option("--grid", help="Every combination, not one factor at a time.")] = False,
    defences: Defences = None,
    seeds: Seeds = 1,
    out: OutOption = None,
    changes: SetOption = None,
    as_json: AsJson = False,
    scheduler: Scheduler = None,
) -> None:
    """Vary settings, beside the controls none and oracle."""
    from fedward.lab.experiment_file import parse_factors

    experiment, factors = _read_experiment(source, changes), parse_factors(vary)
    for key, values in factors.items():
        for value in values:
            experiment.with_overrides({key: value})  # an invalid value raises before torch is imported
    _run_study(source, experiment, out, as_json, defences, seeds=seeds, vary=factors, grid=grid, scheduler=scheduler)


def _read_experiment(source: str, changes: Sequence[str] | None) -> "Experiment":
    from fedward.lab.experiment_file import read_experiment

    return read_experiment(source, changes or ())


def _run_study(
    source: str, experiment: "Experiment", out: Path | None, as_json: bool, defences: str | None, **options: Any
) -> None:
    from fedward.cli.progress import show_progress

    names = [name.strip() for name in (defences or "").split(",") if name.strip()]
    if defences is not None and not names:
        raise FedwardError("--defences is empty; `fedward list defences` shows the names")
    names = [experiment.with_overrides({"defence.name": name}).defence_name for name in names]
    from fedward.lab.study import run_study
    from fedward.report import write_report, write_tables

    shared = experiment.with_overrides({"seed": None, "defence": None, "defences": None})
    settings = shared.model_dump_json(exclude_defaults=True, exclude={"workers", "device"})
    out = out or get_default_directory(source, hashlib.sha256(settings.encode()).hexdigest(), "-study")
    with show_progress() as progress:
        results = run_study(experiment, out, defences=names, progress=progress, **options)
    _print_results(results, out, as_json)
    write_tables(out)
    typer.echo(f"Report: {write_report(out)}", err=True)
    if failed := [result for result in results if result["error"]]:
        typer.echo(f"{len(failed)} of {len(results)} runs failed. The first: {failed[0]['error']}", err=True)
        raise typer.Exit(1)


def get_default_directory(source: str, digest: str, suffix: str = "") -> Path:
    return Path("runs", f"{Path(source).stem}{suffix}-{digest[:8]}")


def _print_results(results: list[dict[str, Any]], out: Path, as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(results, indent=2))
    else:
        from fedward.cli.table import print_table

        print_table(results)
    typer.echo(f"Saved in {out}", err=True)
