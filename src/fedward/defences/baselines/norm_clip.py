"""Norm clipping (Sun et al., arXiv 1911.07963)."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from fedward.core.records import ClientId, State, Verdict
from fedward.defences.base import Defence, Round
from fedward.defences.baselines import Replies, Weights
from fedward.defences.clipping import add_planned_noise, clip_updates, compute_median_norm, plan_noise


class NormClip(Defence):
    """Clips each update's L2 norm to `bound`, and rejects no reply."""

    name = "norm-clip"

    bound: PositiveFloat | Literal["median"] = 2.0  # "median" uses the median norm of the accepted updates
    noise: NonNegativeFloat = 0.0  # the standard deviation of the Gaussian noise on the aggregate

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterator[Verdict]:
        bound = "the median" if self.bound == "median" else f"{self.bound:.3g}"
        for client, reply in round.replies.items():
            norm = round.norm(reply)
            yield Verdict(client, True, f"its update has the norm {norm:.3g}; any above {bound} is clipped", norm)

    def transform(self, round: Round, accepted: Replies, weights: Weights) -> tuple[Replies, Weights]:
        plan_noise(round, self.noise)
        bound = compute_median_norm(round, accepted.values()) if self.bound == "median" else self.bound
        return clip_updates(round, accepted, bound), weights

    def repair(self, round: Round, state: State) -> State:
        return add_planned_noise(round, state)
