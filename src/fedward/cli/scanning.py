"""`fedward scan`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedward.cli import model_options as flags

if TYPE_CHECKING:
    from fedward.core.records import Verdict


def scan(
    updates: Annotated[
        list[str], typer.Argument(metavar="UPDATE...", help="Checkpoints, or with --rounds, directories.")
    ],
    model: flags.ModelName,
    reference: Annotated[Path, typer.Option(metavar="FILE", help="The checkpoint that the updates started from.")],
    probes: flags.Probes = None,
    input_shape: flags.InputShape = None,
    input_range: flags.InputRange = None,
    task: flags.TaskName = None,
    rounds: Annotated[
        bool,
        typer.Option(
            "--rounds", help="Each UPDATE is one round's directory, with the reference and a file per client."
        ),
    ] = False,
    reply_format: flags.ReplyFormat = "state",
    overrides: flags.Overrides = None,
    passes: Annotated[int, typer.Option(min=1, max=99, help="Independent searches for each update.")] = 1,
    seed: Annotated[int | None, typer.Option(help="By default, it comes from the updates' contents.")] = None,
    out: Annotated[Path, typer.Option(help="The report's file, or a directory for it.")] = Path("scan-report.html"),
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list with one object for each file.")] = False,
) -> None:
    """Audit checkpoints for backdoors. Exits 0 if all are clean, 1 if any is suspect, 2 on a usage error."""
    options = flags.ModelOptions(model, probes, input_shape, input_range, overrides)
    settings: dict[str, Any] = options.get_guard_options() | {"task": task, "reply_format": reply_format}
    page = flags.resolve_report_path(out)

    from fedward.report import write_verdict_report
    from fedward.report.text import format_rows
    from fedward.scan import audit
    from fedward.scan.files import require_file

    with flags.adapt_library_output():
        first_reference = audit.list_round(updates[0], str(reference))[0] if rounds else require_file(reference)
        module, required = options.build_model(first_reference)
        settings |= {"required": required, "passes": passes, "seed": seed}
        if rounds:
            by_client = audit.scan_rounds(module, str(reference), updates, **settings)
        else:
            by_client = {str(v.client): [v] for v in audit.scan(module, reference, updates, **settings)}
    clients = [client for client, history in by_client.items() for _ in history]
    verdicts = [  # with indices into the file of probes, of which only a sample may have been used
        replace(
            verdict,
            reason=flags.name_flags(verdict.reason),
            probes=tuple(options.probe_rows[i] for i in verdict.probes if options.probe_rows),
            nearest_probes=tuple(options.probe_rows[i] for i in verdict.nearest_probes if options.probe_rows),
        )
        for history in by_client.values()
        for verdict in history
    ]
    if as_json:
        records = map(_serialize_verdict, verdicts, clients if rounds else [None] * len(verdicts))
        typer.echo(json.dumps(list(records), indent=2))
    else:
        typer.echo(format_rows(_tabulate_verdicts(verdicts)))
        if rounds:
            typer.echo("\n" + format_rows(_tabulate_clients(by_client)))
    typer.echo(f"Report: {write_verdict_report(verdicts, page, f'Scan against {reference.name}')}", err=True)
    raise typer.Exit(0 if all(verdict.accepted for verdict in verdicts) else 1)


def _serialize_verdict(verdict: "Verdict", client: str | None) -> dict[str, Any]:
    from fedward.guard.log import serialize_verdict

    record = serialize_verdict(verdict)
    keys = ("accepted", "score", "threshold", "target", "reason", "detector", "probes")
    fields = {key: record[key] for key in (*keys, "words", "direction", "forced_text", "nearest_probes")}
    pooled = {} if client is None else {"client": client, "evict": record["evict"]}
    return {"file": verdict.client, **fields, **pooled}


def _get_status(verdicts: Sequence["Verdict"]) -> str:
    scores = [verdict.score for verdict in verdicts if not verdict.accepted]
    return "clean" if not scores else "UNUSABLE" if set(scores) == {None} else "SUSPECT"


def _tabulate_verdicts(verdicts: Sequence["Verdict"]) -> Sequence[Sequence[str]]:
    rows = [("File", "Verdict", "Score", "Label", "Detector", "Reason")]
    for verdict in verdicts:
        score = "-" if verdict.score is None else f"{verdict.score:.1f}"
        label = "-" if verdict.target is None else str(verdict.target)
        probes = f" (probes moved most: {', '.join(map(str, verdict.probes))})" if verdict.probes else ""
        probes += f" (nearest probes: {', '.join(map(str, verdict.nearest_probes))})" * bool(verdict.nearest_probes)
        status, detector = _get_status([verdict]), verdict.detector or "-"
        rows.append((str(verdict.client), status, score, label, detector, verdict.reason + probes))
    return rows


def _tabulate_clients(by_client: Mapping[str, Sequence["Verdict"]]) -> Sequence[Sequence[str]]:
    rows = [("Client", "Verdict", "Rejected", "Evict")]
    for client, verdicts in by_client.items():
        rejected = f"{sum(not verdict.accepted for verdict in verdicts)} of {len(verdicts)}"
        rows.append((client, _get_status(verdicts), rejected, "yes" if any(v.evict for v in verdicts) else "no"))
    return rows
