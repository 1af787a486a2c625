"""Contrast with a server.

Every model has natural triggers, so contrast measures how much more easily a reply is shifted to a label than the
model that it was trained from.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor

from fedward.core.records import ClientId, State, Verdict
from fedward.defences.base import Defence, Round, Scorer
from fedward.defences.contrast.bounds.norms import measure_norms
from fedward.defences.contrast.bounds.statistics import bound_buffers
from fedward.defences.contrast.bounds.untrained import clip_unused_parameters, find_untrained_keys, restore_untrained
from fedward.defences.contrast.calibration import Assessment, Calibrator
from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.config import SERVER_CONFIG, ContrastConfig
from fedward.defences.contrast.consistency import check_consistency
from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.detectors import DETECTORS
from fedward.defences.contrast.detectors.base import Detector, TriggerDetector, run_detectors, select_supported
from fedward.defences.contrast.detectors.energy import LabelEnergyDetector
from fedward.defences.contrast.history import DetectionHistory, reduce_weight
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.migration import migrate_format_1
from fedward.defences.contrast.probes.key_roles import get_key_roles
from fedward.defences.contrast.probes.probe_set import get_probe_set
from fedward.defences.contrast.probes.validation import check_inspectable
from fedward.defences.contrast.search_selection import get_search_score, select_searched_clients
from fedward.defences.contrast.triggers import Detection, TriggerCandidate, select_strongest
from fedward.defences.contrast.unlearning import unlearn_triggers
from fedward.inference.inputs import Inputs
from fedward.inference.runner import ModelRunner

Detections = Mapping[str, Detection]

_SCREEN = LabelEnergyDetector()


class Contrast(Defence):
    """Rejects a reply that teaches a label a feature which honest data lacks, or that responds to an inverted trigger.

    Attributes:
        false_alarm_rate: The target false positive rate: the fraction of honest replies to reject.
    """

    name = "contrast"
    keeps_contributions = True
    config: ClassVar[ContrastConfig] = SERVER_CONFIG
    detectors: ClassVar[Sequence[Detector]] = DETECTORS

    false_alarm_rate: float = Field(default=0.005, gt=0, le=0.2)

    def check(self, subject: ModelRunner, inputs: Inputs) -> None:
        check_inspectable(subject, inputs)

    def scorer(self, round: Round) -> Scorer:
        context = self._prepare_context(round)
        searched = select_searched_clients(round, context, DetectionHistory(round.memory, self.config))
        round.cache["searched"] = searched
        return self._build_scorer(round, searched)

    def decide(self, round: Round, scores: Mapping[ClientId, Detections]) -> list[Verdict]:
        history, context = DetectionHistory(round.memory, self.config, round.number), round.cache["context"]
        scores = self._search_suspects(round, scores)
        assessments = self._assess_replies(round, scores)
        verdicts = {c: history.issue_verdict(c, assessment, context.probe_set) for c, assessment in assessments.items()}
        changes = {
            client: detections[_SCREEN.name].features.monitored_change
            for client, detections in scores.items()
            if _SCREEN.name in detections
            and context.norms.by_client[client] <= self.config.clipping_norm * context.norms.typical
        }
        history.limit_records()
        return self._reject_inconsistent(round, verdicts, changes)

    def transform(
        self, round: Round, accepted: Mapping[ClientId, State], weights: Mapping[ClientId, float]
    ) -> tuple[Mapping[ClientId, State], Mapping[ClientId, float]]:
        clipped = {client: self._clip_reply(round, reply) for client, reply in accepted.items()}
        buffer_keys = [key for key in round.layout.buffers if key not in round.cache["untrained keys"]]
        accepted = bound_buffers(
            round, round.cache["context"].probe_set, clipped, buffer_keys, round.cache["context"].norms.idle
        )
        weights = {client: weight * round.cache["weight factors"][client] for client, weight in weights.items()}
        return accepted, weights

    def select_removals(self, round: Round) -> list[ClientId]:
        return DetectionHistory(round.memory, self.config).list_suspects()

    def repair(self, round: Round, state: State) -> State:
        history = DetectionHistory(round.memory, self.config)
        # Another id may have added the same backdoor.
        if triggers := [trigger for client in round.removed if (trigger := history.get_client_trigger(client))]:
            update = next(iter(round.removed.values()))
            state = unlearn_triggers(round, get_probe_set(round, self.config), state, update, triggers)
        for client in round.evicted:  # the guard keeps the eviction itself
            history.clear_client(client)
        return state

    def forget(self, memory: dict[Any, Any], client: ClientId) -> None:
        history = DetectionHistory(memory, self.config)
        history.clear_client(client)
        memory.get("consistency", {}).pop(client, None)
        for detector in self.detectors:
            detector.clear_client(history.get_detector_memory(detector.name), client)

    def migrate_memory(self, memory: dict[Any, Any], state_format: int) -> dict[Any, Any]:
        return migrate_format_1(memory)

    def _prepare_context(self, round: Round) -> RoundContext:
        """Do the round's shared work, and keep it in `round.cache` for the later stages."""
        probe_set, history = get_probe_set(round, self.config), DetectionHistory(round.memory, self.config)
        context = self._measure_round(round, RoundContext.prepare(round, probe_set, round.seed_for("search")))
        for detector in select_supported(self.detectors, probe_set):
            context.shared[detector.name] = detector.prepare(context, history.get_detector_memory(detector.name))
        return context

    def _build_scorer(self, round: Round, searched: Collection[ClientId]) -> Callable[..., Detections]:
        context, history = round.cache["context"], DetectionHistory(round.memory, self.config)
        searches = {client: history.get_known_triggers(client) for client in searched}
        if searched and "dense" in context.probe_set.input_types:
            context.prepare_search()
        # A reply's running statistics depend on its label distribution, so they are bounded instead of inspected.
        ignored_keys = [*get_key_roles(round, context.probe_set).running_buffers, *round.cache["untrained keys"]]
        return partial(_inspect_reply, context, self.detectors, ignored_keys, searches)

    def _search_suspects(self, round: Round, scores: Mapping[ClientId, Detections]) -> dict[ClientId, Detections]:
        """Return `scores` with a trigger search of each remaining reply that label energy does not clear."""
        context, history = round.cache["context"], DetectionHistory(round.memory, self.config)
        if not (remaining := [client for client in scores if client not in round.cache["searched"]]):
            return dict(scores)
        detections = {client: found[_SCREEN.name] for client, found in scores.items() if _SCREEN.name in found}
        z_scores = _SCREEN.screen_replies(context, history.get_detector_memory(_SCREEN.name), detections)
        limit = get_search_score(round, context)
        suspects = [
            client for client in remaining if not -self.config.outlier_z_score < z_scores.get(client, math.inf) < limit
        ]
        inspect_reply = self._build_scorer(round, suspects)
        return {**scores, **{c: inspect_reply(c, round.replies[c], scores[c]) for c in suspects}}

    def _build_calibrator(self, round: Round, client: ClientId) -> Calibrator:
        context, samples = round.cache["context"], DetectionHistory(round.memory, self.config).get_statistics(client)
        detectors = select_supported(self.detectors, context.probe_set)
        is_anchored = not context.has_constant_output
        return Calibrator(detectors, samples, self.config, self.false_alarm_rate, is_anchored=is_anchored)

    def _assess_replies(self, round: Round, scores: Mapping[ClientId, Detections]) -> dict[ClientId, Assessment]:
        """Add this round's detections to the history, and return their assessments in ascending order of score.

        In that order the highest scores decide which triggers are kept, whatever the ids.
        """
        context, history = round.cache["context"], DetectionHistory(round.memory, self.config)
        detections: dict[ClientId, dict[str, Detection]] = {client: {} for client in scores}
        for detector in select_supported(self.detectors, context.probe_set):
            name, memory = detector.name, history.get_detector_memory(detector.name)
            own = {client: by_name[name] for client, by_name in scores.items() if name in by_name}
            for client, detection in detector.update_memory(context, memory, own).items():
                detections[client][name] = detection
        norms = context.norms
        round.memory["norm history"] = norms.history
        if norms.has_shifted:  # the statistics depend on the learning rate too
            history.clear_statistics()
        history.add_statistics({c: found for c, found in detections.items() if c not in norms.idle}, round.evicted)
        assessments = {c: self._build_calibrator(round, c).assess_detections(detections[c]) for c in scores}
        return dict(sorted(assessments.items(), key=lambda item: (not math.isnan(item[1].score), item[1].score)))

    def _measure_round(self, round: Round, context: RoundContext) -> RoundContext:
        """Return `context` with the replies' norms. Keep it and the untrained keys in `round.cache`."""
        roles = get_key_roles(round, context.probe_set)
        context = round.cache["context"] = replace(context, norms=measure_norms(round, context))
        round.cache["untrained keys"] = find_untrained_keys(round, roles, context.norms.idle, self.config)
        return context

    def _clip_reply(self, round: Round, reply: State) -> State:
        reply = restore_untrained(round, reply, round.cache["untrained keys"])
        roles, norms = get_key_roles(round, round.cache["context"].probe_set), round.cache["context"].norms
        if roles.unused_parameters and sum(map(len, norms.history)) < self.config.quorum:
            reply = clip_unused_parameters(round, reply, roles, self.config)
        return round.clip_update(reply, self.config.clipping_norm * norms.typical)

    def _reject_inconsistent(
        self, round: Round, verdicts: dict[ClientId, Verdict], known_changes: Mapping[ClientId, Tensor] | None = None
    ) -> list[Verdict]:
        """Apply the consistency tests to the replies in which no backdoor was found, and return all verdicts."""
        scored = [
            client for client, verdict in verdicts.items() if verdict.accepted and not math.isnan(verdict.score or 0)
        ]
        replies = {
            c: self._clip_reply(round, round.replies[c]) for c in scored if c not in round.cache["context"].norms.idle
        }
        results = check_consistency(round, round.cache["context"], replies, known_changes or {})
        for client, (reason, factor, probes) in results.items():
            if reason is None:
                verdicts[client] = reduce_weight(
                    verdicts[client], factor, "it resembles noise or flipped signs or labels"
                )
            else:
                verdicts[client] = replace(
                    verdicts[client], accepted=False, reason=reason, detector="consistency", probes=probes
                )
        round.cache["weight factors"] = {c: verdict.evidence.get("weight_factor", 1) for c, verdict in verdicts.items()}
        return list(verdicts.values())


