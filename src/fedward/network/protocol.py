"""The HTTP protocol. Every message is the response to a GET, so a node reads only what it requested.

    /v1/status                  the status header only
    /v1/model/ROUND             the node's model as safetensors, with its signature in a header
    /v1/answer/ROUND/SENDER     the node's `Answer` about the model of SENDER

Status 202 means that the message is not ready and the client should retry; 410 means that the round has expired.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

PATH_PREFIX = "/v1"
ROUND_PATTERN = "[0-9]{1,15}"
SIGNATURE_HEADER = "Fedward-Seal"
_STATUS_HEADER = "Fedward-Status"


class NodeStatus(NamedTuple):
    """A node's progress, sent with every request and response."""

    round: int  # the last round for which the node signed a model
    busy: bool = False  # the node is still fetching or scanning in that round

    def to_headers(self) -> dict[str, str]:
        return {_STATUS_HEADER: f"{self.round} {'busy' if self.busy else 'done'}"}

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> Self | None:
        match = re.fullmatch(f"({ROUND_PATTERN}) (busy|done)", headers.get(_STATUS_HEADER, ""))
        return cls(int(match[1]), match[2] == "busy") if match else None


class Message(NamedTuple):
    body: bytes
    signature: bytes = b""


class FetchError(Exception):
    """A member returned no usable message. The text is the reason that `Node.missing` or `Node.silent` reports."""
