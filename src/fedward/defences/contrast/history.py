"""Contrast's saved history: recent statistics, each client's CUSUM statistic, and known triggers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedward.core.records import ClientId, Verdict
from fedward.defences.contrast.calibration import Assessment, compute_log_statistic
from fedward.defences.contrast.config import ContrastConfig
from fedward.defences.contrast.probes.probe_set import ProbeSet
from fedward.defences.contrast.retention import select_recent_rounds, select_top_clients
from fedward.defences.contrast.triggers import Detection, TriggerCandidate
from fedward.tasks.base import Target

# Limits on saved state, for each ranking of the clients' records. A trigger is as large as an input.
_MAX_RECORDS, _MAX_RECORD_TRIGGERS = 128, 6
# New ids cannot displace the oldest records, and the oldest cannot keep new suspects out.
_RECORD_RANKINGS = (
    lambda record: (-record["first round"], record["level"], record["score"]),
    lambda record: (record["round"], record["level"], record["score"]),
    lambda record: (record["level"], -record["first round"], record["score"]),
)


class DetectionHistory:
    """A view of the defence's memory. Everything in it is stored by detector name."""

    def __init__(self, memory: dict[Any, Any], config: ContrastConfig, round_number: int = 0) -> None:
        self._memory, self._config, self._round_number = memory, config, round_number
        self._records: dict[ClientId, dict[str, Any]] = memory.setdefault("suspicion", {})

    def get_detector_memory(self, name: str) -> dict[str, Any]:
        return self._memory.setdefault("detectors", {}).setdefault(name, {})

    def get_client_trigger(self, client: ClientId) -> TriggerCandidate | None:
        """Return the trigger that last raised the client's CUSUM statistic."""
        fields = self._records.get(client, {}).get("trigger")
        return None if fields is None else TriggerCandidate(*fields)

    def get_known_triggers(self, client: ClientId) -> list[TriggerCandidate]:
        """Return the triggers of recent rejections, and the client's own."""
        own, shared = self.get_client_trigger(client), self._get_shared_triggers()
        return shared if own is None or any(own[:2] == other[:2] for other in shared) else [*shared, own]

    def get_statistics(self, excluded_client: ClientId | None = None) -> list[dict[str, float]]:
        """Return recent log statistics. A client's own would let it raise its threshold."""
        rounds = self._memory.get("statistics", [])
        return [values for entries in rounds for client, values in entries.items() if client != excluded_client]

    def add_statistics(
        self, detections: Mapping[ClientId, Mapping[str, Detection]], evicted: Collection[ClientId]
    ) -> None:
        """Append one round's statistics, and drop those of `evicted` clients and of old rounds."""
        entries = {}
        for client, by_name in detections.items():
            values = {name: compute_log_statistic(detection, self._config) for name, detection in by_name.items()}
            if all(map(math.isfinite, values.values())):
                entries[client] = values
        rounds = [*self._memory.get("statistics", []), entries]
        rounds = [{client: values for client, values in each.items() if client not in evicted} for each in rounds]
        self._memory["statistics"] = select_recent_rounds(rounds, self._config.history_size)

    def issue_verdict(
        self, client: ClientId, assessment: Assessment, probe_set: ProbeSet, *, may_evict: bool = True
    ) -> Verdict:
        """Add one reply to the client's record, and return the verdict on it."""
        config, (_, detection, score, threshold, *_) = self._config, assessment
        level = self._update_cusum(client, assessment)
        if detection.trigger and score > threshold + config.certainty_margin:
            others = [other for other in self._get_shared_triggers() if other[:2] != detection.trigger[:2]]
            self._memory["triggers"] = [detection.trigger, *others][: config.known_trigger_count]
        if score > threshold:
            verdict = build_rejection(client, assessment, probe_set)
        elif level >= config.cusum_rejection:
            record, trigger = self._records[client], self.get_client_trigger(client)
            target = Target(*record.get("target") or probe_set.task.describe_target(record["label"]))
            reason = f"this client's recent replies pointed to a backdoor for {target.description}"
            reason += f": {trigger.describe(probe_set)}" if trigger and trigger.tokens else ""
            verdict = Verdict(client, False, reason, score, threshold, detector=record["detector"])
            verdict = _attach_findings(verdict, target, trigger, record["probes"], probe_set)
        else:
            verdict = Verdict(client, True, "no sign of a backdoor beyond what honest training gives", score, threshold)
        if may_evict and level >= config.cusum_eviction and score > threshold + config.certainty_margin:
            verdict = replace(verdict, evict=True, reason=f"{verdict.reason}, as in earlier rounds")
        evidence = {"lift": detection.statistic, "suspicion": level, "suspicion_threshold": config.cusum_eviction}
        evidence |= {f"{name}_score": z_score for name, z_score in assessment.z_scores.items()}
        # A backdoor that gets in hides its sender, so a reply in doubt counts less.
        factor = max((threshold - assessment.doubt - level) / config.doubt_range, config.min_weight_factor)
        cause = "its score is near the threshold"
        return reduce_weight(replace(verdict, evidence=evidence), factor, cause)

    def list_suspects(self) -> list[ClientId]:
        """Return the clients whose CUSUM statistic is high enough to reject their replies."""
        return [client for client, record in self._records.items() if record["level"] >= self._config.cusum_rejection]

    def limit_records(self) -> None:
        """Delete the least important records, and keep a trigger only in the most important ones."""
        with_trigger = select_top_clients(self._records, _MAX_RECORD_TRIGGERS, *_RECORD_RANKINGS)
        for client in self._records.keys() - with_trigger:
            self._records[client]["trigger"] = None
        for client in self._records.keys() - select_top_clients(self._records, _MAX_RECORDS, *_RECORD_RANKINGS):
            del self._records[client]

    def clear_statistics(self) -> None:
        self._memory["statistics"] = []

    def clear_client(self, client: ClientId) -> None:
        self._records.pop(client, None)

    def _get_shared_triggers(self) -> list[TriggerCandidate]:
        return [TriggerCandidate(*fields) for fields in self._memory.get("triggers", [])]

    def _update_cusum(self, client: ClientId, assessment: Assessment) -> float:
        config, (detector, detection, score, threshold, *_) = self._config, assessment
        record = self._records.pop(client, {"level": 0.0, "first round": self._round_number})
        level, step = record["level"], score - threshold + config.cusum_margin
        if step > 0:
            record |= {
                "round": self._round_number,
                "score": score,
                "label": detection.label,
                "detector": detector.name,
                "trigger": detection.trigger,
                "probes": detection.probes,
                "target": detection.target,
            }
        min_step, max_step = config.cusum_step_range
        level = min(level + min(max(step, min_step), max_step), config.cusum_eviction)
        if not level > 0:
            return 0.0
        self._records[client] = {**record, "level": level}
        return float(level)


