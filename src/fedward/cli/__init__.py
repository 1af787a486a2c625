"""The command line. Each command imports what it needs when it runs, so starting up needs no torch."""

import sys
from typing import Annotated

import typer

from fedward.cli import experiments, listing, peers, recovery, reporting, scanning, self_test
from fedward.core.errors import FedwardError

app = typer.Typer(
    help="Fedward keeps backdoors out of models trained by many parties.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(experiments.demo)
app.command()(experiments.run)
app.command()(experiments.compare)
app.command()(experiments.sweep)
app.command()(reporting.report)
app.command()(scanning.scan)
app.command("self-test")(self_test.run_guard_test)
app.command()(recovery.trace)
app.command()(recovery.repair)
app.add_typer(peers.app, name="peer")
app.command("list")(listing.list_names)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"fedward {version('fedward')}")
        raise typer.Exit


@app.callback()
def _accept_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="fedward")
    except (FedwardError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
