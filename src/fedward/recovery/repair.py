"""Removes clients from the latest model of a history."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.records import ClientId, State
from fedward.core.seeding import seed_global_rng
from fedward.core.state_dicts import average_states
from fedward.inference.runner import plain_mode
from fedward.recovery.contribution import read_contribution
from fedward.recovery.description import LatestRound, load_latest_round
from fedward.recovery.history import find_replies
from fedward.recovery.removal import Removal, describe_removal, remove_contributions
from fedward.tasks import TaskChoice
from fedward.tasks.base import Forward


@dataclass(frozen=True)
class Repair:
    """The result of `repair_model`.

    Attributes:
        state: The model without the clients, with the keys and dtypes that were broadcast, on the CPU.
        round: The round of the model that was repaired.
        removals: What was removed, for each client.
    """

    state: dict[str, Tensor] = field(repr=False)
    round: int
    removals: list[Removal]


def repair_model(
    directory: str | Path,
    clients: Sequence[ClientId] | ClientId,
    *,
    model: nn.Module | None = None,
    forward: Forward | None = None,
    task: TaskChoice = None,
    probes: Any = None,
) -> Repair:
    """Return the latest model of a history without the replies of `clients`. The history is only read.

    Args:
        directory: A guard's `history_directory`.
        clients: One id, or several.
        model: A module of the model's architecture, which is not changed. By default, the recorded architecture.
        forward: As for `Guard`, with `model`.
        task: As for `Guard`, with `model`.
        probes: About 128 clean inputs. By default, the guard's.
    """
    clients = [clients] if isinstance(clients, str) or not isinstance(clients, Iterable) else [*dict.fromkeys(clients)]
    history, entries, round, checkpoint, keys = latest = load_latest_round(directory, model, forward, task, probes)
    first_rounds = {reply.client: reply.first_round for entry in entries[::-1] for reply in entry.replies}
    for client in clients:
        if client not in first_rounds:
            raise FedwardError(
                f"rounds {entries[0].round} to {round.number} of the history have no reply of {client!r} that entered "
                f"the model; {_suggest_client(client, first_rounds)}"
            )
    replies = {client: find_replies(entries, client) for client in clients}
    with plain_mode(round.subject.device), seed_global_rng("repair", device=round.subject.device):
        state = {**round.reference, **_average_statistics(latest, clients)}
        if contributions := [read_contribution(history, round, found) for found in replies.values() if found]:
            state = remove_contributions(round, state, contributions)
    repaired = {key: state[name].to(checkpoint[key], copy=True) for key, name in keys.items()}
    cause = f"the history begins at round {entries[0].round}"
    removals = [describe_removal(client, first_rounds[client], entries[0].round, cause) for client in clients]
    return Repair(checkpoint | repaired, round.number, removals)


def _average_statistics(latest: LatestRound, clients: Sequence[ClientId]) -> State:
    """Return the running statistics that the last round gives without `clients`, if that changes them."""
    history, entries, round, *_ = latest
    replies, keys = entries[-1].replies, [key for key in round.subject.statistics if key in round.layout.buffers]
    shares = {index: reply.share for index, reply in enumerate(replies) if reply.client not in clients and reply.share}
    if not keys or len(shares) == len(replies):
        return {}
    states = (history.read_state(entries[-1], index, round.reference) for index in shares or [None])
    return average_states([{key: state[key] for key in keys} for state in states], list(shares.values()) or [1])


def _suggest_client(client: ClientId, known_clients: Iterable[ClientId]) -> str:
    """Return the end of an error message about the unknown id `client`."""
    by_text = {str(known): known for known in known_clients}
    if str(client) in by_text:  # an int in place of a str, or the reverse
        return f"did you mean {by_text[str(client)]!r}?"
    return format_suggestion(str(client), by_text)
