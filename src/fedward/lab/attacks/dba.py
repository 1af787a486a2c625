"""The distributed backdoor attack (Xie et al., ICLR 2020)."""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.core.seeding import make_generator
from fedward.lab.attacks.base import Attack, Job
from fedward.lab.triggers.base import Trigger, TriggerContext


class DBA(Attack):
    """Each attacker injects one piece of the trigger, and the whole trigger activates the backdoor."""

    pieces: int = Field(default=4, ge=2)

    def train(self, job: Job) -> None:
        # With fewer attackers than pieces, the assignment rotates between rounds.
        index = (job.rank + job.round * job.experiment.attack.count) % self.pieces
        piece = TriggerPiece(whole=job.trigger, mask=partition_trigger(job.trigger, job.scene, self.pieces) == index)
        replace(job, trigger=piece).train(momenta=job.momenta)


class TriggerPiece(Trigger):
    """The part of the trigger `whole` that `mask` selects."""

    whole: Trigger
    mask: Tensor

    def stamp(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        return self.whole.stamp(pixels, scene).where(self.mask, pixels)


def partition_trigger(trigger: Trigger, scene: TriggerContext, pieces: int) -> Tensor:
    """Return each pixel's piece index, or −1: (height, width). Pieces are equal runs in row-major order."""
    rng = make_generator(scene.seed, "pieces")
    noise = torch.rand(8, *scene.dataset.input_shape, generator=rng).to(scene.dataset.train.x.device)
    changed = (trigger.stamp(noise, replace(scene, rng=rng)) != noise).any(1).any(0)
    if (count := int(changed.sum())) < pieces:
        raise FedwardError(f"the trigger changes {count} pixels, too few for {pieces} pieces; lower attack.pieces")
    ranks = changed.flatten().cumsum(0).view(changed.shape) - 1
    return (ranks * pieces // count).where(changed, -1)
