"""Turns the features of label energy into one score for each label, relative to recent replies."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedward.defences.contrast.config import ENERGY_FEATURES, ContrastConfig

WEIGHTS, _PRIOR_SCALES = torch.tensor(list(ENERGY_FEATURES.values())).T
_ENERGY_INDEX = list(ENERGY_FEATURES).index("spike_energy")


class FeatureNull(NamedTuple):
    """The location and scale of each feature over honest replies."""

    location: Tensor
    scale: Tensor
    knee: float
    weights: Tensor

    @classmethod
    def fit(cls, samples: Tensor, config: ContrastConfig, *, is_text: bool = False) -> "FeatureNull":
        """Fit to `samples` (replies, features), without those that score far above the 20th percentile.

        That percentile is honest even where most replies are not.
        """
        unused = {*config.unused_features, *(config.unused_text_features if is_text else ())}
        weights = WEIGHTS * torch.tensor([name not in unused for name in ENERGY_FEATURES])
        weights *= WEIGHTS.norm() / weights.norm()
        null = cls(samples.quantile(0.5, 0), _PRIOR_SCALES, config.feature_knee, weights)
        scores = null.compute_scores(samples)
        is_inlier = scores <= scores.quantile(0.2, interpolation="lower") + config.outlier_z_score
        inliers = samples[is_inlier].sort(0).values  # so that rounding does not depend on the order of the replies
        # A geometric mean with the prior. The features' tails differ between models, so the prior keeps some weight.
        trust = 0.75 * (len(inliers) - 1) / (len(inliers) + config.prior_scale_weight)
        ratio = (inliers.std(0, correction=0) / _PRIOR_SCALES).clamp_min(0.3)
        return null._replace(location=inliers.quantile(0.5, 0), scale=_PRIOR_SCALES * ratio**trust)

    def standardise(self, features: Tensor) -> Tensor:
        return self.knee * ((features - self.location) / self.scale / self.knee).asinh()

    def compute_scores(self, features: Tensor) -> Tensor:
        """Return a score, about standard normal for honest replies, from `features` (..., features)."""
        return (self.standardise(features) * self.weights).sum(-1)


def select_top_label(features: Tensor) -> int:
    """Return the label with the largest spike, from `features` (labels, features)."""
    if len(features) == 2:  # two labels share one spike, so the signed features decide
        return int((features @ (WEIGHTS / _PRIOR_SCALES)).argmax())
    return int(features[:, _ENERGY_INDEX].argmax())
