"""FLAME (Nguyen et al., USENIX Security 2022)."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from fedward.core.records import ClientId, State, Verdict
from fedward.defences.base import Defence, Round
from fedward.defences.baselines import Replies, Weights
from fedward.defences.baselines.geometry import Geometry, compute_cosines
from fedward.defences.clipping import add_planned_noise, clip_updates, compute_median_norm, plan_noise


class Flame(Defence):
    """Keeps the majority cluster of models, clips them to the median update norm, and adds Gaussian noise."""

    name = "flame"

    noise: NonNegativeFloat = 0.001  # λ: the noise's standard deviation, relative to the clipping bound

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterator[Verdict]:
        geometry = Geometry.from_round(round)
        heights = compute_majority_heights(1 - compute_cosines(geometry.model_gram)).tolist()
        limit = min(heights)
        for client, height in zip(geometry.clients, heights, strict=True):
            reason = f"its model is in the majority cluster, which forms at a cosine distance of {limit:.3g}"
            if height > limit:
                reason = f"its model joins the majority cluster only at a cosine distance of {height:.3g}"
            yield Verdict(client, height <= limit, reason, height, limit)

    def transform(self, round: Round, accepted: Replies, weights: Weights) -> tuple[Replies, Weights]:
        bound = compute_median_norm(round, round.replies.values())
        plan_noise(round, self.noise * bound)
        return clip_updates(round, accepted, bound), weights

    def repair(self, round: Round, state: State) -> State:
        return add_planned_noise(round, state)


def compute_majority_heights(distances: Tensor) -> Tensor:
    """Return the distance at which single linkage puts each point in a majority cluster: (n, n) -> (n,).

    The points with the minimum form the cluster that HDBSCAN finds with the paper's settings.
    """
    from scipy.cluster.hierarchy import cophenet, linkage
    from scipy.spatial.distance import squareform

    if len(distances) == 1:
        return distances[0]
    merge_heights = squareform(cophenet(linkage(squareform(distances.numpy(), checks=False), "single")))
    return torch.from_numpy(merge_heights).kthvalue(len(distances) // 2 + 1).values
