"""`fedward trace` and `fedward repair`."""

import io
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedward.cli.model_options import InputRange, ModelOptions, Overrides, TaskName, adapt_library_output
from fedward.cli.progress import show_progress
from fedward.core.errors import FedwardError
from fedward.core.files import write_atomically

if TYPE_CHECKING:
    from fedward.core.records import ClientId
    from fedward.recovery.trace import Attribution

Directory = Annotated[Path, typer.Argument(metavar="DIR", help="A guard's history_directory.")]
OptionalModel = Annotated[
    str | None, typer.Option(metavar="NAME_OR_MODULE:CALLABLE", help="Only where the history has no architecture.")
]
OptionalProbes = Annotated[Path | None, typer.Option(metavar="FILE", help="Clean inputs; by default, the guard's.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print a JSON list with one object for each client.")]

_LISTED_CLIENTS, _LISTED_ROUNDS = 10, 5
_TORCH_SUFFIXES = (".pt", ".pth", ".bin")


def trace(
    directory: Directory,
    inputs: Annotated[Path, typer.Option(metavar="FILE", help="A few inputs that the model gets wrong, under x.")],
    model: OptionalModel = None,
    probes: OptionalProbes = None,
    input_range: InputRange = None,
    task: TaskName = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Find who caused wrong predictions. It ranks the clients and rounds behind the latest model's outputs."""
    from fedward.recovery.trace import trace_inputs

    with adapt_library_output(), show_progress() as on_progress:
        options = _HistoryOptions(directory, model, input_range, overrides)
        arguments = options.get_arguments(probes, task)
        result = trace_inputs(directory, options.read_inputs(inputs), on_progress=on_progress, **arguments)
    if as_json:
        typer.echo(json.dumps(list(map(_serialize_attribution, result.clients)), indent=2))
    else:
        if result.labels:
            typer.echo(f"Predicted labels: {', '.join(map(str, result.labels))}\n")
        _print_attributions(result.clients)
    if result.note:
        typer.echo(f"Note: {result.note}", err=True)


def repair(
    directory: Directory,
    remove: Annotated[list[str], typer.Option(metavar="CLIENT", help="A client's id. Repeatable.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new .safetensors, .pt, .pth or .bin file.")],
    model: OptionalModel = None,
    probes: OptionalProbes = None,
    input_range: InputRange = None,
    task: TaskName = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Write the latest model without some clients. Exits 1 if their replies are older than the history."""
    if os.path.lexists(out := out.expanduser()):
        raise FedwardError(f"{out} exists, and repair overwrites no file; pass another --out")
    if directory.expanduser().resolve() in out.resolve().parents[1:]:
        raise FedwardError(f"{out} is among the rounds of the history; pass another --out")
    if out.suffix.lower() not in ("", ".safetensors", *_TORCH_SUFFIXES):
        raise FedwardError(f"--out must end in .safetensors, {', '.join(_TORCH_SUFFIXES)}; got {out.name!r}")

    import torch

    from fedward.core.serialization import encode_tensors
    from fedward.recovery.repair import repair_model
    from fedward.report.text import escape_control_characters

    with adapt_library_output():
        options = _HistoryOptions(directory, model, input_range, overrides)
        result = repair_model(directory, list(map(options.find_client, remove)), **options.get_arguments(probes, task))
    content = io.BytesIO()
    if out.suffix.lower() in _TORCH_SUFFIXES:
        torch.save(result.state, content)
    else:
        content.write(encode_tensors(result.state))
    write_atomically(out, content.getvalue(), private=True)
    if as_json:
        records = [asdict(removal) | {"round": result.round, "out": str(out)} for removal in result.removals]
        typer.echo(json.dumps(records, indent=2))
    else:
        typer.echo(f"Wrote {out}, from the model of round {result.round}:")
        for removal in result.removals:
            typer.echo(f"  {escape_control_characters(removal.message, 1000)}")
    raise typer.Exit(0 if all(removal.is_complete for removal in result.removals) else 1)


class _HistoryOptions(ModelOptions):
    """The model options, with the probes or the input shape of a history."""

    def __init__(self, directory: Path, model: str | None, bounds: str | None, overrides: list[str] | None) -> None:
        from fedward.recovery.description import read_inputs, read_rounds

        super().__init__(model or "", None, None, bounds, overrides)
        self._history, self._description, self._entries = read_rounds(directory)
        inputs = read_inputs(self._description)
        self.probes, self.input_shape = inputs.probes, inputs.shape
        self._has_parts = isinstance(inputs.probes, dict | tuple)

    def find_client(self, text: str) -> "ClientId":
        """Return the id that is spelt `text`, which may be an int."""
        matches = {reply.client for entry in self._entries for reply in entry.replies if str(reply.client) == text}
        if len(matches) > 1:
            raise FedwardError(f"both {text} and {text!r} are ids in the history; use fedward.repair_model")
        return matches.pop() if matches else text

    def read_inputs(self, path: Path) -> Any:
        """Return all of a file's inputs, in the form of the probes."""
        from fedward.data.probes import select_inputs
        from fedward.scan.files import read_input_entries

        return self._match_probes(select_inputs(read_input_entries(path), path, has_parts=self._has_parts), path)

    def get_arguments(self, probes_path: Path | None, task: str | None) -> dict[str, Any]:
        """Return the keyword arguments that `trace_inputs` and `repair_model` share."""
        from fedward.scan.files import read_probes

        module = probes = None
        if probes_path is not None:
            probes = self._match_probes(read_probes(probes_path, has_parts=self._has_parts)[0], probes_path)
        if self.probes is None and self.input_shape is None:
            self.probes = probes
        if self._name and (self.probes is not None or self.input_shape):  # otherwise the library asks for probes
            module, random_keys = self.build_model(self._history.get_model_path(self._entries[-1]))
            own, stored = module.state_dict(keep_vars=True), [*self._description["keys"].values()]
            known = {id(own[key]) for key in (*stored, *self._description["tensors"]) if key in own}
            if missing := [key for key in random_keys if id(own[key]) not in known]:
                raise FedwardError(f"{missing[0]!r} is random in --model and not in the history; have it loaded there")
        return {"model": module, "task": task, "probes": probes}

    def _match_probes(self, batch: Any, path: Path) -> Any:
        """A dict's parts go by name, and a tuple's in order. A single input gets a batch axis."""
        if self._has_parts:
            return tuple(batch.values()) if isinstance(batch, dict) and isinstance(self.probes, tuple) else batch
        batch = self.convert_inputs(batch, path)
        return batch[None] if self.input_shape and getattr(batch, "shape", None) == self.input_shape else batch


def _serialize_attribution(attribution: "Attribution") -> dict[str, Any]:
    rounds = [{"round": number, "score": score} for number, score in attribution.rounds.items()]
    return {"client": attribution.client, "score": attribution.score, "rounds": rounds}


def _print_attributions(attributions: Sequence["Attribution"]) -> None:
    from fedward.report.text import format_rows

    rows = [("Rank", "Client", "Score", "Replies", "Rounds with the highest scores")]
    for rank, each in enumerate(attributions[:_LISTED_CLIENTS], 1):
        rounds = ", ".join(f"{number} ({score:.3g})" for number, score in list(each.rounds.items())[:_LISTED_ROUNDS])
        rows.append((str(rank), str(each.client), f"{each.score:.3g}", str(len(each.rounds)), rounds))
    typer.echo(format_rows(rows))
    if len(attributions) > _LISTED_CLIENTS:
        typer.echo(f"These are {_LISTED_CLIENTS} of {len(attributions):,} clients; --json lists all.")
