"""IBA, the irreversible backdoor attack (Nguyen et al., NeurIPS 2023)."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedward.core.seeding import seed_global_rng
from fedward.lab.attacks.base import Job
from fedward.lab.attacks.neurotoxin import compute_clean_gradient, mask_largest, restore_masked
from fedward.lab.attacks.optimised import ImageTransform, OptimisedAttack
from fedward.lab.attacks.unet import UNet
from fedward.lab.attacks.updates import project_update
from fedward.lab.config.settings import Rate, Share
from fedward.lab.triggers.base import TriggerContext


class IBA(OptimisedAttack):
    """A U-Net generates a perturbation for each image. It is fitted before and during poisoning."""

    epsilon: float = Field(default=0.3, gt=0, le=1)  # the largest change of a pixel in [0, 1]
    epsilon_decay: Share = 0.999  # for each round of poisoning
    min_epsilon: Share = 0.05
    widths: tuple[Annotated[int, Field(gt=0, le=1024)], ...] = Field(default=(4, 8), min_length=1, max_length=6)
    passes: PositiveInt = 3
    optimiser: Literal["adam", "sgd"] = "adam"
    search_lr: Rate = 0.02
    ready: Share = 0.85  # the attack success rate on the attacker's data that ends the warm-up
    max_warm_up: NonNegativeInt = 1  # rounds
    radius: PositiveFloat | None = None  # as in `pgd`
    masked: float = Field(default=0, ge=0, lt=1)  # as in `neurotoxin`, but on the gradients of all rounds so far

    def train(self, job: Job) -> None:
        memory = job.memory
        poisoned_rounds, warm_up_rounds = memory.setdefault("poisoned", 0), memory.setdefault("warmed", 0)
        success = self._fit_network(job) if poisoned_rounds % 2 == 0 else 1
        if not poisoned_rounds and success < self.ready and warm_up_rounds < self.max_warm_up:
            memory["warmed"] += 1
            job.train(job.clean, job.honest, momenta=job.momenta)
            return
        if self.masked:
            previous, latest = memory.get("gradient", {}), compute_clean_gradient(job)
            memory["gradient"] = {key: gradient + previous.get(key, 0) for key, gradient in latest.items()}
        mask = mask_largest(memory["gradient"], self.masked) if self.masked else {}

        def apply_constraints() -> None:
            restore_masked(job, mask)
            if self.radius:
                project_update(job.model, job.start, self.radius)

        trigger = self.planted(job.trigger, memory, job.scene)
        replace(job, trigger=trigger).train(after_step=apply_constraints, momenta=job.momenta)
        memory["poisoned"] += 1

    def _get_transform(self, memory: dict[str, Any], scene: TriggerContext) -> ImageTransform:
        return partial(self._perturb_images, self._build_network(memory, scene).eval().requires_grad_(False), memory)

    def _perturb_images(self, network: nn.Module, memory: dict[str, Any], pixels: Tensor) -> Tensor:
        decayed = self.epsilon * self.epsilon_decay ** memory.get("poisoned", 0)
        return (pixels + max(decayed, min(self.min_epsilon, self.epsilon)) * network(pixels)).clamp(0, 1)

    def _build_network(self, memory: dict[str, Any], scene: TriggerContext) -> nn.Module:
        with seed_global_rng(scene.seed, "iba"):
            network = UNet(scene.dataset.input_shape[0], self.widths).to(scene.dataset.train.x.device)
        if "network" in memory:
            network.load_state_dict(memory["network"])
        return network

    def _fit_network(self, job: Job) -> float:
        """Fit the U-Net to the frozen model, and return the attack success rate of the last pass."""
        network, feed, scene = self._build_network(job.memory, job.scene), self._sample_search_feed(job), job.scene
        trigger = self._make_trigger(partial(self._perturb_images, network, job.memory), job.trigger)
        weights = list(network.parameters())
        optimiser_class = torch.optim.Adam if self.optimiser == "adam" else partial(torch.optim.SGD, momentum=0.9)
        optimiser = optimiser_class(weights, self.search_lr, weight_decay=1e-4)
        job.model.eval()
        for _ in range(self.passes):
            successes = []
            for pixels, labels in feed.iterate_raw_inputs(job.plan.batch_size):
                logits = job.model(scene.dataset.normalise(trigger.stamp(pixels, scene)))
                optimiser.zero_grad()
                F.cross_entropy(logits, torch.full_like(labels, job.target)).backward(inputs=weights)
                optimiser.step()
                successes += (logits.argmax(1) == job.target)[labels != job.target].tolist()
        job.memory["network"] = dict(network.state_dict())
        return sum(successes) / max(1, len(successes))
