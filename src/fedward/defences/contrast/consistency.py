"""Finds Byzantine replies, which lower accuracy without a trigger: sign flips, label flips and noise.

It compares how replies change the outputs on the probes. Non-IID clients differ mainly in their label priors, so
each test is invariant to a constant shift of the logits.
"""

from collections.abc import Mapping
from statistics import median, median_low
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedward.core.records import ClientId, State
from fedward.core.seeding import make_generator
from fedward.defences.base import Round
from fedward.defences.contrast.config import ContrastConfig
from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.outputs import to_predictions
from fedward.defences.contrast.retention import select_top_clients

_SKETCH_SIZE, _MAX_RECORDS = 256, 96  # limits on saved state; records are retained under each of two rankings
_NEW_RECORD = {"count": 0, "strikes": 0.0, "response": 0.0, "weight": 0.0}


class ConsistencyResult(NamedTuple):
    reason: str | None  # why the reply is rejected, if it is
    weight_factor: float
    probes: tuple[int, ...]  # the indices of the probes that the update moved most


class _Measurement(NamedTuple):
    change: Tensor  # a sketch of the change of the outputs
    direction: Tensor  # a unit sketch of that change, without its mean over the probes
    size: float  # the L2 norm of the change, without its mean
    is_reversed: bool
    reversed_fraction: float  # of the predictions
    is_label_skew: bool
    gain: float  # the change of the outputs per unit of L2 norm
    probes: tuple[int, ...]


def check_consistency(
    round: Round, context: RoundContext, replies: Mapping[ClientId, State], known_changes: Mapping[ClientId, Tensor]
) -> dict[ClientId, ConsistencyResult]:
    """Test each of `replies`, which are clipped and not idle, and update the clients' records in `round.memory`.

    `known_changes` holds the results of `context.measure_change` that are already computed.
    """
    config, current = context.config, context.clean_outputs[context.monitored_rows]
    # A peer's neighbours trained from about its previous aggregate.
    start = current if config.is_server else round.memory.get("aggregate outputs")
    if start is None or not replies:
        return {}
    measurements: dict[Any, _Measurement] = {}
    for client, reply in replies.items():
        change = known_changes[client] if client in known_changes else context.measure_change(reply)
        measurements[client] = _measure_reply(context, start, current + change - start, round.norm(reply))
    typical_gain = median(measurement.gain for measurement in measurements.values())
    if not config.is_server:  # the node's own update is one more honest vote
        measurements[None] = _measure_reply(context, start, current - start, 0)
    records, position = round.memory.setdefault("consistency", {}), _sketch_outputs(context, start)
    responses = {
        client: _update_response(round, config, records.setdefault(client, dict(_NEW_RECORD)), measurement, position)
        for client, measurement in measurements.items()
    }
    typical_response = median([responses[client] for client in responses if records[client]["weight"]] or [0.0])
    # Outputs other than class logits can be as correlated as two labels are.
    label_count = context.round.subject.classes if context.probe_set.task.has_class_logits else 2
    contradictions, factors = _find_contradictions(measurements, config, label_count)
    results = {}
    for client in replies:
        record, reason, gain = records[client], contradictions.get(client), measurements[client].gain
        if context.probe_set.task.has_pooled_scores:
            deficit = 0.0
        elif typical_response >= config.response_margin:
            deficit = -responses[client] / (config.response_tolerance * typical_response)
        else:  # early training is not convex, so honest responses scatter around zero or below
            deficit = (min(typical_response, 0) - responses[client]) / config.response_margin - 1
        is_flipped = deficit > 1 and typical_response >= config.response_margin and record["count"] > config.quorum
        is_flipped &= label_count > 2  # one output can oppose by chance, so it only lowers the weight
        step = 1 if reason or is_flipped else -config.strike_decay
        record["strikes"] = min(max(record["strikes"] + step, 0.0), config.max_strikes)
        if reason is None and record["strikes"] > config.max_strikes / 2:
            reason = "this client's recent updates work against training, as flipped signs or labels do"
        # A lower weight stops the damage while the evidence is too weak for a rejection.
        factor = min(max(1 - deficit, config.min_weight_factor), factors.get(client, 1.0))
        if label_count > 2 and 0 < gain < config.min_gain_ratio * typical_gain:  # one output can be low by chance
            factor *= (gain / (config.min_gain_ratio * typical_gain)) ** 2
        results[client] = ConsistencyResult(reason, factor, measurements[client].probes)
    retained = select_top_clients(records, _MAX_RECORDS, _rank_by_recency, _rank_by_evidence)
    round.memory["consistency"] = {client: record for client, record in records.items() if client in retained}
    return results


