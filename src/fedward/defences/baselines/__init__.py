"""The published defences that the default is compared with."""

from collections.abc import Mapping

from fedward.core.records import ClientId, State

Replies = Mapping[ClientId, State]
Weights = Mapping[ClientId, float]
