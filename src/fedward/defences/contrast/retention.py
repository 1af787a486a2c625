"""Limits the size of saved state by rules that never depend on the order or spelling of client ids."""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

from fedward.core.records import ClientId


def select_recent_rounds[Entries: Sized](rounds: Sequence[Entries], entry_count: int) -> list[Entries]:
    """Return the fewest recent `rounds` that hold `entry_count` entries. A round is kept or dropped as a whole."""
    selected: list[Entries] = []
    for entries in filter(len, reversed(rounds)):
        if entry_count > 0:
            selected.insert(0, entries)
        entry_count -= len(entries)
    return selected


def select_top_clients[Record](
    records: Mapping[ClientId, Record], count: int, *rankings: Callable[[Record], Any]
) -> set[ClientId]:
    """Return the clients among the `count` highest in any of `rankings`. Ties at the cut-off are all dropped."""
    if len(records) <= count:
        return set(records)
    cutoffs = {rank: sorted(map(rank, records.values()), reverse=True)[count] for rank in rankings}
    return {client for client, record in records.items() if any(rank(record) > cutoffs[rank] for rank in rankings)}
