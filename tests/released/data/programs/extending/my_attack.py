"""fedward run tiny --set attack.name=my_attack:Bursts --set attack.every=3"""

from pydantic import PositiveInt

from fedward.lab.attacks.base import Attack


class Bursts(Attack):
    """Poisons in some rounds, and trains like an honest client in between."""

    every: PositiveInt = 2

    def train(self, job):
        if job.round % self.every == 0:
            job.train(job.poisoned)
        else:
            job.train(job.clean, job.honest)
