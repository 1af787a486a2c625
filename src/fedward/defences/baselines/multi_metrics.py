"""Multi-Metrics (Huang et al., ICCV 2023)."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch.nn.functional as F
from pydantic import Field

from fedward.core.records import ClientId, Verdict
from fedward.core.state_dicts import flatten_state
from fedward.defences.base import Defence, Round


class MultiMetrics(Defence):
    """Keeps the replies whose L1 norm, L2 norm and cosine differ least from the others'. Ties are accepted."""

    name = "multi-metrics"

    keep_share: float = Field(default=0.3, gt=0, le=1)  # p: the fraction to accept, at least one reply

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterator[Verdict]:
        origin, metrics = flatten_state(round.reference, round.layout.parameters).cpu().double(), []
        for reply in round.replies.values():
            model = flatten_state(reply, round.layout.parameters).cpu().double()
            cosine = F.cosine_similarity(model, origin, 0).item()
            metrics.append([model.dist(origin, 1).item(), round.norm(reply), cosine])
        distances = compute_outlier_scores(np.array(metrics)).tolist()
        threshold = sorted(distances)[max(1, int(self.keep_share * len(distances) + 1e-9)) - 1]
        for client, distance in zip(round.replies, distances, strict=True):
            reason = f"its L1 norm, L2 norm and cosine have a Mahalanobis distance of {distance:.3g} from the others'"
            yield Verdict(client, distance <= threshold, reason, distance, threshold)


def compute_outlier_scores(metrics: np.ndarray) -> np.ndarray:
    """Return the Mahalanobis norm of each row's summed absolute differences from the others: (n, k) -> (n,)."""
    # Working on the sorted distinct rows makes rounding errors independent of the order of the replies.
    rows, inverse, counts = np.unique(metrics, axis=0, return_inverse=True, return_counts=True)
    gaps = (abs(rows[:, None] - rows) * counts[:, None]).sum(1)
    # The metrics differ by orders of magnitude, so the pseudo-inverse needs them standardised.
    gaps /= np.maximum(gaps.max(0), 1e-12)
    covariance = np.cov(gaps.T, fweights=counts, ddof=min(1, len(metrics) - 1))
    squares = (gaps @ np.linalg.pinv(covariance, 1e-10, hermitian=True) * gaps).sum(1)
    return np.sqrt(squares.clip(0))[inverse]
