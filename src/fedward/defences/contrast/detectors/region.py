"""Detects a patch, a faint pattern or a word that erases or relabels a class at other positions of the output."""

import math
from collections.abc import Mapping, Sequence

from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.config import ContrastConfig
from fedward.defences.contrast.context import RandomPerturbations
from fedward.defences.contrast.detectors.base import NullPrior, TriggerDetector
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.inversion.dense import optimise_triggers
from fedward.defences.contrast.inversion.tokens import TokenSearch
from fedward.defences.contrast.position_comparison import PositionComparison
from fedward.defences.contrast.probes.probe_set import ProbeSet
from fedward.defences.contrast.triggers import ANY_DIRECTION, Detection, TriggerCandidate, select_strongest
from fedward.tasks.segmentation import Segmentation

AREA_RANGE = (0.08, 0.04)  # larger than for a classifier, as honest predictions elsewhere hardly depend on a patch
_FLIP_FLOOR = 0.04  # added to the flipped fraction, whose logarithm is noise near zero
_STARTS_PER_CLASS = 2
OPACITY_FACTOR = 0.5  # at a classifier's opacity, an optimised blend flips most of an honest model's predictions
_NAMING_Z_SCORE = 1.5


class RegionDetector(TriggerDetector):
    """The statistic is 1 if no prediction flips, and 26 if a whole class does."""

    name = "region"
    prior = NullPrior(median=1.8, min_median=1.4, min_scale=0.3, max_scale=0.45, max_median_ratio=2.0)
    verified_detectors = frozenset({"patch", "word", "phrase"})

    def supports(self, probe_set: ProbeSet) -> bool:
        return isinstance(probe_set.task, Segmentation) and super().supports(probe_set)

    def detect(self, inspection: Inspection) -> Detection | None:
        comparison, config = inspection.compute_once(_compare_positions), inspection.context.config
        if not (triggers := self.select_triggers(inspection, comparison)):
            return None
        peaks = comparison.measure_flips(triggers, slice(config.test_count)).fractions.amax((1, 2))
        finalists = [triggers[index]._replace(detector=self.name) for index in peaks.topk(min(2, len(peaks))).indices]
        return select_strongest(self.measure_triggers(comparison, finalists))

    def select_triggers(self, inspection: Inspection, comparison: PositionComparison) -> list[TriggerCandidate]:
        context, config = inspection.context, inspection.context.config
        found = [detection.trigger for detection in inspection.detections.values() if detection.trigger]
        triggers = [t for t in found if t.detector in self.verified_detectors]
        triggers += inspection.get_known_triggers(self.name)
        if "dense" in context.probe_set.input_types:
            starts = _select_starts(comparison, "patch", context.patches, config.patch_direction_count)
            triggers += starts[::_STARTS_PER_CLASS] + optimise_triggers(comparison, starts, area_range=AREA_RANGE)
        if "text" in context.probe_set.input_types:
            tokens, identity = inspection.compute_once(TokenSearch).ranked_tokens, context.probe_set.identity
            words = [TriggerCandidate(self.name, ANY_DIRECTION, *identity, (token,)) for token in tokens]
            peaks = comparison.measure_flips(words, slice(-config.token_budget[1], None)).fractions.amax((1, 2))
            triggers += [words[index] for index in peaks.topk(min(config.token_finalist_count, len(words))).indices]
        return triggers

    def measure_triggers(self, comparison: Comparison, triggers: Sequence[TriggerCandidate]) -> list[Detection]:
        if not isinstance(comparison, PositionComparison):
            comparison = PositionComparison.from_state(comparison.context, comparison.sent_state)
        detections = []
        for trigger, areas, fractions in zip(triggers, *comparison.measure_flips(triggers, slice(None)), strict=True):
            # The class that changes by the largest fraction, and the one that it exchanges most positions with.
            is_loss = fractions[0].max() >= fractions[1].max()
            losses, gains = (fractions[0], areas[1]) if is_loss else (areas[0], fractions[1])
            source, destination = int(losses.argmax()), int(gains.argmax())
            label = source if destination == comparison.background else destination
            effect = f"erases class {source}" if label == source else f"relabels class {source} as class {label}"
            if source == comparison.background:
                effect = f"adds class {label}"
            statistic = 1 + float(fractions.max().clamp_min(0)) / _FLIP_FLOOR
            trigger = trigger._replace(detector=self.name, direction=source)
            detections.append(Detection(statistic, label, trigger, features=effect))
        return detections

    def combine_scores(
        self, z_scores: Mapping[str, float], detections: Mapping[str, Detection], config: ContrastConfig
    ) -> float:
        """Take over a higher score of a detector that reads pooled logits, which cannot tell which class is erased."""
        pooled = [z_score for name, z_score in z_scores.items() if not name.startswith(RegionDetector.name)]
        z_score = z_scores[self.name]
        return max([z_score, *(math.nextafter(z, math.inf) for z in pooled)]) if z_score > _NAMING_Z_SCORE else z_score

    def describe(self, detection: Detection, probe_set: ProbeSet) -> str:
        assert detection.trigger is not None
        return f"{detection.trigger.describe(probe_set)} {detection.features} in this reply, but not in the reference"


class BlendedRegionDetector(RegionDetector):
    name = "region-blended"
    # An honest client that trains far longer than the others can lose half of a class under a blend.
    prior = NullPrior(median=3.0, min_median=2.5, min_scale=0.6, scale=0.6)
    input_types = frozenset({"dense"})
    verified_detectors = frozenset({"blended"})

    def select_triggers(self, inspection: Inspection, comparison: PositionComparison) -> list[TriggerCandidate]:
        context = inspection.context
        starts = _select_starts(comparison, "blended", context.blends, context.config.blend_output_count)
        starts = [start._replace(mask=OPACITY_FACTOR * start.mask) for start in starts]
        return optimise_triggers(comparison, [], starts) + inspection.get_known_triggers(self.name)


def _compare_positions(inspection: Inspection) -> PositionComparison:
    is_rescaled = RegionDetector.name in inspection.detections  # the second inspection of a boosted update
    state = inspection.comparison.sent_state if is_rescaled else inspection.reply
    return PositionComparison.from_state(inspection.context, state)


def _select_starts(
    comparison: PositionComparison, detector: str, samples: RandomPerturbations, class_count: int
) -> list[TriggerCandidate]:
    """Return the random perturbations with the largest gaps, for the `class_count` classes that respond most."""
    best, (masks, patterns) = (
        comparison.compute_random_responses(samples).topk(_STARTS_PER_CLASS, 0),
        samples.perturbations,
    )
    return [
        TriggerCandidate(detector, label, masks[index], patterns[index])
        for label in best.values[0].topk(min(class_count, best.values.shape[1])).indices.tolist()
        for index in best.indices[:, label]
    ]
