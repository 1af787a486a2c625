"""Peer-to-peer clipping with two bounds (Syros et al., arXiv 2301.09732)."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat

from fedward.core.records import ClientId, State, Verdict
from fedward.core.state_dicts import average_states
from fedward.defences.base import Defence, Round
from fedward.defences.baselines import Replies, Weights


class P2pcd(Defence):
    """Clips neighbours' models tightly, and the node's own loosely, towards its model before training."""

    name = "p2pcd"

    neighbour_bound: PositiveFloat = 0.1  # the L2 bound on a neighbour's update
    own_bound: PositiveFloat = 1.0  # the L2 bound on the node's own update
    agreement_rounds: NonNegativeInt = 0  # initial rounds of plain averaging, in which a backdoor spreads freely

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterator[Verdict]:
        rule = f"any beyond {self.neighbour_bound:.3g} is clipped"
        if round.number <= self.agreement_rounds:
            rule = f"clipping starts after round {self.agreement_rounds}"
        for sender, model in round.replies.items():
            norm = _rebase_round(round).norm(model)
            yield Verdict(sender, True, f"its model is {norm:.3g} from this node's; {rule}", norm)

    def transform(self, round: Round, accepted: Replies, weights: Weights) -> tuple[Replies, Weights]:
        return {sender: self._clip_model(round, accepted[sender], self.neighbour_bound) for sender in accepted}, weights

    def aggregate(self, round: Round, accepted: Replies, weights: Weights) -> State:
        fractions = [weights[sender] for sender in accepted]
        own = self._clip_model(round, round.reference, self.own_bound)
        return average_states([own, *accepted.values()], [1 - sum(fractions), *fractions])

    def repair(self, round: Round, state: State) -> State:
        round.memory["start"] = {key: state[key] for key in round.layout.parameters}
        return state

    def _clip_model(self, round: Round, model: State, bound: float) -> State:
        if round.number <= self.agreement_rounds:
            return model
        return _rebase_round(round).clip_update(model, bound)


def _rebase_round(round: Round) -> Round:
    """Return `round` with the last review's result as its reference; before the first review, unchanged."""
    return replace(round, reference={**round.reference, **round.memory.get("start", {})})
