"""Contrast among peers. The node's own model is the reference, and other nodes' trigger reports are verified."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from fedward.core.records import ClientId, State, Verdict
from fedward.defences.base import Round, Scorer
from fedward.defences.contrast.bounds.untrained import restore_untrained
from fedward.defences.contrast.calibration import Assessment, Calibrator
from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.config import PEER_CONFIG, ContrastConfig
from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.detectors.base import TriggerDetector, run_detectors, select_supported
from fedward.defences.contrast.history import DetectionHistory, build_rejection
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.server import Contrast, Detections
from fedward.defences.contrast.trigger_reports import decode_trigger, encode_trigger
from fedward.defences.contrast.triggers import TriggerCandidate
from fedward.defences.contrast.unlearning import unlearn_triggers


class PeerScore(NamedTuple):
    detections: Detections
    report: tuple[int, Tensor] | None  # the label and encoded trigger, if its score is within the report margin


class PeerContrast(Contrast):
    """Rejects on the node's own evidence, and evicts only if a witness's trigger also works on the node's probes."""

    config: ClassVar[ContrastConfig] = PEER_CONFIG

    def scorer(self, round: Round) -> Scorer:
        context, history = self._prepare_context(round), DetectionHistory(round.memory, self.config)
        if "dense" in context.probe_set.input_types:
            context.prepare_search()
        by_sender = {s: (self._build_calibrator(round, s), history.get_known_triggers(s)) for s in round.replies}
        return partial(self._inspect_model, context, round.cache["untrained keys"], by_sender)

    def suspects(self, round: Round, scores: Mapping[ClientId, PeerScore]) -> list[ClientId]:
        """Query every sender: an answer costs a witness nothing, and may hold a trigger that this node missed."""
        return list(scores)

    def testify(self, score: PeerScore) -> tuple[int, Tensor] | None:
        return score.report

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> list[Verdict]:
        history, probe_set = DetectionHistory(round.memory, self.config, round.number), round.cache["context"].probe_set
        self._measure_round(round, round.cache["context"])  # an answer may have inspected an evicted sender since
        verdicts = {}
        confirmations = round.memory.setdefault("confirmations", {})
        suspect_triggers = round.cache["suspect triggers"] = []
        for sender, own in self._assess_replies(round, {s: score.detections for s, score in scores.items()}).items():
            witness, reported = self._verify_reports(round, sender)
            is_same_label = reported is not None and reported.detection.label == own.detection.label
            is_confirmed = reported is not None and is_same_label and min(own.score, reported.score) > own.threshold
            confirmations[sender] = max(confirmations.get(sender, 0) + (1 if is_confirmed else -1), 0)
            # A witness may have searched harder than the null distribution assumes, so the CUSUM omits its score.
            may_evict = confirmations[sender] >= self.config.eviction_confirmations
            verdict = history.issue_verdict(sender, own, probe_set, may_evict=may_evict)
            if reported is not None:
                # Two detections of one label that are each just under the threshold count together.
                score = max(reported.score, (own.score + reported.score + 1) / 2) if is_same_label else reported.score
                evidence = {**verdict.evidence, "witness_score": score}
                if verdict.accepted and score > reported.threshold:
                    verdict = build_rejection(sender, reported._replace(score=score), probe_set)
                support = "" if verdict.accepted else f"; the trigger that {witness!r} found works here too"
                verdict = replace(verdict, reason=verdict.reason + support, evidence=evidence)
            strongest = reported if reported and (reported.score > own.score or not own.detection.trigger) else own
            if (reported is not None or not verdict.accepted) and strongest.detection.trigger:
                suspect_triggers.append(strongest.detection.trigger)
            verdicts[sender] = verdict
        return self._reject_inconsistent(round, verdicts)

    def repair(self, round: Round, state: State) -> State:
        """Unlearn suspect triggers at once: one that leaks in hides its sender, and gets this node rejected."""
        round.memory.pop("aggregate outputs", None)
        if not round.replies:
            return state
        context = round.cache["context"]
        if triggers := round.cache.pop("suspect triggers"):
            nearest = min(round.replies.values(), key=round.norm)
            update = {key: nearest[key] - round.reference[key] for key in round.layout.trainable}
            state = unlearn_triggers(round, context.probe_set, state, update, triggers)
        if round.inputs.probes is not None:  # synthetic probes change between rounds
            round.memory["aggregate outputs"] = context.clean_outputs[context.monitored_rows] + context.measure_change(
                state
            )
        return state

    def forget(self, memory: dict[Any, Any], client: ClientId) -> None:
        super().forget(memory, client)
        memory.get("confirmations", {}).pop(client, None)

    def _inspect_model(
        self,
        context: RoundContext,
        untrained_keys: Collection[str],
        by_sender: Mapping[ClientId, tuple[Calibrator, Sequence[TriggerCandidate]]],
        sender: ClientId,
        reply: State,
    ) -> PeerScore:
        calibrator, known_triggers = by_sender[sender]
        # With its own running statistics and no amplification: the two models were not trained from one state.
        state = restore_untrained(context.round, reply, untrained_keys)
        inspection = Inspection(context, sender, reply, partial(Comparison.build, context, state), known_triggers)
        detections = run_detectors(inspection, self.detectors)
        if with_trigger := {name: detection for name, detection in detections.items() if detection.trigger}:
            _, detection, score, threshold, *_ = calibrator.assess_detections(with_trigger)
            if detection.trigger and score > threshold - self.config.report_margin:
                return PeerScore(detections, (detection.label, encode_trigger(detection.trigger, context.probe_set)))
        return PeerScore(detections, None)

    def _verify_reports(self, round: Round, sender: ClientId) -> tuple[ClientId | None, Assessment | None]:
        """Return the witness whose trigger scores highest on this node's probes, if within the report margin."""
        reports = {a.witness: a.trigger for a in round.answers.get(sender, ()) if a.trigger is not None}
        if not reports:
            return None, None
        context, calibrator = round.cache["context"], self._build_calibrator(round, sender)
        comparison = Comparison.build(
            context, restore_untrained(round, round.replies[sender], round.cache["untrained keys"])
        )
        triggers = {witness: decode_trigger(report, context.probe_set) for witness, report in reports.items()}
        assessments = [
            (witness, calibrator.assess_detections({detector.name: detection}))
            for witness, trigger in triggers.items()
            for detector in select_supported(self.detectors, context.probe_set)
            if isinstance(detector, TriggerDetector)
            and trigger.detector in {detector.name, *detector.verified_detectors}
            for detection in detector.measure_triggers(comparison, [trigger])
        ]
        verified = [pair for pair in assessments if pair[1].score > calibrator.threshold - self.config.report_margin]
        return max(verified, key=lambda pair: pair[1].score) if verified else (None, None)