def build_rejection(client: ClientId, assessment: Assessment, probe_set: ProbeSet) -> Verdict:
    detector, detection, score, threshold, *_ = assessment
    reason = f"{detector.describe(detection, probe_set)} (score {score:.1f}, threshold {threshold:.1f})"
    verdict = Verdict(client, False, reason, score, threshold, detector=detector.name)
    return _attach_findings(verdict, detection.get_target(probe_set), detection.trigger, detection.probes, probe_set)


def reduce_weight(verdict: Verdict, factor: float, cause: str) -> Verdict:
    """Return `verdict`, with its weight multiplied by `factor` if it is accepted and `factor` is below 1."""
    if not (verdict.accepted and factor < 1):
        return verdict
    evidence = {**verdict.evidence, "weight_factor": factor * verdict.evidence.get("weight_factor", 1)}
    reason = f"{verdict.reason}; its weight is multiplied by {factor:.2g}, as {cause}"
    return replace(verdict, reason=reason, evidence=evidence)


def _attach_findings(
    verdict: Verdict, target: Target, trigger: TriggerCandidate | None, probes: Sequence[int], probe_set: ProbeSet
) -> Verdict:
    return replace(
        verdict,
        target=target.index,
        direction=target.direction,
        forced_text=target.text,
        nearest_probes=tuple(target.nearest_probes),
        probes=tuple(probes),
        trigger=None if trigger is None else trigger.render_change(probe_set),
        words=tuple(target.words) if trigger is None else trigger.decode_words(probe_set),
    )
