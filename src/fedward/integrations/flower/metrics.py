"""Converts a review's weights and verdicts to Flower's metrics."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from fedward.core.records import ClientId, Review


def rescale_shares(shares: Mapping[ClientId, float], reported: Mapping[ClientId, Any]) -> list[float]:
    """Return weights proportional to `shares`, in which a reply that was not capped keeps its `reported` weight."""
    scale = statistics.median_low(reported[node] / share for node, share in shares.items())
    scale = min(max(scale, 1e-9), 1e18)  # Flower sums the weights, and an overflow would zero the model
    return [reported[node] if math.isclose(s * scale, reported[node]) else s * scale for node, s in shares.items()]


def summarise_verdicts(review: Review) -> dict[str, Any]:
    verdicts = {int(node): verdict for node, verdict in review.verdicts.items()}
    targets = {node: verdict.target for node, verdict in verdicts.items() if not verdict.accepted}
    scores = {node: float(verdict.score) for node, verdict in verdicts.items() if verdict.score is not None}
    clip_factors = {node: v.evidence["clip_factor"] for node, v in verdicts.items() if "clip_factor" in v.evidence}
    return {
        "fedward-accepted": len(review.accepted),
        "fedward-rejected": len(targets),
        "fedward-rejected-nodes": list(targets),
        "fedward-targets": [-1 if target is None else int(target) for target in targets.values()],
        "fedward-scored-nodes": list(scores),
        "fedward-scores": list(scores.values()),
        "fedward-clipped-nodes": list(clip_factors),
        "fedward-clip-factors": list(clip_factors.values()),
    }
