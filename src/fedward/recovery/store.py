"""Keeps the contributions of the most suspect clients in a guard's memory."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from fedward.core.records import ClientId, State, Verdict
from fedward.defences.base import Round
from fedward.defences.contrast.retention import select_top_clients
from fedward.recovery.contribution import BYTES_PER_VALUE, Contribution, add_reply, start_contribution

_MIN_CLIENTS, _MAX_CLIENTS, _MAX_BYTES = 4, 32, 2**27
# Per round, so that recent suspects replace old ones. A client that was ever rejected is kept ten times as long.
_PRIORITY_DECAY, _REJECTED_PRIORITY_DECAY = 0.1, 0.01


class ContributionStore:
    """A view of saved `entries`. The clients with the highest recent scores have one."""

    def __init__(self, entries: dict[ClientId, dict[str, Any]]) -> None:
        self._entries = entries

    def get_contribution(self, client: ClientId) -> Contribution | None:
        """Return the part of a client's contribution that is stored, unless it has been removed from the model."""
        entry = self._entries.get(client)
        return None if entry is None or entry["removed"] else entry["contribution"]

    def get_removed_update(self, client: ClientId) -> State | None:
        """Return the change that an earlier removal of the client subtracted."""
        entry = self._entries.get(client)
        return entry["contribution"]["added"] if entry and entry["removed"] else None

    def mark_removed(self, client: ClientId, update: State) -> None:
        if entry := self._entries.get(client):
            contribution = start_contribution(0, {}) | {"added": {key: each.bfloat16() for key, each in update.items()}}
            entry |= {"contribution": contribution, "removed": True}

    def delete_client(self, client: ClientId) -> None:
        self._entries.pop(client, None)

    def add_round(
        self,
        round: Round,
        shares: Mapping[ClientId, float],
        verdicts: Mapping[ClientId, Verdict],
        pinned: Collection[ClientId],
    ) -> None:
        """Add each of `round.replies` times its share. Clients that await removal are `pinned`, and are kept first."""
        empty: dict[str, Any] = {"priority": -math.inf, "rejected": False, "removed": True}
        entries = {client: dict(empty) for client in shares} | self._entries
        for client, entry in entries.items():
            entry["priority"] -= _REJECTED_PRIORITY_DECAY if entry["rejected"] else _PRIORITY_DECAY
            if verdict := verdicts.get(client):
                entry["priority"] = max(entry["priority"], float(verdict.score or 0))
                entry["rejected"] |= not verdict.accepted
        ranks = {client: (client in pinned, entry["priority"]) for client, entry in entries.items()}
        capacity = _MAX_BYTES // (BYTES_PER_VALUE * sum(tensor.numel() for tensor in round.reference.values()))
        retained = select_top_clients(ranks, min(max(capacity, _MIN_CLIENTS), _MAX_CLIENTS), tuple)
        self._entries.clear()
        self._entries |= {client: entry for client, entry in entries.items() if client in retained}
        initial = start_contribution(round.number, round.reference)
        for client in retained & shares.keys():
            total = add_reply(self.get_contribution(client) or initial, round, round.replies[client], shares[client])
            entries[client] |= {"contribution": total, "removed": False}


def migrate_ledger(ledger: Mapping[ClientId, Mapping[str, Any]]) -> dict[ClientId, dict[str, Any]]:
    """Return the entries for what contrast stored up to state format 2, which has no baseline and no first round."""
    return {
        client: {
            "priority": entry["concern"],
            "rejected": False,
            "removed": entry.get("removed", False),
            "contribution": start_contribution(entry["round"], {}) | {"added": entry["added"]},
        }
        for client, entry in ledger.items()
    }
