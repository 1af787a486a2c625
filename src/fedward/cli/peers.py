"""`fedward peer`: provision a group, and run its networked nodes."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from fedward.cli.experiments import OutOption, SetOption, get_default_directory
from fedward.core.errors import FedwardError
from fedward.defences import DEFAULT_PEER_DEFENCE

app = typer.Typer(
    help="Run or provision networked nodes for decentralized learning.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

DegreeOption = Annotated[int | None, typer.Option(help="How many neighbours each member has; by default 3.")]
DeadlineOption = Annotated[float | None, typer.Option(metavar="SECONDS", help="The nodes' timeout; by default 120.")]


@app.command("run")
def run_node(
    roster: Annotated[Path, typer.Option(metavar="FILE", help="The group's roster.")],
    key: Annotated[Path, typer.Option(metavar="FILE", help="This member's private key.")],
    model: Annotated[str, typer.Option(metavar="NAME_OR_MODULE:CALLABLE", help="The model factory.")],
    data: Annotated[Path, typer.Option(metavar="FILE", help="An .npz with inputs under x and labels under y.")],
    classes: Annotated[int | None, typer.Option(min=2, max=10**6, help="The group's class count.")] = None,
    start: Annotated[Path | None, typer.Option(metavar="FILE", help="The weights that all members start from.")] = None,
    test: Annotated[Path | None, typer.Option(metavar="FILE", help="Like --data; gives each round's accuracy.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Stop after the group's round of this number.")] = 50,
    epochs: Annotated[int, typer.Option(help="Local epochs per round.")] = 1,
    batch_size: Annotated[int, typer.Option(help="The batch size of local training.")] = 64,
    lr: Annotated[float, typer.Option(help="SGD's learning rate.")] = 0.05,
    momentum: Annotated[float, typer.Option(help="SGD's momentum, from zero in each round.")] = 0.0,
    defence: Annotated[str, typer.Option(help="From `fedward list peer-defences`.")] = DEFAULT_PEER_DEFENCE,
    readmit: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Undo an eviction. Repeatable.")] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST[:PORT]", help="By default, loopback only.")] = None,
    state: Annotated[Path | None, typer.Option(metavar="DIR", help="By default, GROUP/NAME beside the key.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or mps.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON for each round.")] = False,
) -> None:
    """Train as one member of a group. Run it again to resume."""
    from fedward.lab.config.settings import Training
    from fedward.network.keys import read_key
    from fedward.network.roster import parse_name, read_roster

    # Validate these before the slow import of torch.
    group, _ = read_roster(roster), read_key(key)
    config = Training(epochs=epochs, batch_size=batch_size, lr=lr, momentum=momentum, weight_decay=0)

    from fedward.core.serialization import write_tensors
    from fedward.lab.config.devices import select_device
    from fedward.lab.peer_training import PeerTrainer
    from fedward.network import Node

    stdout, torch_device = sys.stdout, select_device(device)
    with redirect_stdout(sys.stderr):  # the user's model may print
        trainer = PeerTrainer(model, data, test, classes, start, group.group)
        module = trainer.model.to(torch_device)
        probes, labels = trainer.sample_probes()
        with Node(
            module, roster=group, key=key, state=state, listen=listen, probes=probes, labels=labels, defence=defence
        ) as node:
            for name in {parse_name(name) for name in readmit or ()}:
                if name not in group.graph[node.name]:
                    raise FedwardError(f"cannot readmit {name!r}, which is not a neighbour of {node.name!r}")
                if name in node.guard.evicted:
                    node.guard.readmit(name)
                    node.save()
            resumed = f", and resumes after round {node.round}" if node.round else ""
            typer.echo(f"{node.name} listens on {node.address}{resumed}", err=True)
            while node.round < rounds:
                trainer.train_round(config, group.group, node.name, node.round)
                review = node.exchange()
                record = {
                    "round": review.round,
                    "accepted": review.accepted,
                    "rejected": {name: review.verdicts[name].reason for name in review.rejected},
                    "evicted": list(node.guard.evicted),
                    "missing": node.missing,
                    "silent": node.silent,
                    "accuracy": trainer.measure_accuracy(),
                }
                typer.echo(json.dumps(record) if as_json else _format_round(record), file=stdout)
            write_tensors(node.state_directory / "model.safetensors", module.state_dict())
    typer.echo(f"Saved in {node.state_directory}", err=True)


@app.command("init")
def init_group(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The output directory.")],
    members: Annotated[list[str], typer.Argument(metavar="NAME[=HOST:PORT]...", help="By default, on loopback.")],
    degree: DegreeOption = None,
    deadline: DeadlineOption = None,
) -> None:
    """Write a roster and every member's key. Where no one party may hold them all, use keygen and roster."""
    from fedward.network.founding import write_group

    addresses: dict[str, str | None] = {}
    for name, equals, address in (entry.partition("=") for entry in ",".join(members).split(",") if entry):
        if name in addresses:
            raise FedwardError(f"two members have the name {name!r}")
        addresses[name] = address if equals else None
    write_group(directory, addresses, degree=degree, deadline=deadline)
    typer.echo(f"Wrote roster.toml and {len(addresses)} keys in {directory}. Send each member the roster and its key.")


