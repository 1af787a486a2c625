"""Synchronises a node with its group: chooses the next round and each member's timeout. It does no I/O."""

import math
from collections.abc import Collection
from typing import Literal

from fedward.network.protocol import NodeStatus

MAX_TIMEOUT_FACTOR = 3  # total wait, in deadlines, for a member that reports that it is busy
_SHORT_TIMEOUT_FACTOR = 0.1
_MAX_BACKOFF_ROUNDS = 64
_STALE_ROUND_LAG = 3  # a synchronised contact lags by fewer rounds

MessageType = Literal["model", "answer"]


class RoundScheduler:
    def __init__(self, neighbours: Collection[str], contacts: Collection[str], deadline: float, round: int) -> None:
        self.status = NodeStatus(round)
        self.statuses: dict[str, NodeStatus] = {}  # of the reachable contacts
        self.waits_for_all = True  # wait a full deadline even for unreachable or late members
        self._neighbours, self._contacts, self._deadline = neighbours, contacts, deadline
        self._backoffs: dict[tuple[MessageType, str], tuple[int, int]] = {}  # (length in rounds, last round)
        self._evicted: Collection[object] = ()
        self._isolated = True  # no model arrived in the last round, or no round has run since start-up

    def choose_next_round(self, evicted: Collection[object]) -> int:
        """Return the round after this node's last, or the group's round if the node has fallen behind."""
        self._evicted, next_round = evicted, self.status.round + 1
        rounds = {member: status.round for member, status in self.statuses.items() if member not in evicted}
        # A skip is irreversible. Unreachable contacts count towards the quorum's size, or else a minority that
        # started before the others would be a majority.
        voter_count = sum(member not in evicted for member in self._contacts)
        quorum = max(1, min(2, voter_count), math.ceil(voter_count / 2))
        group_round = sorted(rounds.values())[-quorum] if len(rounds) >= quorum else 0
        # A synchronised neighbour cannot pass `next_round` without this node's model, though a witness can.
        if group_round > next_round and any(rounds.get(member, 0) > next_round for member in self._neighbours):
            self.waits_for_all = False
            return group_round
        # A full deadline in each round throttles a node that is isolated or far ahead.
        is_ahead = sum(round <= next_round - _STALE_ROUND_LAG for round in rounds.values()) > len(rounds) / 2
        self.waits_for_all = self._isolated or is_ahead
        return next_round

    def get_timeout(self, message_type: MessageType, member: str) -> float:
        """Return the seconds to wait for `member` in this round, or 0 if it lags too far to be queried."""
        backoff = None if self.waits_for_all else self._backoffs.get((message_type, member))
        if backoff and (member not in self.statuses or self.statuses[member].round < self.status.round - 1):
            return 0
        is_short = member in self._evicted or (backoff and self.status.round <= backoff[1])
        return self._deadline * (_SHORT_TIMEOUT_FACTOR if is_short else 1)

    def record_timeout(self, message_type: MessageType, member: str) -> None:
        length, last_round = self._backoffs.get((message_type, member), (0, 0))
        if self.status.round > last_round:
            length = min(2 * length or 1, _MAX_BACKOFF_ROUNDS)
            self._backoffs[message_type, member] = length, self.status.round + length

    def record_delivery(self, message_type: MessageType, member: str) -> None:
        self._backoffs.pop((message_type, member), None)

    def end_round(self, *, isolated: bool) -> None:
        self.status, self._isolated = NodeStatus(self.status.round), isolated

    def expects_requests_from(self, member: str) -> bool:
        """Return whether `member` is synchronised and has not finished this node's last round."""
        if member not in self.statuses or member in self._evicted:
            return False
        round, busy = self.statuses[member]
        return self.status.round - _STALE_ROUND_LAG < round < self.status.round + busy
