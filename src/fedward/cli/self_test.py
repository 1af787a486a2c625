"""`fedward self-test`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from fedward.cli import model_options as flags
from fedward.cli.progress import show_progress
from fedward.core.errors import FedwardError
from fedward.core.registry import Registry

_EXIT_CODES = {"protected": 0, "weak": 1, "inconclusive": 3}


def run_guard_test(
    model: flags.ModelName,
    reference: Annotated[Path, typer.Option(metavar="FILE", help="The checkpoint of the current global model.")],
    probes: flags.Probes = None,
    input_shape: flags.InputShape = None,
    input_range: flags.InputRange = None,
    task: flags.TaskName = None,
    overrides: flags.Overrides = None,
    defence: Annotated[str | None, typer.Option(metavar="NAME", help="As for Guard. By default, contrast.")] = None,
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="The clients' inputs x, and labels y.")] = None,
    train: Annotated[
        str | None, typer.Option(metavar="MODULE:CALLABLE", help="The clients' train(state, inputs, labels).")
    ] = None,
    reply_format: flags.ReplyFormat = "state",
    rounds: Annotated[int, typer.Option(help="Rounds with attackers. More give narrower intervals.")] = 8,
    shard_size: Annotated[int, typer.Option(help="The mean number of examples of a client.")] = 256,
    seed: Annotated[int, typer.Option(help="Seeds the simulation.")] = 0,
    out: Annotated[Path, typer.Option(help="The report's file, or a directory for it.")] = Path("self-test.html"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Test a guard on your model. Exits 0 if it protects, 1 if it is weak, 2 on a usage error, 3 if inconclusive."""
    options = flags.ModelOptions(model, probes, input_shape, input_range, overrides)
    settings: dict[str, Any] = options.get_guard_options() | {"task": task, "reply_format": reply_format}
    settings |= {"rounds": rounds, "shard_size": shard_size, "seed": seed} | ({"defence": defence} if defence else {})
    out = flags.resolve_report_path(out)

    from fedward.scan.files import read_entries, require_file
    from fedward.scan.matching import match_state
    from fedward.scan.updates import RoundFiles
    from fedward.selftest.run import run_self_test

    with flags.adapt_library_output():
        settings |= _read_examples(options, data) if data else {}
        settings["train"] = train and Registry("training function", {}).load(train)
        module, required = options.build_model(reference := require_file(reference))
        module.load_state_dict(RoundFiles(module, reference, {}, required, False).read_reference(), strict=False)
        # Clients train what the checkpoint holds, which may be only a head or adapters.
        saved_keys = match_state(module, read_entries(reference), reference).keys()
        broadcast = {key: value for key, value in module.state_dict().items() if key in saved_keys}
        with show_progress() as progress:
            result = run_self_test(module, broadcast=broadcast, progress=progress, **settings)
    result = replace(result, advice=tuple(map(flags.name_flags, result.advice)))
    typer.echo(json.dumps(result.to_dict(), indent=2) if as_json else str(result))
    typer.echo(f"Report: {result.write_report(out)}", err=True)
    raise typer.Exit(_EXIT_CODES[result.outcome])


def _read_examples(options: flags.ModelOptions, path: Path) -> dict[str, Any]:
    from fedward.core.state_dicts import to_tensor
    from fedward.data.arrays import is_array
    from fedward.data.probes import select_inputs
    from fedward.scan.files import read_input_entries

    entries = read_input_entries(path)
    inputs, labels = options.convert_inputs(select_inputs(entries, path), path), entries.get("y", entries.get("Y"))
    # Ignoring labels under another name would silently replace them with predictions.
    if not is_array(labels) and any(key.lower().partition(".")[0] != "x" for key in entries):
        raise FedwardError(
            f"{path} has no numeric array 'y'; its keys are {list(entries)!r:.200}. "
            "Save inputs and class numbers with np.savez(path, x=..., y=...)"
        )
    return {"inputs": inputs, "labels": None if labels is None else to_tensor(labels)}