@app.command("keygen")
def generate_member_key(
    name: Annotated[str, typer.Argument(metavar="NAME", help="This member's name in the group.")],
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="Where the others reach it.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")] = Path(),
) -> None:
    """Make one member's private key and public roster entry."""
    from fedward.network.founding import write_member

    stem = out / write_member(out, name, address).name
    typer.echo(f"Keep {stem}.key private, and send {stem}.toml to whoever writes the roster.")


@app.command("roster")
def merge_entries(
    entries: Annotated[list[Path], typer.Argument(metavar="NAME.toml...", help="Members' entries from keygen.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path("roster.toml"),
    degree: DegreeOption = None,
    deadline: DeadlineOption = None,
) -> None:
    """Merge members' public entries into a roster."""
    from fedward.network.founding import write_roster
    from fedward.network.roster import read_roster_settings

    members = [member for path in entries for member in read_roster_settings(path)["member"]]
    write_roster(out, members, degree=degree, deadline=deadline)
    typer.echo(f"Wrote {out} with {len(members)} members. Send it to each of them.")


@app.command("check")
def check_roster(roster: Annotated[Path, typer.Argument(metavar="ROSTER", help="The file to check.")]) -> None:
    """Check a roster, and print its fingerprint and members."""
    from fedward.network.roster import read_roster

    group = read_roster(roster)
    typer.echo(f"Group {group.group}, deadline {group.deadline:g} s, fingerprint {group.fingerprint}")
    for name, member in sorted(group.members.items()):
        typer.echo(f"{name} at {member.address}: {', '.join(sorted(group.graph[name]))}")


@app.command("local")
def run_local_experiment(
    source: Annotated[str, typer.Argument(metavar="[EXPERIMENT]", help="A preset or TOML file.")] = "tiny-peers",
    out: OutOption = None,
    changes: SetOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list with one object for each node.")] = False,
) -> None:
    """Run an experiment on loopback, with one process per node."""
    from fedward.cli.progress import show_progress
    from fedward.lab.experiment_file import read_experiment

    experiment = read_experiment(source, changes or ())
    from fedward.lab.execution.identity import describe_run
    from fedward.lab.execution.local_group import check_runnable, run_local_group
    from fedward.lab.execution.workers import use_deterministic_mode

    with show_progress() as progress, use_deterministic_mode():
        check_runnable(experiment)
        identity = describe_run(experiment)["identity"]
        out = (out or get_default_directory(source, identity, "-local")).expanduser()
        results = run_local_group(experiment, identity, out, progress)
    typer.echo(json.dumps(results, indent=2) if as_json else _format_table(results))
    typer.echo(f"Saved in {out}", err=True)


def _format_round(record: dict[str, Any]) -> str:
    parts = [f"accepted {', '.join(record['accepted']) or 'none'}"]
    if record["accuracy"] is not None:
        parts.insert(0, f"accuracy {record['accuracy']:.1%}")
    for key, label in (("rejected", "rejected"), ("missing", "no model from"), ("silent", "no answer from")):
        parts += [f"{label} {name} ({reason})" for name, reason in record[key].items()]
    return f"round {record['round']}: {'; '.join(parts)}"


def _format_table(results: list[dict[str, Any]]) -> str:
    from fedward.report.text import format_rows

    rows = [["Node", "Role", "Accuracy", "Attack success rate", "Neighbours", "Evicted"]]
    for result in results:
        rates = ("-" if result[key] is None else f"{result[key]:.1%}" for key in ("accuracy", "backdoor_accuracy"))
        names = (", ".join(result[key]) or "-" for key in ("neighbours", "evicted"))
        rows.append([result["node"], result["role"], *rates, *names])
    return format_rows(rows)
