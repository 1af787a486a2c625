"""The robust learning rate (Ozdayi et al., AAAI 2021)."""

from pydantic import Field

from fedward.core.records import State
from fedward.core.state_dicts import average_states, upcast
from fedward.defences.base import Defence, Round
from fedward.defences.baselines import Replies, Weights


class Rlr(Defence):
    """Reverses the mean update in each coordinate where too few clients agree on the sign. It rejects no reply."""

    name = "rlr"

    threshold: float = Field(default=0.4, gt=0, le=1)  # θ / n: the minimum magnitude of a coordinate's mean sign

    def aggregate(self, round: Round, accepted: Replies, weights: Weights) -> State:
        mean = average_states(list(accepted.values()), [weights[client] for client in accepted])
        for key in round.layout.parameters:
            origin = upcast(round.reference[key])
            votes = sum(((reply[key] - origin).sign() for reply in accepted.values()), 0 * origin)
            # The margin absorbs the rounding of the product: 0.28 × 25 is just above 7.
            mean[key] = mean[key].where(votes.abs() >= self.threshold * len(accepted) - 1e-3, 2 * origin - mean[key])
        return mean
