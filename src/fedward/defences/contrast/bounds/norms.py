"""Estimates the typical L2 norm of an update, which sets the clipping bound and the amplification."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import median_high, median_low

import torch

from fedward.core.records import State
from fedward.core.state_dicts import upcast
from fedward.defences.base import Round
from fedward.defences.contrast.context import RoundContext, UpdateNorms
from fedward.defences.contrast.optimizer import compute_rms
from fedward.defences.contrast.retention import select_recent_rounds


def measure_norms(round: Round, context: RoundContext) -> UpdateNorms:
    """Return the norms of `round.replies`. The typical one is the median of recent updates that are not idle."""
    config, history = context.config, round.memory.get("norm history", [])
    norms = {client: round.norm(reply) for client, reply in round.replies.items()}
    previous = median_low([*chain(*history)] or [0.0])
    largest = max(previous, *norms.values())
    copies = {
        client for client, reply in round.replies.items() if is_copy(reply, round.reference, round.layout.parameters)
    }
    idle = copies | {c for c in norms.keys() - copies if _is_negligible(context, round.replies[c], norms[c], largest)}
    current = sorted(norm for client, norm in norms.items() if client not in idle)
    # A single reply cannot show that the learning rate changed, so it is pooled with the two before it.
    recent = [current] if len(current) != 1 else select_recent_rounds([*history, current], 3)
    has_shifted = _has_shifted([*chain(*recent)], previous, config.norm_shift_ratio)
    history = select_recent_rounds(recent if has_shifted else [*history, current], config.history_size)
    samples = [*chain(*history)] or [*norms.values()]
    typical = median_low(samples)
    if len(samples) > 2 and median_high(samples) > config.clipping_norm * typical:
        typical = median_high(samples)  # exactly half of the clients must not lower the bound
    if not previous and 2 * len(idle - copies) > len(norms):
        # Without a history, a minority among tiny updates may be the only clients that train, or may be boosted.
        weight_norm = math.hypot(*(float(upcast(round.reference[key]).norm()) for key in round.layout.parameters))
        typical = min(typical, config.unverified_norm * weight_norm or math.inf)
    return UpdateNorms(norms, idle, typical, history, has_shifted)


def is_copy(reply: State, reference: State, keys: Iterable[str]) -> bool:
    """Return whether each tensor of `keys` equals the reference's, exactly or after rounding to half precision."""
    pairs = ((reply[key], reference[key]) for key in keys)
    return all(
        any(
            torch.equal(value, original.to(dtype).to(value))
            for dtype in (original.dtype, torch.float16, torch.bfloat16)
        )
        for value, original in pairs
    )


def _has_shifted(norms: Sequence[float], previous: float, ratio: float) -> bool:
    """Raising the bound admits boosted updates, so it needs a larger quorum than lowering it."""
    higher_count, lower_count = sum(n > ratio * previous for n in norms), sum(n < previous / ratio for n in norms)
    return previous > 0 and (3 * higher_count > 2 * len(norms) or 2 * lower_count > len(norms))


def _is_negligible(context: RoundContext, reply: State, norm: float, largest_norm: float) -> bool:
    """Return whether an update hardly changes the outputs, and is either noise or far smaller than `largest_norm`."""
    config, round = context.config, context.round
    if config.clipping_norm * norm >= largest_norm:
        return False
    change, output_std = compute_rms(context.measure_change(reply)), float(context.clean_outputs.std(0).mean())
    if change < config.negligible_change * max(output_std, 1) and norm < config.negligible_norm * largest_norm:
        return True
    if change >= config.idle_noise_change * output_std:
        return False
    # Random signs keep the effect of noise, but remove most of the effect of training.
    rng, randomised = round.generator("signs"), dict(round.reference)
    for key in round.layout.parameters:
        signs = 2 * torch.randint(2, randomised[key].shape, generator=rng, dtype=torch.int8) - 1
        randomised[key] = randomised[key] + signs.to(round.layout.device) * (upcast(reply[key]) - randomised[key])
    return change < config.noise_gain_ratio * compute_rms(context.measure_change(randomised))
