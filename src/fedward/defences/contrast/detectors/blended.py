"""Detects a faint pattern that is blended into the whole input."""

from collections.abc import Sequence

from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.detectors.base import NullPrior, TriggerDetector
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.inversion.dense import invert_dense_triggers
from fedward.defences.contrast.triggers import Detection, TriggerCandidate, select_strongest


class BlendedDetector(TriggerDetector):
    name = "blended"
    prior = NullPrior(median=2.2, min_median=1.3, min_scale=0.4)  # some honest clients lift a blend in every round
    input_types = frozenset({"dense"})

    def detect(self, inspection: Inspection) -> Detection:
        comparison, (_, blends) = inspection.comparison, inspection.compute_once(invert_dense_triggers)
        return select_strongest(map(comparison.discount_new_label, self.measure_triggers(comparison, blends)))

    def measure_triggers(self, comparison: Comparison, triggers: Sequence[TriggerCandidate]) -> list[Detection]:
        return comparison.measure_dense_lifts(triggers, comparison.blend_responses)
