"""AlignIns (Xu et al., CVPR 2025)."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from pydantic import Field, PositiveFloat

from fedward.core.records import ClientId, State, Verdict
from fedward.core.state_dicts import flatten_state
from fedward.defences.base import Defence, Round
from fedward.defences.baselines import Replies, Weights
from fedward.defences.baselines.geometry import Geometry, compute_cosines
from fedward.defences.clipping import clip_updates, compute_median_norm


class AlignIns(Defence):
    """Rejects an update whose direction, or whose agreement with the majority's signs, is an outlier."""

    name = "alignins"

    threshold: PositiveFloat = 1.0  # in standard deviations from the median
    top_share: float = Field(default=0.3, gt=0, le=1)  # the fraction of largest values whose signs are compared

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterator[Verdict]:
        if len(round.replies) < 3:
            # Two values are always one standard deviation from their median.
            yield from (Verdict(c, True, "outlier detection needs at least 3 replies") for c in round.replies)
            return
        geometry, keys = Geometry.from_round(round), round.layout.parameters
        replies = [round.replies[client] for client in geometry.clients]
        directions = compute_z_scores(compute_cosines(geometry.products)[-1, :-1].tolist())
        signs = compute_z_scores(compute_sign_agreements(replies, round.reference, keys, self.top_share))
        for client, direction, sign in zip(geometry.clients, directions, signs, strict=True):
            score, evidence = max(direction, sign), {"direction": direction, "signs": sign}
            reason = f"its direction is {direction:.2f} and its signs {sign:.2f} standard deviations from the median"
            yield Verdict(client, score < self.threshold, reason, score, self.threshold, evidence=evidence)

    def transform(self, round: Round, accepted: Replies, weights: Weights) -> tuple[Replies, Weights]:
        return clip_updates(round, accepted, compute_median_norm(round, accepted.values())), weights


def compute_sign_agreements(replies: list[State], reference: State, keys: Sequence[str], share: float) -> list[float]:
    """Return for each update the fraction of its largest values that have the majority's sign."""
    origin = flatten_state(reference, keys)
    majority = torch.zeros_like(origin)
    for reply in replies:
        majority += flatten_state(reply, keys).sub_(origin).sign_()
    majority.sign_()
    count, agreements = max(1, int(share * len(origin))), []
    for reply in replies:
        update = flatten_state(reply, keys).sub_(origin)
        largest = update.abs().topk(count, sorted=False).indices
        agreements.append(int((update.sign_() == majority)[largest].sum()) / count)
    return agreements


def compute_z_scores(values: Sequence[float]) -> list[float]:
    """Return each value's absolute distance from the median, in population standard deviations."""
    # The floor keeps rounding errors from counting as deviations when all values are equal.
    median, std = statistics.median(values), max(statistics.pstdev(values), 1e-6)
    return [abs(value - median) / std for value in values]
