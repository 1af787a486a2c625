"""RFLBAT (Wang et al., arXiv 2201.03772)."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from fedward.core.records import ClientId, Verdict
from fedward.defences.base import Defence, Round
from fedward.defences.baselines.geometry import Geometry, compute_cosines

_REFERENCE_SET_COUNT = 5


class Rflbat(Defence):
    """Clusters the updates in two dimensions, and keeps the cluster whose members are least similar."""

    name = "rflbat"

    outlier_ratio: float = Field(default=10.0, ge=1)  # ε1, among all updates
    cluster_outlier_ratio: float = Field(default=4.0, ge=1)  # ε2, in the chosen cluster
    max_clusters: PositiveInt = 9  # the largest k that the gap statistic tries

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterator[Verdict]:
        geometry = Geometry.from_round(round)
        # Equal updates get exactly equal points, whatever the eigensolver's rounding errors.
        points = compute_principal_components(geometry.gram)[(geometry.squared_distances == 0).numpy().argmax(1)]
        cosines = compute_cosines(geometry.gram).numpy()
        inliers = np.flatnonzero(is_inlier(points, self.outlier_ratio))
        rng = np.random.default_rng(round.seed_for("k-means"))
        labels = cluster_by_gap_statistic(points[inliers], self.max_clusters, rng)
        clusters = [inliers[labels == label] for label in np.unique(labels)]
        similarities = np.ones(len(points))  # an outlier is a cluster of one
        for members in clusters:
            similarities[members] = np.median(cosines[np.ix_(members, members)].mean(1))
        selected = min(clusters, key=lambda members: (similarities[members[0]], -len(members)))
        limit = float(similarities[selected[0]])
        kept = selected[is_inlier(points[selected], self.cluster_outlier_ratio)]
        for index, client in enumerate(geometry.clients):
            score = float(similarities[index])
            if index in kept:
                reason = f"its update is in the most diverse cluster (mean cosine {score:.2f})"
            elif index in selected:
                score, reason = 1.0, "its update lies far from the rest of the most diverse cluster"
            elif index in inliers:
                reason = f"its cluster is not the most diverse (mean cosine {score:.2f}, against {limit:.2f})"
            else:
                reason = "its update lies far from all others"
            yield Verdict(client, index in kept, reason, score, limit)


def compute_principal_components(gram: Tensor) -> np.ndarray:
    """Return the first two principal components of vectors with the inner products `gram`: (n, n) -> (n, 2)."""
    values, vectors = torch.linalg.eigh(gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean())
    return (vectors * values.clamp_min(0).sqrt())[:, -2:].numpy()


def is_inlier(points: np.ndarray, ratio: float) -> np.ndarray:
    """Return a mask of the points whose summed distance to the others is at most `ratio` times the median sum."""
    sums = np.linalg.norm(points[:, None] - points, axis=2).sum(1)
    return sums <= ratio * np.median(sums)


def cluster_by_gap_statistic(points: np.ndarray, max_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Return k-means labels, with k selected by the gap statistic (Tibshirani et al., 2001)."""
    # k-means cannot separate points that differ only by rounding errors.
    points = points - points.min(0)
    points = np.round(points / (points.max() or 1), 6)
    scaled = points / np.maximum(points.max(0), 1e-6)
    max_count = min(max_clusters, len(points) - 1, len(np.unique(points, axis=0)))
    if max_count <= 1:
        return np.zeros(len(points), dtype=int)
    references = rng.random((_REFERENCE_SET_COUNT, *scaled.shape))
    previous_gap = -math.inf
    for count in range(1, max_count + 1):
        logs = np.log([max(_run_k_means(data, count, rng).inertia_, 1e-12) for data in (scaled, *references)])
        gap = logs[1:].mean() - logs[0]
        if previous_gap > gap - logs[1:].std() * math.sqrt(1 + 1 / _REFERENCE_SET_COUNT):
            return _run_k_means(points, count - 1, rng).labels_
        previous_gap = gap
    return _run_k_means(points, max_count, rng).labels_


def _run_k_means(points: np.ndarray, count: int, rng: np.random.Generator) -> Any:
    from sklearn.cluster import KMeans

    return KMeans(count, n_init=3, random_state=int(rng.integers(2**32))).fit(points)
