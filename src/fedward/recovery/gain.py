"""Estimates how far the caller's server optimiser moves the model for a given average update."""

from collections.abc import Mapping
from typing import Any

import torch

from fedward.core.records import ClientId, State
from fedward.core.state_dicts import average_states, upcast
from fedward.defences.base import Round

_MAX_MOMENTUM = 0.95


def estimate_gain(
    round: Round,
    replies: Mapping[ClientId, State],
    shares: Mapping[ClientId, float],
    state: State,
    memory: dict[str, Any],
) -> float:
    """Fit `step = rate × average update + momentum × previous step`, and return `rate / (1 − momentum)`.

    That is exact for SGD with momentum. `state` is the new model, and `memory` keeps its step for the next call.
    """
    average = average_states([replies[client] for client in shares], list(shares.values()))
    previous_steps, memory["step"] = memory.get("step", {}), {}
    gram = torch.zeros(3, 3, dtype=torch.float64)
    for key in round.layout.parameters:
        update, step = (upcast(each[key]) - round.reference[key] for each in (average, state))
        vectors = torch.stack([update, previous_steps.get(key, 0 * step).to(step), step]).reshape(3, -1)
        gram += (vectors @ vectors.T).cpu()
        memory["step"][key] = step.bfloat16()
    rate, momentum = (torch.linalg.pinv(gram[:2, :2], rtol=1e-5) @ gram[:2, 2]).tolist()
    return max(rate, 0) / (1 - min(max(momentum, 0), _MAX_MOMENTUM))
