"""3DFed (Li et al., IEEE S&P 2023).

Colluders do not communicate. They share a seed and receive the same global models, so each computes the
whole group's noise masks, markers and adaptation itself.
"""

import copy
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.nn.utils import vector_to_parameters

from fedward.core.seeding import make_generator
from fedward.core.state_dicts import flatten_state
from fedward.lab.attacks.base import Attack, Job
from fedward.lab.attacks.features import find_head
from fedward.lab.attacks.updates import compute_update_norm, make_constrained_loss, scale_update
from fedward.lab.training.loop import train_model

_NOISY_ROW_COUNT = 5
_REJECTION_THRESHOLD = 0.1  # the fraction of a marker's expected change below which its update was rejected


class ThreeDFed(Attack):
    """Matches an honest update's L2 norm, adds noise masks and decoy updates, and adapts to rejections."""

    penalty: float = Field(default=0.4, ge=0, lt=1)  # the weight of the update's norm in the loss
    max_boost: float = Field(default=5, ge=1)
    noise: NonNegativeFloat = 0.01  # the noise masks' initial standard deviation
    decoys: NonNegativeInt = 0  # the initial number, at most half of the attackers
    mark: PositiveFloat = 0.05  # the offset added to an idle weight, to detect whether the update is aggregated

    def train(self, job: Job) -> None:
        count, memory = job.experiment.attack.count, job.memory
        memory.setdefault("noise", self.noise)
        memory.setdefault("decoys", min(self.decoys, count // 2))
        markers = self._adapt_to_server(job) if count > 1 and job.experiment.mode == "federated" else None
        honest = copy.deepcopy(job.model)
        train_model(honest, job.clean, job.honest)
        poisoner_count = count - memory["decoys"]
        if job.rank < poisoner_count:
            job.train(loss=make_constrained_loss(job.start, self.penalty), momenta=job.momenta)
            with torch.no_grad():
                ratio = compute_update_norm(honest, job.start) / compute_update_norm(job.model, job.start)
            scale_update(job.model, job.start, ratio.nan_to_num(1).clamp(1, self.max_boost))
            _add_mask(job, poisoner_count)
        else:
            # One weight is offset by the update's norm, which captures a principal component.
            job.model.load_state_dict(honest.state_dict())
            size = sum(weight.numel() for weight in honest.parameters())
            index = torch.randint(size, (), generator=job.scene.rng) if markers is None else markers[count + job.rank]
            _add_to_weight(job.model, index, compute_update_norm(honest, job.start).item())
        if markers is not None:
            _add_to_weight(job.model, markers[job.rank], self.mark)

    def _adapt_to_server(self, job: Job) -> Tensor | None:
        """Read the last round's markers, and return the indices of the least changed weights, two per attacker."""
        memory: dict[str, Any] = job.memory
        count, current = job.experiment.attack.count, flatten_state(job.start, dict(job.model.named_parameters()))
        previous, memory["weights"] = memory.get("weights"), current
        if previous is None:
            return None
        change = current - previous
        if "marks" in memory:
            memory["accepted"] = (change[memory["marks"]] > _REJECTION_THRESHOLD * self.mark * job.weight).tolist()
            if not all(memory["accepted"][: count - memory["decoys"]]):
                draw = torch.rand((), generator=make_generator(job.scene.seed, "3dfed noise", job.round)).item()
                memory["noise"] = self.noise * 4 ** (2 * draw - 1)
                memory["decoys"] = min(memory["decoys"] + 1, count // 2)
        markers = change.abs().argsort(stable=True)[: 2 * count]
        memory["marks"] = markers[:count]
        return markers


@torch.no_grad()
def _add_mask(job: Job, poisoner_count: int) -> None:
    """Add noise to a few non-target rows of the head. It sums to zero over the poisoners."""
    weight, rng = find_head(job).get_parameter("weight"), make_generator(job.scene.seed, "3dfed", job.round)
    rows = torch.randperm(len(weight), generator=rng)
    rows = rows[rows != job.target][:_NOISY_ROW_COUNT]
    masks = job.memory["noise"] * torch.randn(poisoner_count, len(rows), *weight.shape[1:], generator=rng)
    weight[rows] += (masks[job.rank] - masks.mean(0)).to(weight)


@torch.no_grad()
def _add_to_weight(model: nn.Module, index: Tensor, amount: float) -> None:
    weights = torch.cat([weight.flatten() for weight in model.parameters()])
    weights[index] += amount
    vector_to_parameters(weights, model.parameters())
