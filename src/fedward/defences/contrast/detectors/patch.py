"""Detects a trigger that replaces a small part of the input."""

from collections.abc import Sequence

from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.detectors.base import NullPrior, TriggerDetector
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.inversion.dense import invert_dense_triggers
from fedward.defences.contrast.triggers import Detection, TriggerCandidate


class PatchDetector(TriggerDetector):
    name = "patch"
    prior = NullPrior(median=1.7, min_median=1.0, min_scale=0.3)
    input_types = frozenset({"dense"})

    def detect(self, inspection: Inspection) -> Detection:
        return inspection.compute_once(rank_patches)[0]

    def measure_triggers(self, comparison: Comparison, triggers: Sequence[TriggerCandidate]) -> list[Detection]:
        return comparison.measure_dense_lifts(triggers, comparison.patch_responses)


def rank_patches(inspection: Inspection) -> list[Detection]:
    """Return the optimised patches, strongest first."""
    comparison, (patches, _) = inspection.comparison, inspection.compute_once(invert_dense_triggers)
    detections = map(comparison.discount_new_label, PatchDetector().measure_triggers(comparison, patches))
    return sorted(detections, key=lambda detection: -detection.statistic)
