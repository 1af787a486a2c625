"""The messages that a node serves, for its most recent rounds."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from fedward.network.protocol import Message

_MAX_DOWNLOADS = 4  # of one message by one member
_RETAINED_ROUNDS = 2  # a synchronised member can request the previous round, and no earlier one


class MessageCache:
    """Holds models or answers, keyed by round and by the sender of the model."""

    def __init__(self, round: int) -> None:
        self._latest_round = round
        self._rounds: dict[int, tuple[Mapping[str, Message], Counter[tuple[str, str]]]] = {}
        self._changed = asyncio.Event()

    def publish_round(self, round: int, messages: Mapping[str, Message]) -> None:
        if round > self._latest_round:
            retained = {number: entry for number, entry in self._rounds.items() if number > round - _RETAINED_ROUNDS}
            self._latest_round, self._rounds = round, {**retained, round: (messages, Counter())}
            self._changed.set()
            self._changed.clear()

    async def get_message(self, requester: str, round: int, sender: str, timeout: float) -> Message | int:
        """Return the message, or else an HTTP status. A future round is long-polled for `timeout` seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while round > self._latest_round:
                    await self._changed.wait()
        if round not in self._rounds:
            return 202 if round > self._latest_round else 410
        messages, download_counts = self._rounds[round]
        if sender not in messages:
            return 404
        download_counts[requester, sender] += 1
        return messages[sender] if download_counts[requester, sender] <= _MAX_DOWNLOADS else 429
