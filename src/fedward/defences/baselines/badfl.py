"""BaDFL (Yuan et al., IEEE Transactions on Computers 2025), as Argus's code runs it."""

from pydantic import PositiveFloat

from fedward.core.records import State
from fedward.core.state_dicts import upcast
from fedward.defences.base import Defence, Round


class Badfl(Defence):
    """Corrects the node's own trained model by a clipped curvature estimate, and rejects no reply."""

    name = "badfl"

    lr: PositiveFloat = 0.01  # γ: the node's learning rate
    strength: PositiveFloat = 0.08  # a
    limit: PositiveFloat = 0.1  # q

    def prepare(self, round: Round) -> State:
        start, previous_start = round.memory.get("start", {}), round.memory.get("earlier", {})
        corrected = dict(round.reference)
        for key in start.keys() & corrected.keys() & {*round.layout.trainable, *round.subject.statistics}:
            trained = upcast(corrected[key])
            # A guard does not see the model before the first training, so the previous step is 0.
            curvature = (trained - start[key]) - (start[key] - previous_start.get(key, start[key]))
            corrected[key] = trained - self.lr * self.strength * (1 - curvature).clamp(-self.limit, self.limit)
            if key.endswith("running_var"):
                corrected[key].clamp_min_(0)
        return corrected

    def repair(self, round: Round, state: State) -> State:
        round.memory.update({"earlier": round.memory.get("start", {}), "start": dict(state)})
        return state
