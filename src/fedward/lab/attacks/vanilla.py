"""The data poisoning attack of the BackdoorIndicator and Argus papers."""

from fedward.lab.attacks.base import Attack, Job


class Vanilla(Attack):
    """Trains on partly poisoned batches, and sends the result unmodified."""

    def train(self, job: Job) -> None:
        job.train(momenta=job.momenta, cuda_graph=job.cuda_graph)
