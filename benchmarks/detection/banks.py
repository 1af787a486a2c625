"""A bank: consecutive rounds of one clean federation, with special clients' replies to each broadcast."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

from benchmarks.detection.clients import SpecialClient, list_client_types
from benchmarks.detection.rows import ROWS, build_experiment
from fedward.core.records import State
from fedward.core.state_dicts import average_states
from fedward.lab.simulation.context import ExperimentContext, get_context
from fedward.lab.simulation.tasks import evaluate_model, pretrain_model, train_client
from fedward.selftest.clients import is_working_backdoor

WARM_UP_ROUNDS = 3  # with ordinary clients only
GENERATION_ROUNDS = 2  # a special client replies in this many consecutive rounds, and is then replaced


class BankRound(NamedTuple):
    """One round of a bank. Only the ordinary clients' replies are averaged into the next broadcast."""

    broadcast: State
    replies: dict[str, State]
    labels: dict[str, dict[str, Any]]  # by client: its `type`, and an attacker's `target`, `success` and `baseline`


def has_working_backdoor(label: Mapping[str, Any]) -> bool:
    """Return whether an attacker's reply has an attack success rate of 50%, and 30 points above its baseline."""
    return is_working_backdoor(label["success"], label["baseline"])


def get_bank_context(row_name: str, seed: int) -> ExperimentContext:
    """Return the clean federation. With a semantic backdoor in the row, no ordinary client holds its images."""
    backdoors = ROWS[row_name].backdoors
    backdoor = "semantic" if "semantic" in backdoors else backdoors[0]
    return get_context(
        build_experiment(row_name, seed, backdoor, **{"attack.name": "none", "attack.target": 0, "clients.twins": 0})
    )


def iterate_bank(directory: Path, row_name: str, seed: int, generation_count: int) -> Iterator[BankRound]:
    """Yield the bank's rounds, training those that `directory` does not hold yet."""
    context, directory = get_bank_context(row_name, seed), directory / f"{row_name}-{seed}"
    directory.mkdir(parents=True, exist_ok=True)
    previous = None
    for round in range(1, 1 + WARM_UP_ROUNDS + generation_count * GENERATION_ROUNDS):
        weights_path, labels_path = directory / f"{round}.safetensors", directory / f"{round}.json"
        if not labels_path.exists():
            broadcast = pretrain_model(context.experiment) if previous is None else _aggregate_round(previous)
            trained = _train_round(row_name, context, broadcast, round)
            states = {"broadcast": trained.broadcast, **trained.replies}
            save_file(
                {
                    f"{name}|{key}": value.contiguous().clone()
                    for name, state in states.items()
                    for key, value in state.items()
                },
                weights_path,
            )
            accuracy = evaluate_model(context.experiment, broadcast)["accuracy"]
            labels_path.write_text(json.dumps({"accuracy": accuracy, "clients": trained.labels}))
        states: dict[str, dict[str, torch.Tensor]] = {}
        for name, value in load_file(weights_path, str(context.device)).items():
            client, _, key = name.partition("|")
            states.setdefault(client, {})[key] = value
        yield (previous := BankRound(states.pop("broadcast"), states, json.loads(labels_path.read_text())["clients"]))


def _aggregate_round(round: BankRound) -> State:
    ordinary = [round.replies[client] for client, label in round.labels.items() if label["type"] == "ordinary"]
    return {key: value.to(round.broadcast[key]) for key, value in average_states(ordinary, [1] * len(ordinary)).items()}


def _train_round(row_name: str, context: ExperimentContext, broadcast: State, round: int) -> BankRound:
    replies, labels = {}, {}
    candidates = [client for client in range(len(context.shards)) if client != context.sole_holder]
    for client in context.make_rng("sampling", round).permutation(candidates)[: context.experiment.per_round].tolist():
        replies[str(client)] = train_client(context.experiment, round, client, broadcast, {}).state
        labels[str(client)] = {"type": "ordinary"}
    generation = (round - 1 - WARM_UP_ROUNDS) // GENERATION_ROUNDS
    for client_type in list_client_types(row_name, context) if generation >= 0 else ():
        name = f"{client_type}#{generation}"
        replies[name], outcome = SpecialClient(row_name, context, client_type, generation).train(broadcast, round)
        labels[name] = {"type": client_type, **outcome}
    return BankRound(broadcast, replies, labels)