def _find_contradictions(
    measurements: Mapping[ClientId, _Measurement], config: ContrastConfig, label_count: int
) -> tuple[dict[ClientId, str], dict[ClientId, float]]:
    """Return a reason for each reply that contradicts the model or the other replies, if they are a minority.

    Noisy labels also shrink the logits, but change few predictions. Such a reply gets a weight factor instead.
    """
    directions = torch.stack([measurement.direction for measurement in measurements.values()])
    is_small_sample = min(label_count, len(measurements)) < config.min_sample_size
    min_cosine = config.min_small_sample_cosine if is_small_sample else config.min_peer_cosine
    typical_size, reasons = median_low(measurement.size for measurement in measurements.values()), {}
    factors = {}
    for index, (client, measurement) in enumerate(measurements.items()):
        if measurement.is_label_skew or len(measurements) < config.quorum:
            continue
        cosines = torch.cat([directions[:index], directions[index + 1 :]]) @ measurement.direction
        is_outlier = measurement.is_reversed and measurement.size > config.min_reversal_ratio * typical_size
        if is_outlier and measurement.reversed_fraction * measurement.size > typical_size:
            reasons[client] = "the update reverses the model's predictions, as flipped labels do"
        elif cosines.quantile(0.5) < min_cosine:
            reasons[client] = "the update opposes most other updates, as flipped signs or labels do"
        elif is_outlier:
            factors[client] = (config.min_reversal_ratio * typical_size / measurement.size) ** 3
    return (reasons, factors) if 2 * (len(reasons) + len(factors)) < len(measurements) else ({}, {})


def _rank_by_recency(record: Mapping[str, Any]) -> tuple[float, ...]:
    return record["round"], record["size"]


def _rank_by_evidence(record: Mapping[str, Any]) -> tuple[float, ...]:
    return record["strikes"] - record["response"] / (record["weight"] or 1), *_rank_by_recency(record)


def _update_response(
    round: Round, config: ContrastConfig, record: dict[str, Any], measurement: _Measurement, position: Tensor
) -> float:
    """Return the running cosine between the model's move and the opposite of the change in the client's update.

    Gradient descent on any data responds to a move of the model by pulling back, so this is positive for an honest
    client however non-IID it is. Flipping the update's sign makes it negative.
    """
    decay, probe_version = config.response_decay, round.memory.get("probes made", 0)
    if record.get("probes made") == probe_version:
        move, difference = position - record["position"], measurement.change - record["change"]
        record["response"] = decay * record["response"] - float(move @ difference)
        record["weight"] = decay * record["weight"] + float(move.norm() * difference.norm())
    record |= {"round": round.number, "count": record["count"] + 1, "size": measurement.size}
    record |= {"probes made": probe_version, "position": position, "change": measurement.change}
    return record["response"] / (record["weight"] or 1)


def _measure_reply(context: RoundContext, start: Tensor, change: Tensor, norm: float) -> _Measurement:
    config, change = context.config, change.nan_to_num(0, 0, 0)
    columns = slice(max(1, change.shape[1] - 1))  # without the mean logit, unless it is the only output
    logits, shift = start[:, columns] - start[:, columns].mean(0), change[:, columns].mean(0)
    centred = change[:, columns] - shift
    # With few labels, a skewed label prior alone can shrink or oppose the other clients' decision boundary.
    is_label_skew = len(shift) < config.min_sample_size and bool(shift.norm() > centred.norm(dim=1).mean() / 2)
    # An honest client may forget other labels, but the labels that it raises keep their ranking of the probes.
    raised = shift.relu().square() if len(shift) > 1 else shift.square()
    label_cosines = F.cosine_similarity(centred, logits, dim=0)
    label_cosines[context.new_labels] = 1  # the model has no ranking for them yet
    raised_cosine = (label_cosines * raised).sum() / (raised.sum() + 1e-30)
    cosine = F.cosine_similarity(centred.flatten(), logits.flatten(), dim=0)
    reversed_fraction = compute_reversed_fraction(start, change)
    is_reversed = bool(
        context.is_trained
        and context.probe_set.task.has_input_dependent_scores
        and reversed_fraction >= config.min_reversed_fraction
        and max(cosine, raised_cosine) < 0
        and (cosine + raised_cosine) / 2 < config.min_model_cosine
    )
    probes = context.monitored_rows[change.norm(dim=1).topk(min(len(change), 8)).indices]
    sketch, direction = (
        _sketch_outputs(context, change),
        F.normalize(_sketch_outputs(context, change - change.mean(0)), dim=0),
    )
    gain = float(change.norm()) / norm if norm else 0.0
    return _Measurement(
        sketch,
        direction,
        float(centred.norm()),
        is_reversed,
        reversed_fraction,
        is_label_skew,
        gain,
        tuple(probes.tolist()),
    )


def compute_reversed_fraction(outputs: Tensor, change: Tensor) -> float:
    """Return the fraction of predictions that `change` alters without its mean, which label skew explains."""
    return (to_predictions(outputs + change - change.mean(0)) != to_predictions(outputs)).float().mean().item()


def _sketch_outputs(context: RoundContext, outputs: Tensor) -> Tensor:
    """Return a count sketch, which has a fixed size and approximately preserves inner products."""
    values = F.pad(outputs.flatten(), (0, -outputs.numel() % _SKETCH_SIZE))
    signs = 2 * torch.randint(2, values.shape, generator=make_generator(context.round.seed, "sketch")) - 1
    return (values * signs.to(values)).view(-1, _SKETCH_SIZE).sum(0)
