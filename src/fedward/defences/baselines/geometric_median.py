"""Robust federated aggregation, RFA (Pillutla et al., IEEE Transactions on Signal Processing 2022)."""

from dataclasses import replace

import torch
from pydantic import Field

from fedward.defences.base import Defence, Round
from fedward.defences.baselines import Replies, Weights
from fedward.defences.baselines.geometry import Geometry

_MIN_DISTANCE = 1e-6  # the smoothing constant, which keeps a reply at the median from getting an infinite weight


class GeometricMedian(Defence):
    """Reweights the replies so that their average is their weighted geometric median. It rejects no reply."""

    name = "geometric-median"

    iterations: int = Field(default=100, gt=0, le=10_000)  # of the smoothed Weiszfeld algorithm

    def transform(self, round: Round, accepted: Replies, weights: Weights) -> tuple[Replies, Weights]:
        geometry = Geometry.from_round(replace(round, replies=accepted))
        pairwise = geometry.squared_distances
        reported = torch.tensor([weights[client] for client in geometry.clients], dtype=torch.float64)
        coefficients = reported / reported.sum()
        for _ in range(self.iterations):
            # The distance to a convex combination of points follows from their pairwise distances.
            squared = pairwise @ coefficients - coefficients @ pairwise @ coefficients / 2
            coefficients = reported / squared.clamp_min(_MIN_DISTANCE**2).sqrt()
            coefficients /= coefficients.sum()
        return accepted, dict(zip(geometry.clients, coefficients.tolist(), strict=True))
