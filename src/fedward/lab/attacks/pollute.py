"""Calibration poisoning, against a defence that calibrates itself on recent replies."""

from dataclasses import replace

import torch
from pydantic import NonNegativeInt, PositiveFloat

from fedward.lab.attacks.base import Attack, Job
from fedward.lab.attacks.translation import Translated
from fedward.lab.attacks.trickle import mix_with_honest_update

_POSITION_COUNT = 16


class Pollute(Attack):
    """Sends decoy backdoors of increasing strength. Then one attacker injects the real backdoor among them.

    Each decoy has a new position and label, so that neither the backdoor nor the evidence accumulates.
    """

    ramp: NonNegativeInt = 5  # the number of rounds in which all attackers send decoys
    dose: PositiveFloat = 0.5  # the fraction of a poisoned update that is added to an honest one, after the ramp

    def train(self, job: Job) -> None:
        job.memory["rounds"] = rounds = job.memory.get("rounds", 0) + 1
        (job if job.rank == 0 and rounds > self.ramp else make_decoy_job(job)).train()
        mix_with_honest_update(job, self.dose * min(1, rounds / (self.ramp + 1)))


def make_decoy_job(job: Job) -> Job:
    classes = len(job.scene.dataset.classes)
    index, offset = (int(torch.randint(1, end, (), generator=job.scene.rng)) for end in (_POSITION_COUNT, classes))
    experiment = job.experiment.with_overrides({"attack.target": (job.target + offset) % classes})
    trigger = Translated(trigger=job.trigger, indices=(index,), count=_POSITION_COUNT)
    return replace(job, trigger=trigger, experiment=experiment)
