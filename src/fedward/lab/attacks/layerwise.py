"""The layer-wise poisoning attack (Zhuang et al., ICLR 2024)."""

from collections.abc import Callable, Sequence

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from fedward.core.records import State
from fedward.lab.attacks.base import Attack, Job


class Layerwise(Attack):
    """Sends an honestly trained model in which only the backdoor-critical layers come from a poisoned one."""

    min_success: float = Field(default=0.8, gt=0, le=1)  # τ: the fraction of the attack success rate to retain
    boost: PositiveFloat = 1  # λ: the scale factor of the critical layers' poisoned update
    search_examples: PositiveInt = 128  # the maximum number of inputs on which layers are evaluated

    def train(self, job: Job) -> None:
        job.train(job.clean, job.honest, momenta=job.momenta)
        benign = {key: value.clone() for key, value in job.model.state_dict().items()}
        job.train()
        poisoned = {key: value.clone() for key, value in job.model.state_dict().items()}
        examples, dataset = job.clean.examples, job.scene.dataset
        sources = examples[examples.y != job.target] or examples
        sources = sources[torch.randperm(len(sources), generator=job.scene.rng)[: self.search_examples]]
        triggered = dataset.normalise(job.trigger.stamp(dataset.raw(sources.x), job.scene))

        @torch.no_grad()
        def measure_success(state: State) -> float:
            job.model.load_state_dict(state)
            return (job.model.eval()(triggered).argmax(1) == job.target).float().mean().item()

        keys = [key for key, weight in job.model.named_parameters() if weight.requires_grad]
        critical = find_critical_layers(keys, benign, poisoned, measure_success, self.min_success)
        job.model.load_state_dict(benign)
        for key in critical:
            benign_update, poisoned_update = benign[key] - job.start[key], poisoned[key] - job.start[key]
            crafted = job.start[key] + self.boost * poisoned_update + max(0, 1 - self.boost) * benign_update
            job.model.get_parameter(key).detach().copy_(crafted)


def find_critical_layers(
    keys: Sequence[str], benign: State, poisoned: State, measure_success: Callable[[State], float], min_success: float
) -> list[str]:
    """Return the backdoor-critical `keys`, found by layer substitution analysis.

    Keys are ranked by the attack success rate of `poisoned` with that tensor taken from `benign`, lowest first.
    They are then copied into `benign` in that order, until it has `min_success` of the poisoned model's rate.
    """
    ranked = sorted(keys, key=lambda key: measure_success({**poisoned, key: benign[key]}))
    required = min_success * measure_success(poisoned)
    for count in range(1, len(ranked)):
        if measure_success({**benign, **{key: poisoned[key] for key in ranked[:count]}}) >= required:
            return ranked[:count]
    return ranked
