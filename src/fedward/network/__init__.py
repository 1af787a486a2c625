"""A networked node for decentralized learning: `PeerGuard` with keys, a TLS transport and saved state."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from fedward.core.errors import FedwardError

if TYPE_CHECKING:
    from fedward.network.node import Node

__all__ = ["Node"]

if not (find_spec("aiohttp") and find_spec("cryptography")):
    raise FedwardError("networked peers need the extra `peer`: pip install 'fedward[peer]'")


def __getattr__(name: str) -> Any:
    # Imported lazily, so that generating keys and rosters does not import torch.
    if name != "Node":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fedward.network.node import Node

    return Node
