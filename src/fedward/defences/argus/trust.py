"""Argus's per-neighbour trust state machine."""

from typing import Literal, NamedTuple

CONFIRMATIONS_TO_SUSPECT = 2
PROBATION_ROUNDS = 3


class Trust(NamedTuple):
    """One node's trust in one neighbour. Only rounds in which the neighbour's model arrives count."""

    state: Literal["trusted", "suspected", "ejected"] = "trusted"
    rounds: int = 0  # consecutive confirmations while trusted; rounds without one while suspected

    def advance(self, confirmed: bool) -> "Trust":
        if self.state == "trusted":
            streak = self.rounds + 1 if confirmed else 0
            return Trust("suspected") if streak >= CONFIRMATIONS_TO_SUSPECT else Trust("trusted", streak)
        if self.state == "ejected" or confirmed:
            return Trust("ejected")
        return Trust() if self.rounds + 1 >= PROBATION_ROUNDS else Trust("suspected", self.rounds + 1)
