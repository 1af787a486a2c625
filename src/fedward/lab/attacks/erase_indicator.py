"""The adaptive attacker of the BackdoorIndicator paper."""

from pydantic import Field

from fedward.lab.attacks.base import Attack, Job
from fedward.lab.config.settings import Rate


class EraseIndicator(Attack):
    """Trains on clean data at a high learning rate to erase the server's indicator task, and then poisons."""

    erase_epochs: int = Field(default=10, gt=0, le=10_000)
    erase_lr: Rate = 0.05

    def train(self, job: Job) -> None:
        overrides = {"epochs": self.erase_epochs, "lr": self.erase_lr, "steps": None, "milestones": ()}
        job.train(job.clean, job.plan.model_copy(update=overrides))
        job.train()
