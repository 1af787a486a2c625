"""Runs an experiment as real nodes on this machine: a process each, with TLS between them on loopback."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedward.core.errors import FedwardError
from fedward.core.files import write_atomically
from fedward.core.serialization import pack_tree, read_tensors, unpack_tree, write_tensors
from fedward.defences.base import Defence
from fedward.lab.config.settings import Experiment
from fedward.lab.execution.jobs import Progress
from fedward.lab.simulation.context import ExperimentContext, get_context
from fedward.lab.simulation.oracle import Oracle
from fedward.lab.simulation.tasks import evaluate_model, pretrain_model, train_client
from fedward.network import Node
from fedward.network.founding import write_group
from fedward.network.store import read_last_signed_round

MAX_PROCESSES = 32

_ROUND_TIMEOUT = 600  # seconds; long, because all nodes share this machine's cores
_POLL_SECONDS = 0.25
_RESULT_FILE = "outcome.safetensors"


def run_local_group(experiment: Experiment, identity: str, directory: Path, progress: Progress) -> list[dict[str, Any]]:
    """Run the nodes, and return each one's result. With the same experiment in `directory`, the nodes resume."""
    nodes = range(experiment.clients.count)
    _prepare_directory(experiment, identity, directory)
    with ExitStack() as stack:
        processes = [_start_node(directory, node, stack) for node in nodes]
        reported_round = None
        while True:
            codes = [process.poll() for process in processes]
            if failed := [node for node in nodes if codes[node]]:
                log = directory / str(failed[0]) / "output.log"
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise FedwardError(f"node {failed[0]} stopped with code {codes[failed[0]]}; see {log}. {last_line}")
            if (done := min(read_last_signed_round(directory / str(node)) for node in nodes)) != reported_round:
                progress(f"{len(nodes)} nodes", reported_round := done, experiment.rounds)
            if None not in codes:
                return _collect_results(get_context(experiment), directory)
            time.sleep(_POLL_SECONDS)


def check_runnable(experiment: Experiment) -> None:
    if experiment.mode != "peers":
        raise FedwardError("this experiment has a server; choose one with mode = 'peers', such as tiny-peers")
    if experiment.clients.count > MAX_PROCESSES:
        raise FedwardError(f"clients.count is {experiment.clients.count}, over the limit of {MAX_PROCESSES} processes")
    attack = experiment.attack
    simulated = {
        "graph.loss": experiment.graph.loss,
        "graph.absence": experiment.graph.absence,
        "attack.equivocates": attack.equivocates,
        "attack.lies": attack.lies and "lies" in attack.model_fields_set,
        "the oracle": any(isinstance(defence, Oracle) for defence in get_context(experiment).defences),
    }
    for feature, is_set in simulated.items():
        if is_set:
            raise FedwardError(f"{feature} works only in the simulator; leave it out, or use `fedward run`")


def _prepare_directory(experiment: Experiment, identity: str, directory: Path) -> None:
    manifest, graph = directory / "group.json", get_context(experiment).graph
    assert graph is not None
    if manifest.exists():
        if json.loads(manifest.read_text())["identity"] != identity:
            raise FedwardError(f"{directory} holds another experiment; choose another --out")
    elif directory.exists() and any(directory.iterdir()):
        raise FedwardError(f"{directory} is not empty; choose another --out")
    write_atomically(manifest, json.dumps({"identity": identity, "settings": experiment.model_dump(mode="json")}))
    if not (directory / "start.safetensors").exists():
        write_tensors(directory / "start.safetensors", pretrain_model(experiment))
    if not (directory / "roster.toml").exists():
        links = {str(node): [str(other) for other in sorted(graph[node])] for node in sorted(graph)}
        write_group(directory, list(links), links=links, deadline=_ROUND_TIMEOUT)


def _start_node(directory: Path, node: int, stack: ExitStack) -> "subprocess.Popen[bytes]":
    (directory / str(node)).mkdir(0o700, exist_ok=True)
    with (directory / str(node) / "output.log").open("wb") as log:
        # -P: a file in the working directory must not shadow a library.
        command = [sys.executable, "-P", "-m", __name__, str(directory), str(node)]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment)
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process


def _run_node(directory: Path, number: int) -> None:
    experiment = Experiment.model_validate(json.loads((directory / "group.json").read_text())["settings"])
    context = get_context(experiment)
    model = context.make_model(read_tensors(directory / "start.safetensors"))
    roster, key, state = directory / "roster.toml", directory / f"{number}.key", directory / str(number)
    # As in the simulator, an attacker scans like any node, but no defence alters its model.
    defences = [d for d in context.defences if number not in context.attackers or type(d).prepare is Defence.prepare]
    options = {"defence": defences or "none", **context.get_peer_guard_options(number)}
    with Node(model, roster=roster, key=key, state=state, **options) as node:
        while node.round < experiment.rounds:
            trained, node.memory = train_client(experiment, node.round + 1, number, model.state_dict(), node.memory)
            model.load_state_dict(trained)
            node.exchange()
            if context.is_poisoning(number, node.round) and not experiment.attack.mixes:
                model.load_state_dict(trained)
                node.save()
    outcome = {"model": model.state_dict(), "evicted": list(node.guard.evicted), "memory": node.memory}
    write_tensors(node.state_directory / _RESULT_FILE, pack_tree(outcome))


def _collect_results(context: ExperimentContext, directory: Path) -> list[dict[str, Any]]:
    assert context.graph is not None
    outcomes = [
        unpack_tree(read_tensors(directory / str(node) / _RESULT_FILE), context.device)
        for node in sorted(context.graph)
    ]
    memories = [outcomes[attacker]["memory"].get("attack", {}) for attacker in context.attackers]
    results = []
    for node, outcome in enumerate(outcomes):
        metrics = evaluate_model(context.experiment, outcome["model"], memories)
        results.append(
            {
                "node": str(node),
                "role": context.get_role(node),
                "neighbours": [str(other) for other in sorted(context.graph[node])],
                "evicted": [] if node in context.attackers else sorted(outcome["evicted"], key=int),
                **{key: metrics[key] for key in ("accuracy", "backdoor_accuracy")},
            }
        )
    return results


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes, even if it was killed
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _run_node(Path(sys.argv[1]), int(sys.argv[2]))
