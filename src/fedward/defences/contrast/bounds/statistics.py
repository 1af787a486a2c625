"""Bounds buffers, such as BatchNorm's running statistics, by the probes and by the median reply."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fedward.core.records import ClientId, State
from fedward.core.state_dicts import average_states, overlay_state, upcast
from fedward.defences.base import Round
from fedward.defences.contrast.config import ContrastConfig
from fedward.defences.contrast.probes.key_roles import estimate_running_buffers
from fedward.defences.contrast.probes.probe_set import ProbeSet


class _Scale(NamedTuple):
    """Measures a buffer in standard deviations of the activations, or a variance as the logarithm of its root."""

    std: Tensor | None  # None for a variance
    offset: Tensor | float = 0.0  # added to a variance, for a channel that is inactive on most clients' data

    def standardise(self, values: Tensor) -> Tensor:
        return (values.clamp_min(0) + self.offset).log() / 2 if self.std is None else values / self.std

    def clamp(self, values: Tensor, low: Tensor, high: Tensor, margin: float) -> Tensor:
        """Clamp `values` to [low, high], widened by `margin` standard deviations, or by a factor for a variance."""
        if self.std is not None:
            return values.clamp(low - margin * self.std, high + margin * self.std)
        factor = math.exp(1.5 * margin)
        return values.clamp(((low + self.offset) / factor - self.offset).clamp_min(0), (high + self.offset) * factor)


def bound_buffers(
    round: Round,
    probe_set: ProbeSet,
    replies: Mapping[ClientId, State],
    keys: Collection[str],
    idle: Collection[ClientId],
) -> Mapping[ClientId, State]:
    """Return views of `replies` in which the buffers of `keys` are plausible, one layer at a time."""
    if not keys:
        return replies
    states, config = list(replies.values()), probe_set.config
    parameters = [overlay_state(state, {key: round.reference[key] for key in keys}) for state in states]
    estimates = estimate_running_buffers(round, probe_set, average_states(parameters, [1.0] * len(states)))
    limit = config.max_probe_distance * (1 if round.inputs.probes is not None else config.synthetic_distance_factor)
    is_idle = torch.tensor([client in idle for client in replies], device=round.layout.device)
    overrides: list[dict[str, Tensor]] = [{} for _ in states]
    for layer_keys in _group_by_layer(keys):
        values = [torch.stack([upcast(state[key]).flatten() for state in states]) for key in layer_keys]
        anchors = [
            torch.stack([upcast(round.reference[key]), estimates.get(key, upcast(round.reference[key]))]).view(2, -1)
            for key in layer_keys
        ]
        is_positive = layer_keys[-1].endswith("running_var") or bool((anchors[-1] > 0).all())
        bounded = _bound_layer(values, anchors, is_idle, is_positive, limit, config)
        for key, old_rows, new_rows in zip(layer_keys, values, bounded, strict=True):
            for index in (old_rows != new_rows).any(1).nonzero().flatten().tolist():
                overrides[index][key] = new_rows[index].reshape(round.reference[key].shape).clone()
    return {c: overlay_state(r, new) if new else r for (c, r), new in zip(replies.items(), overrides, strict=True)}


def _group_by_layer(keys: Collection[str]) -> list[list[str]]:
    """Pair each `running_mean` with its `running_var`, which gives its scale. Any other buffer stands alone."""
    pairs = [[key, key.removesuffix("mean") + "var"] for key in keys if key.endswith("running_mean")]
    pairs = [pair for pair in pairs if pair[1] in keys]
    return pairs + [[key] for key in keys if not any(key in pair for pair in pairs)]


def _build_scales(centres: list[Tensor], is_positive: bool) -> list[_Scale]:
    if not is_positive:
        return [_Scale(centres[0].square().mean().sqrt() + 1e-12)]
    offset = 0.1 * centres[-1].mean() + 1e-12
    return [_Scale((centres[-1] + offset).sqrt()), _Scale(None, offset)][-len(centres) :]


def _measure_distances(scales: list[_Scale], values: list[Tensor], targets: list[Tensor]) -> Tensor:
    """Return each reply's RMS distance from `targets`, in standardised units: (replies,)."""
    gaps = [s.standardise(v) - s.standardise(t) for s, v, t in zip(scales, values, targets, strict=True)]
    return torch.stack(gaps).square().sum(0).mean(1).sqrt()


def _bound_layer(
    values: list[Tensor],
    anchors: list[Tensor],
    is_idle: Tensor,
    is_positive: bool,
    limit: float,
    config: ContrastConfig,
) -> list[Tensor]:
    """Bound one layer's buffers, each (replies, channels). `anchors` hold the broadcast value and the probes' value."""
    # Honest values lie near the interval between the anchors. Only those replies vote, however few they are.
    scales, intervals = (
        _build_scales([a.abs().amax(0) for a in anchors], is_positive),
        [a.aminmax(dim=0) for a in anchors],
    )
    distances = _measure_distances(scales, values, [v.clamp(*ends) for v, ends in zip(values, intervals, strict=True)])
    is_voter = (~is_idle | is_idle.all()) & (distances <= limit)
    if not is_voter.any():  # the probes may be unrepresentative, so the buffers still take one bounded step
        return [s.clamp(v, low, high, limit / 3) for s, v, (low, high) in zip(scales, values, intervals, strict=True)]
    medians = [v[is_voter].median(0).values for v in values]
    if int(is_voter.sum()) < config.quorum:  # two replies have no median to compare with
        is_near = distances <= limit
        bounds = [(low, high, config.max_channel_shift * limit) for low, high in intervals]
    else:
        if is_positive:
            scales = _build_scales(medians, is_positive)
        distances = _measure_distances(scales, values, medians)
        is_near = distances <= (config.max_layer_distance * distances[is_voter].median()).clamp_min(
            config.harmless_distance
        )
        bounds = [(median, median, config.max_channel_shift) for median in medians]
    return [
        scale.clamp(rows, *bound).where(is_near[:, None], median)
        for scale, rows, bound, median in zip(scales, values, bounds, medians, strict=True)
    ]
