"""Converts named statistics to z-scores, using recent replies of which most may be poisoned."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedward.defences.contrast.config import ContrastConfig
from fedward.defences.contrast.detectors.base import Detector, NullPrior
from fedward.defences.contrast.triggers import Detection


class NullDistribution(NamedTuple):
    """Student's t-distribution of one detector's log statistic over honest replies."""

    location: float
    scale: float
    degrees_of_freedom: float

    @classmethod
    def fit(cls, prior: NullPrior, samples: np.ndarray, config: ContrastConfig) -> "NullDistribution":
        """Start at the 20th percentile, which is honest even where most replies are not, and exclude outliers."""
        prior_location = math.log(prior.median)
        location_weight, scale_weight = config.prior_location_weight, config.prior_scale_weight

        def clamp_location(location: float) -> float:
            return min(max(location, math.log(prior.min_median)), prior_location + math.log(prior.max_median_ratio))

        location, scale = prior_location, prior.scale
        if len(samples):
            location = clamp_location(float(np.quantile(samples, 0.2, method="lower")) + 0.84 * scale)
        for _ in range(3):
            inliers = samples[samples < location + config.outlier_z_score * scale]
            count, median = len(inliers), float(np.median(inliers)) if len(inliers) else location
            location = clamp_location((count * median + location_weight * prior_location) / (count + location_weight))
            # Only the upper tail matters, and the lower one is longer.
            excess = inliers[inliers > location] - location
            variance = (math.fsum(np.square(excess)) + scale_weight * prior.scale**2) / (len(excess) + scale_weight)
            scale = min(max(math.sqrt(variance), prior.min_scale), prior.max_scale)
        return cls(location, scale * math.sqrt(1 + 1 / (count + location_weight)), count / 2 + 2 * scale_weight)


class Assessment(NamedTuple):
    """A reply's highest z-score, with its detection or with one that recovered a trigger for the same label."""

    detector: Detector
    detection: Detection
    score: float  # NaN if any statistic overflowed
    threshold: float
    z_scores: Mapping[str, float]  # by detector
    doubt: float  # the highest z-score after adding each detector's `doubt_margin`


class Calibrator:
    """The null distribution of each detector, and the z-score that honest replies exceed at `false_alarm_rate`."""

    def __init__(
        self,
        detectors: Sequence[Detector],
        history: Sequence[Mapping[str, float]],
        config: ContrastConfig,
        false_alarm_rate: float,
        *,
        is_anchored: bool = True,
    ) -> None:
        """Fit to the log statistics in `history`. Unless `is_anchored`, a location has no upper limit."""
        from scipy.special import stdtrit

        self._detectors, self._config = {detector.name: detector for detector in detectors}, config
        self._nulls = {}
        for name, detector in self._detectors.items():
            prior = detector.prior if is_anchored else detector.prior._replace(max_median_ratio=math.inf)
            samples = np.array([statistics[name] for statistics in history if name in statistics])
            self._nulls[name] = NullDistribution.fit(prior, samples, config)
        degrees_of_freedom = min(null.degrees_of_freedom for null in self._nulls.values())
        self.threshold = -float(stdtrit(degrees_of_freedom, false_alarm_rate / len(detectors)))

    def assess_detections(self, detections: Mapping[str, Detection]) -> Assessment:
        z_scores = {}
        for name, detection in detections.items():
            value = compute_log_statistic(detection, self._config) - math.log(detection.discount)
            z_scores[name] = (value - self._nulls[name].location) / self._nulls[name].scale
        scores = {name: self._detectors[name].combine_scores(z_scores, detections, self._config) for name in detections}
        name = top = list(scores)[int(np.argmax(list(scores.values())))]
        if detections[top].trigger is None:  # a trigger explains a rejection better, and can be unlearnt
            recovered = [
                other
                for other, detection in detections.items()
                if detection.trigger is not None and detection.label == detections[top].label
                if scores[other] > self.threshold - self._config.cusum_margin
            ]
            name = max(recovered, key=scores.__getitem__, default=top)
        doubt = max(score + self._detectors[each].doubt_margin for each, score in scores.items())
        return Assessment(self._detectors[name], detections[name], float(scores[top]), self.threshold, z_scores, doubt)


def compute_log_statistic(detection: Detection, config: ContrastConfig) -> float:
    return math.log(max(detection.statistic, config.min_statistic)) if math.isfinite(detection.statistic) else math.nan