def _inspect_reply(
    context: RoundContext,
    detectors: Sequence[Detector],
    ignored_keys: Collection[str],
    searches: Mapping[ClientId, Sequence[TriggerCandidate]],
    client: ClientId,
    reply: State,
    earlier: Detections | None = None,
) -> Detections:
    """Run the trigger-free detectors unless `earlier` holds their results, and the trigger search if it is selected.

    `searches` holds the known triggers of each client that is selected for a search.
    """
    round, config, norms = context.round, context.config, context.norms
    norm = norms.by_client[client] and norms.by_client[client] / norms.typical
    state = restore_untrained(round, reply, ignored_keys)
    amplified_norm = min(max(config.scale_factor * norm, 1), config.max_amplified_norm)
    compare = partial(
        Comparison.build, context, state, min(amplified_norm / norm, config.max_scale_factor) if norm else 1
    )
    is_searched, known_triggers = client in searches, searches.get(client, ())
    inverters = [detector for detector in detectors if isinstance(detector, TriggerDetector)]
    selected = [each for each in detectors if (is_searched if each in inverters else earlier is None)]
    inspection = Inspection(context, client, state, compare, known_triggers, dict(earlier or {}))
    detections = run_detectors(inspection, selected)
    if norm <= config.boosted_norm or not is_searched:
        return detections
    rescaled = round.scale_update(state, 1 / norm)
    compare = partial(Comparison.build, context, rescaled, config.scale_factor)
    inspection = Inspection(context, client, state, compare, known_triggers, dict(detections))
    repeated = run_detectors(inspection, inverters)
    return {name: select_strongest([detections.get(name, other), other]) for name, other in repeated.items()}
