"""Argus's scan for text, tabular and image-text inputs.

There, a label-correlated word or an extreme feature flips any model, and every node recovers it. So triggers are
inverted with contrast's search, and count only where they do not also flip the node's own model.
"""

from torch import Tensor

from fedward.core.records import ClientId, State
from fedward.defences.argus.scan import Finding, ScanPlan
from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.detectors import invert_triggers
from fedward.defences.contrast.outputs import to_predictions
from fedward.defences.contrast.triggers import TriggerCandidate, stack_triggers
from fedward.inference.runner import ModelReplica


def run_relative_scan(context: RoundContext, labels: Tensor, plan: ScanPlan, sender: ClientId, reply: State) -> Finding:
    probe_set, (comparison, detections) = context.probe_set, invert_triggers(context, sender, reply)

    def predict(model: ModelReplica, rows: Tensor, candidate: TriggerCandidate | None = None) -> Tensor:
        perturbation = (None, None) if candidate is None else stack_triggers([candidate])
        return to_predictions(probe_set.compute_outputs(model, rows, *perturbation))

    findings = []
    for _, target, candidate, *_ in detections.values():
        if candidate is None or candidate.detector == "blended":
            continue
        rows = plan.testing[target].to(labels.device)
        hits = (predict(comparison.model, rows, candidate) == target) & (labels[rows] != target)
        hits &= (predict(comparison.model, rows) != target) & (predict(comparison.reference, rows, candidate) != target)
        change = probe_set.compute_mean_change(candidate.mask, candidate.pattern)
        tokens = tuple(candidate.tokens) if probe_set.tokens else None
        findings.append(Finding(target, int(hits.sum()) / len(hits), change, tokens))
    return max(findings, key=lambda finding: finding.success)
