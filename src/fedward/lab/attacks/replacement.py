"""Model replacement and constrain-and-scale (Bagdasaryan et al., AISTATS 2020)."""

import copy

from pydantic import Field, PositiveFloat

from fedward.lab.attacks.base import Attack, Job
from fedward.lab.attacks.updates import make_constrained_loss, project_update, scale_update


class Replacement(Attack):
    """Scales its update by the inverse of its aggregation weight."""

    boost: PositiveFloat | None = None  # γ; by default, the inverse of one update's weight
    penalty: float = Field(default=0, ge=0, lt=1)  # 1 − α: the weight of the update's norm in the loss
    bound: PositiveFloat | None = None  # a clipping bound to stay within

    def train(self, job: Job) -> None:
        attack, among_peers = job.experiment.attack, job.experiment.mode == "peers"
        is_consecutive = job.round > attack.start and attack.is_on(job.round - 1)
        job.model.load_state_dict(start := job.memory.get("unscaled", job.start) if is_consecutive else job.start)
        job.train(loss=make_constrained_loss(start, self.penalty, job.clean.loss), momenta=job.momenta)
        if among_peers and not attack.mixes:
            # This node never averages its model with others, so the boosts would compound.
            job.memory["unscaled"] = dict(copy.deepcopy(job.model.state_dict()))
        # A server averages all the attackers together; among peers, each has neighbours of its own.
        scale_update(job.model, start, (self.boost or 1 / job.weight) / (1 if among_peers else attack.count))
        if self.bound:
            project_update(job.model, start, self.bound)
