"""The ROC curve of a defence's scores, with poisoned updates as the positive class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class RocCurve(NamedTuple):
    fpr: np.ndarray
    tpr: np.ndarray

    @property
    def area(self) -> float:
        return float(np.trapezoid(self.tpr, self.fpr))

    def get_tpr(self, max_fpr: float) -> float:
        """Return the highest true positive rate of any threshold whose false positive rate is at most `max_fpr`."""
        return float(self.tpr[self.fpr <= max_fpr].max())


def compute_roc(scores: Sequence[tuple[bool, float]]) -> RocCurve | None:
    """Return the curve of (is poisoned, score) pairs, if both classes occur. Importing scikit-learn's costs 1 s."""
    classes = [np.sort([score for label, score in scores if label == poisoned]) for poisoned in (False, True)]
    if not all(map(len, classes)):
        return None
    thresholds = np.append(np.inf, np.unique(np.concatenate(classes))[::-1])
    return RocCurve(*((len(values) - np.searchsorted(values, thresholds)) / len(values) for values in classes))
