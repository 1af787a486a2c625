"""Detects a backdoor without its trigger, by the label that an update was spent on. See `energy.features`."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedward.core.records import ClientId
from fedward.core.state_dicts import upcast
from fedward.defences.contrast.config import ENERGY_FEATURES
from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.detectors.base import Detector, NullPrior
from fedward.defences.contrast.energy.features import Anchor
from fedward.defences.contrast.energy.layers import centre_logits
from fedward.defences.contrast.energy.scoring import FeatureNull, select_top_label
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.outputs import to_outputs
from fedward.defences.contrast.probes.probe_set import ProbeSet
from fedward.defences.contrast.retention import select_recent_rounds
from fedward.defences.contrast.triggers import Detection

_REPORTED_PROBES = 8


class Measurement(NamedTuple):
    """One reply's values for each label, which `update_memory` scores once the round is complete."""

    features: Tensor  # (labels, features)
    shifts: Tensor  # the mean change of each logit on the probes, in standard deviations of the change
    moved_probes: Tensor  # (probes, labels): the probes whose logit rose most
    monitored_change: Tensor  # the result of `RoundContext.measure_change`, from the same forward pass


class LabelEnergyDetector(Detector):
    name = "energy"
    prior = NullPrior(median=1.1, min_median=1.0, min_scale=0.4, max_scale=0.5, max_median_ratio=1.3)
    doubt_margin = 0.9  # a tenth of an update can plant an edge-case backdoor, and then leaves no spike to find

    def prepare(self, context: RoundContext, memory: Mapping[str, Any]) -> Anchor:
        """Move the anchor towards the broadcast, and to within one typical update of it."""
        round, previous = context.round, memory.get("anchor", {})
        rate = max(context.config.anchor_rate, 1 / round.number)
        state = {
            key: upcast(previous.get(key, value)).lerp(upcast(value), rate) for key, value in round.reference.items()
        }
        return Anchor.build(round, context.probe_set, dict(round.clip_update(state, context.norms.typical)))

    def detect(self, inspection: Inspection) -> Detection | None:
        context, anchor = inspection.context, inspection.context.shared[self.name]
        if not anchor.layers or not context.norms.by_client[inspection.client] or not context.norms.typical:
            return None
        logits = anchor.predict_logits(context.round, context.probe_set, inspection.reply)
        change, monitored = centre_logits(logits) - anchor.logits, context.monitored_rows
        monitored_change = (
            to_outputs(logits[torch.searchsorted(anchor.rows, monitored)]) - context.clean_outputs[monitored]
        )
        by_name = anchor.compute_features(inspection.reply, change, context.norms.typical)
        features = torch.stack([by_name[name] for name in ENERGY_FEATURES], 1).nan_to_num(0, 0, 0).cpu()
        moved_probes = anchor.rows[change.topk(min(_REPORTED_PROBES, len(change)), 0).indices]
        measurement = Measurement(features, change.mean(0) / change.std(0).mean(), moved_probes, monitored_change)
        return Detection(1.0, select_top_label(features), features=measurement)

    def screen_replies(
        self, context: RoundContext, memory: Mapping[str, Any], detections: Mapping[ClientId, Detection]
    ) -> dict[ClientId, float]:
        """Return provisional z-scores, or none if there are too few replies to compare with."""
        rounds, active = _get_stored_rounds(context, memory), detections.keys() - context.norms.idle
        if not active or sum(map(len, rounds)) + len(active) < context.config.quorum:
            return {}
        rows = torch.stack([detections[client].features.features[detections[client].label] for client in active])
        null = _fit_null(context, rounds, rows)
        return {c: float(null.compute_scores(found.features.features).max()) for c, found in detections.items()}

    def update_memory(
        self, context: RoundContext, memory: dict[str, Any], detections: Mapping[ClientId, Detection]
    ) -> Mapping[ClientId, Detection]:
        memory["anchor"] = context.shared[self.name].state
        active = [client for client in detections if client not in context.norms.idle]
        if not active:
            return {}
        rounds = _get_stored_rounds(context, memory)
        features = torch.stack([detections[client].features.features for client in active])
        rows = features[range(len(active)), [detections[client].label for client in active]]
        # Only replies that look honest beside earlier rounds are kept, so attackers cannot shift the null over time.
        peaks = _fit_null(context, rounds, rows).compute_scores(features).amax(1)
        kept = sorted(rows[peaks - _compute_common_shift(peaks) < context.config.outlier_z_score].tolist())
        memory["names"] = list(ENERGY_FEATURES)
        memory["features"] = select_recent_rounds([*rounds, kept], context.config.history_size)
        if len(detections) == 1 and not rounds:  # there is nothing to compare it with
            return {}
        null = _fit_null(context, memory["features"], rows)
        shift = _compute_common_shift(null.compute_scores(features).amax(1))
        return {
            client: self._build_detection(context, null.compute_scores(found.features.features) - shift, found.features)
            for client, found in detections.items()
        }

    def describe(self, detection: Detection, probe_set: ProbeSet) -> str:
        target = detection.get_target(probe_set).description
        return f"the update teaches a feature that honest data lacks, and that moves {target}"

    def _build_detection(self, context: RoundContext, scores: Tensor, measurement: Measurement) -> Detection:
        label = int(scores.argmax())
        statistic = math.exp(self.prior.scale * float(scores[label]))
        statistic /= context.compute_new_label_discount(label, measurement.shifts)
        # Most features compare a reply with the anchor's labels, and a model with constant outputs has none.
        discount = context.config.max_discount if context.has_constant_output else 1.0
        return Detection(statistic, label, None, tuple(measurement.moved_probes[:, label].tolist()), discount)


def _get_stored_rounds(context: RoundContext, memory: Mapping[str, Any]) -> list[list[list[float]]]:
    is_current = memory.get("names") == list(ENERGY_FEATURES) and not context.norms.has_shifted
    return memory["features"] if is_current else []


def _fit_null(context: RoundContext, rounds: list[list[list[float]]], current_rows: Tensor) -> FeatureNull:
    """Fit to the stored feature rows of `rounds`, or to `current_rows` if there are none."""
    samples = torch.tensor([*chain(*rounds)]) if rounds else current_rows
    return FeatureNull.fit(samples, context.config, is_text=context.probe_set.input_types == {"text"})


def _compute_common_shift(scores: Tensor) -> float:
    """Return what raises nearly all scores of a round: a change of the model or the task, not of a client's data."""
    return max(float(scores.quantile(0.2, interpolation="lower")), 0.0) if len(scores) > 1 else 0.0
