"""Parses the `neighbours` argument of `PeerGuard`."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedward.core.errors import FedwardError
from fedward.core.records import ClientId, get_id_sort_key
from fedward.guard.review import validate_id


def find_witnesses(node: ClientId, neighbours: Any) -> dict[ClientId, list[ClientId]]:
    """Return, for each neighbour of `node`, that neighbour's other neighbours."""
    if hasattr(neighbours, "adj"):
        if node not in neighbours.adj:
            raise FedwardError(f"the graph has no node {node!r}; pass this node's id as the graph has it")
        neighbours = neighbours.adj
    if not isinstance(neighbours, Mapping):
        raise FedwardError("pass neighbours as a dict from each neighbour's id to the ids of its neighbours")

    def list_neighbours(centre: ClientId) -> list[ClientId]:
        ids = neighbours.get(centre)
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise FedwardError(f"neighbours must list the neighbours of {centre!r}")
        return sorted(set(map(validate_id, ids)) - {node, centre}, key=get_id_sort_key)

    senders = list_neighbours(node) if node in neighbours else map(validate_id, neighbours)
    return {sender: list_neighbours(sender) for sender in senders}
