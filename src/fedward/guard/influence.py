"""Tracks which clients have changed a server's model, and removes the evicted ones from it."""

import math
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from fedward.core.records import ClientId, State
from fedward.core.state_dicts import find_non_finite_keys
from fedward.defences.base import Round
from fedward.guard.review import Aggregate
from fedward.recovery.contribution import Contribution, read_contribution
from fedward.recovery.history import Entry, HistoryWriter, StoredReply, find_replies
from fedward.recovery.outputs import complete_statistics
from fedward.recovery.removal import Removal, describe_removal, remove_contributions
from fedward.recovery.store import ContributionStore, migrate_ledger

MAX_TRACKED_CLIENTS = 10_000


def create_memory(
    untracked_round: int | None = None, ledger: Mapping[ClientId, Any] | None = None, evicted: Collection[ClientId] = ()
) -> dict[str, Any]:
    """Return a tracker's saved state. The arguments are for a guard state of format 2 or lower."""
    return {
        "first rounds": {},  # of each client's earliest reply that is still in the model
        "untracked round": untracked_round,  # the first that has a reply which "first rounds" omits
        "contributions": migrate_ledger(ledger or {}),
        "processed": {client: True for client in evicted if client not in (ledger or {})},  # whether as evicted
    }


class InfluenceTracker:
    """A view of the guard's `memory` and history for one call.

    Args:
        memory: From `create_memory`.
        history: The history directory, if there is one.
        has_store: Whether to keep contributions in `memory`.
        obstacle: Why this guard can remove nothing, if so.
        entry: The round under review, with the digest of its initial model.
    """

    def __init__(
        self,
        memory: dict[str, Any],
        history: HistoryWriter | None,
        has_store: bool,
        obstacle: str | None,
        entry: Entry | None = None,
    ) -> None:
        self._memory, self._history, self._entry = memory, history, entry
        self._store, self._has_store, self._obstacle = ContributionStore(memory["contributions"]), has_store, obstacle

    @cached_property
    def _entries(self) -> list[Entry]:
        return self._history.read_entries(self._entry) if self._history else []

    def plan_removal(self, client: ClientId) -> Removal:
        """Return how much of a client's influence `remove_clients` can remove."""
        stored = [entry.replies[index].first_round for entry, index in find_replies(self._entries, client)]
        first_round = min([*stored, *self._get_first_rounds(client)], default=None)
        if self._obstacle:
            return describe_removal(client, first_round, math.inf, self._obstacle)
        if self._history:
            cause = f"the history begins at round {self._entries[0].round}" if self._entries else "the history is empty"
        elif self._has_store:
            cause = "without history_directory=, the guard keeps only the replies of the most suspect clients"
        else:
            cause = "without history_directory=, this defence keeps no replies"
        return describe_removal(client, first_round, min(self._get_oldest_rounds(client)), cause)

    def remove_clients(
        self, round: Round, aggregate: Aggregate, suspects: Collection[ClientId]
    ) -> tuple[Aggregate, dict[ClientId, State]]:
        """Remove the clients that are newly evicted or suspect. Also return `Round.removed`."""
        due = {client: client in round.evicted for client in (*suspects, *round.evicted)}
        previous, self._memory["processed"] = self._memory["processed"], due
        plans = {client: self.plan_removal(client) for client in due if previous.get(client) != due[client]}
        contributions = {client: found for client in plans if (found := self._find_contribution(round, client))}
        state = aggregate.state
        if contributions:
            ordered = sorted(contributions.values(), key=lambda contribution: contribution["first_round"])
            state = remove_contributions(round, state, ordered)
            if find_non_finite_keys(state):
                cause, state = "subtracting them gives NaN or infinite weights", aggregate.state
                plans |= {c: describe_removal(c, plans[c].first_round, math.inf, cause) for c in contributions}
                contributions = {}
        removed: dict[ClientId, State] = {}
        keys = round.layout.trainable
        for client, plan in plans.items():
            if client in contributions:
                added = contributions[client]["added"]  # it lacks LoRA factors
                removed[client] = {k: added.get(k, aggregate.state[k] - state[k]).to(state[k]) for k in keys}
                self._store.mark_removed(client, removed[client])
            elif update := self._store.get_removed_update(client):
                removed[client] = {key: update[key].to(state[key]) for key in keys if key in update}
            if plan.is_complete:
                self._memory["first rounds"].pop(client, None)
            if due[client]:
                self._store.delete_client(client)
        if self._entry:
            self._entry.removed = list(contributions)
        messages = {
            c: plan.message for c, plan in plans.items() if c in contributions or (due[c] and not plan.is_complete)
        }
        return replace(aggregate, state=state, removals=messages), removed

    def add_round(self, round: Round, aggregate: Aggregate, gain: float, pinned: Collection[ClientId]) -> None:
        """Record the replies of `aggregate`. `gain` is the model's step for a unit average update."""
        first_rounds, shares = self._memory["first rounds"], {c: gain * aggregate.shares[c] for c in aggregate.replies}
        if len(first_rounds.keys() | shares.keys()) <= MAX_TRACKED_CLIENTS:
            first_rounds |= {client: round.number for client in shares if client not in first_rounds}
        elif self._memory["untracked round"] is None:
            self._memory["untracked round"] = round.number
        if self._has_store:
            self._store.add_round(replace(round, replies=aggregate.replies), shares, aggregate.verdicts, pinned)
        if self._entry:
            self._entry.replies = [
                StoredReply(client=client, share=share, first_round=min(self._get_first_rounds(client)))
                for client, share in shares.items()
            ]

    def write_round(self, round: Round, aggregate: Aggregate, model: State, digest: str) -> None:
        """Append the round to the history. `model` is its result, under the caller's keys."""
        assert self._history and self._entry  # noqa: PT018
        self._entry.result = digest
        broadcast = complete_statistics(round, round.reference)
        if not self._history.append_entry(self._entry, model, broadcast, aggregate.replies.values()):
            message = f"round {round.number} alone exceeds history_limit={self._history.limit}, so it is not kept"
            warnings.warn(message, stacklevel=1)

    def _get_first_rounds(self, client: ClientId) -> list[int]:
        return list(filter(None, (self._memory["first rounds"].get(client), self._memory["untracked round"])))

    def _get_oldest_rounds(self, client: ClientId) -> tuple[float, float]:
        """Return the first rounds from which the history and the store hold all of the client's replies."""
        contribution = self._store.get_contribution(client)
        in_history = self._entries[0].round if self._entries else math.inf
        return in_history, contribution["first_round"] if contribution else math.inf

    def _find_contribution(self, round: Round, client: ClientId) -> Contribution | None:
        if self._obstacle:
            return None
        in_history, in_store = self._get_oldest_rounds(client)
        if self._history is None or in_store < in_history:
            return self._store.get_contribution(client)
        replies = find_replies(self._entries, client)
        return read_contribution(self._history, round, replies) if replies else None
