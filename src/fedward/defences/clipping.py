"""Clipping and noise, which several defences apply to what they accept."""

import statistics
from collections.abc import Iterable, Mapping

import torch

from fedward.core.records import ClientId, State
from fedward.core.state_dicts import upcast
from fedward.defences.base import Round


def compute_median_norm(round: Round, replies: Iterable[State]) -> float:
    return statistics.median(map(round.norm, replies))


def clip_updates(round: Round, replies: Mapping[ClientId, State], bound: float) -> dict[ClientId, State]:
    """Return lazy views of `replies` whose updates have an L2 norm of at most `bound`. Buffers are unchanged."""
    return {client: round.clip_update(reply, bound) for client, reply in replies.items()}


def plan_noise(round: Round, std: float) -> None:
    """Set the noise's standard deviation. Call it from `transform`, which runs only if a reply is accepted."""
    round.cache["noise"] = std


def add_planned_noise(round: Round, state: State) -> State:
    """Return `state` with Gaussian noise on each parameter that is not frozen."""
    if not (std := round.cache.pop("noise", 0)):
        return state
    noisy = dict(state)
    for key in round.layout.trainable:
        value = upcast(state[key])
        noisy[key] = value + std * torch.randn(value.shape, generator=round.generator("noise", key)).to(value)
    return noisy
