"""FoolsGold (Fung et al., RAID 2020)."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from fedward.core.records import ClientId, Verdict
from fedward.core.state_dicts import upcast
from fedward.defences.base import Round
from fedward.defences.baselines import Replies, Weights
from fedward.defences.baselines.geometry import Geometry, compute_cosines
from fedward.defences.baselines.layers import OutputLayerDefence

_EPSILON = 1e-5
_RETENTION = "retention order"  # a history's key for [is a returning client, last round, squared norm]


class FoolsGold(OutputLayerDefence):
    """Down-weights clients whose output-layer updates, summed over rounds, are similar."""

    name = "foolsgold"

    confidence: PositiveFloat = 1.0  # κ
    min_weight: float = Field(default=0.5, ge=0, le=1)  # a lower weight, or one of 0, is a rejection
    max_clients: PositiveInt = 1000  # the maximum number of histories of returning clients, and of new ones

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterator[Verdict]:
        origin = {key: upcast(round.reference[key]) for key in self._get_output_keys(round)}
        histories = {}
        for client, reply in round.replies.items():
            previous = round.memory.get(client, {})
            histories[client] = {key: reply[key] - origin[key] + previous.get(key, 0) for key in origin}
        zeros = {key: 0 * value for key, value in origin.items()}
        geometry = Geometry.from_round(replace(round, replies=histories, reference=zeros), list(origin))
        for client, energy in zip(geometry.clients, geometry.gram.diagonal().tolist(), strict=True):
            round.memory[client] = histories[client] | {_RETENTION: [client in round.memory, round.number, energy]}
        _prune_histories(round.memory, self.max_clients)
        similarities = compute_pardoned_similarities(compute_cosines(geometry.gram))
        weights = compute_weights(similarities, self.confidence).tolist()
        round.cache["weights"] = dict(zip(geometry.clients, weights, strict=True))
        for client, weight, similarity in zip(geometry.clients, weights, similarities.tolist(), strict=True):
            reason = f"its history has a cosine of {similarity:.2f} with another, so its weight is {weight:.2f}"
            accepted = weight > 0 and weight >= self.min_weight
            yield Verdict(client, accepted, reason, 1 - weight, 1 - self.min_weight, evidence={"likeness": similarity})

    def transform(self, round: Round, accepted: Replies, weights: Weights) -> tuple[Replies, Weights]:
        return accepted, {client: weights[client] * round.cache["weights"][client] for client in accepted}

    def forget(self, memory: dict[Any, Any], client: ClientId) -> None:
        memory.pop(client, None)


def _prune_histories(memory: dict[Any, Any], max_count: int) -> None:
    """Drop the oldest histories, then the smallest. New ids have their own quota, so they displace no other."""
    ranks = {client: history.get(_RETENTION, [True, 0, 0]) for client, history in memory.items()}
    for is_returning in (False, True):
        clients = sorted((c for c in ranks if ranks[c][0] == is_returning), key=ranks.__getitem__)
        for client in clients if len(clients) > max_count else ():
            if ranks[client] <= ranks[clients[-max_count - 1]]:
                del memory[client]


def compute_pardoned_similarities(cosines: Tensor) -> Tensor:
    """Return each client's maximum cosine, scaled down if the other's maximum is higher: (n, n) -> (n,)."""
    cosines = cosines.clone().fill_diagonal_(0)
    maxima = cosines.amax(1) + _EPSILON
    return (cosines * (maxima[:, None] / maxima).clamp_max(1)).amax(1)


def compute_weights(similarities: Tensor, confidence: float) -> Tensor:
    """Return aggregation weights in [0, 1]: (n,) -> (n,)."""
    novelty = 1 - similarities
    if novelty.max() < _EPSILON:  # every history has a duplicate, so only rounding errors remain
        return torch.zeros_like(novelty)
    novelty = novelty / novelty.max()
    novelty[novelty == 1] = 0.99
    return (confidence * ((novelty / (1 - novelty) + _EPSILON).log() + 0.5)).clamp(0, 1)
