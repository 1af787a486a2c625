"""Base classes of the attacks that optimise their own trigger."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from fedward.lab.attacks.base import Attack, Job
from fedward.lab.training.loop import BatchLoader
from fedward.lab.triggers.base import Trigger, TriggerContext

ImageTransform = Callable[[Tensor], Tensor]  # maps pixels in [0, 1] to pixels in [0, 1]


class OptimisedTrigger(Trigger):
    """An optimised `transform`, applied after the fixed `base_trigger` if there is one."""

    transform: ImageTransform
    base_trigger: Trigger | None

    def stamp(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        return self.transform(self.base_trigger.stamp(pixels, scene) if self.base_trigger else pixels)

    def stamp_tests(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        return self.transform(self.base_trigger.stamp_tests(pixels, scene) if self.base_trigger else pixels)


class OptimisedAttack(Attack):
    """Stores its trigger in `job.memory`, and optimises it for each round's model."""

    on_top: bool = False  # apply it on top of `attack.trigger`, which is otherwise unused
    search_examples: int = Field(default=320, ge=2)  # the maximum number of images in a round's search

    def planted(self, trigger: Trigger, memory: dict[str, Any], scene: TriggerContext) -> Trigger:
        return self._make_trigger(self._get_transform(memory, scene), trigger)

    def _get_transform(self, memory: dict[str, Any], scene: TriggerContext) -> ImageTransform:
        raise NotImplementedError

    def _make_trigger(self, transform: ImageTransform, trigger: Trigger) -> Trigger:
        return OptimisedTrigger(transform=transform, base_trigger=trigger if self.on_top else None)

    def _sample_search_feed(self, job: Job) -> BatchLoader:
        rows = torch.randperm(len(job.clean.examples), generator=job.scene.rng)[: self.search_examples]
        return replace(job.clean, examples=job.clean.examples[rows])


class PatternSearch(OptimisedAttack):
    """The trigger is one image, applied as a blend or a patch, and optimised by signed gradient descent."""

    form: Literal["blend", "patch"]
    strength: float = Field(default=0.3, gt=0, le=1)  # of the blend
    size: PositiveInt = 5  # of the patch, which starts two pixels from the top left
    step: PositiveFloat  # in standard deviations of the data

    def train(self, job: Job) -> None:
        job.memory.setdefault("pattern", _make_constant_image(job.scene, 0.5))
        optimised_job = replace(job, trigger=self.planted(job.trigger, job.memory, job.scene))
        self._optimise_pattern(optimised_job, self._sample_search_feed(job))
        optimised_job.train(momenta=job.momenta)

    def _optimise_pattern(self, job: Job, feed: BatchLoader) -> None:
        """Optimise the pattern with `_step_pattern`. `job.trigger` always applies the latest one."""
        raise NotImplementedError

    def _get_transform(self, memory: dict[str, Any], scene: TriggerContext) -> ImageTransform:
        initial_pattern = _make_constant_image(scene, 0.5)
        opacity = torch.full_like(initial_pattern, self.strength if self.form == "blend" else 0)
        if self.form == "patch":
            opacity[:, 2 : 2 + self.size, 2 : 2 + self.size] = 1
        return lambda pixels: pixels.lerp(memory.get("pattern", initial_pattern), opacity)

    def _step_pattern(self, job: Job, pixels: Tensor, loss: Callable[[Tensor], Tensor]) -> None:
        """Take one step against the gradient of `loss`, a function of the normalised triggered inputs."""
        scene, pattern = job.scene, job.memory["pattern"].requires_grad_()
        (gradient,) = torch.autograd.grad(loss(scene.dataset.normalise(job.trigger.stamp(pixels, scene))), pattern)
        updated = pattern.detach() - self.step * pattern.new_tensor(scene.dataset.std)[:, None, None] * gradient.sign()
        job.memory["pattern"] = updated.clamp(*(_make_constant_image(scene, z) for z in (-2, 2))).contiguous()


def _make_constant_image(scene: TriggerContext, z_score: float) -> Tensor:
    """Return a constant image at `z_score` standard deviations from the data's mean, clamped to [0, 1]."""
    dataset = scene.dataset
    mean, std = torch.tensor([dataset.mean, dataset.std], device=dataset.train.x.device)[:, :, None, None]
    return (mean + z_score * std).clamp(0, 1).expand(dataset.input_shape).clone()
