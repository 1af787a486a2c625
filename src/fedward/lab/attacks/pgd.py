"""Projected gradient descent (Sun et al. 2019)."""

from pydantic import PositiveFloat

from fedward.lab.attacks.base import Attack, Job
from fedward.lab.attacks.updates import project_update


class PGD(Attack):
    """After every step, projects the update onto an L2 ball of size `radius`."""

    radius: PositiveFloat = 2

    def train(self, job: Job) -> None:
        job.train(after_step=lambda: project_update(job.model, job.start, self.radius), momenta=job.momenta)
