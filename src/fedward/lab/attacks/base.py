"""The base class of attacks, and their per-round context."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.core.options import Options
from fedward.core.records import State
from fedward.lab.config.settings import Experiment, Training
from fedward.lab.objectives import build_objective
from fedward.lab.training.cuda_graph import CudaGraphStep
from fedward.lab.training.loop import BatchLoader, compute_bfloat16_loss, train_model
from fedward.lab.triggers.base import Trigger, TriggerContext


@dataclass(frozen=True)
class Job:
    """The context of one attacker in one round. Use `dataclasses.replace` to make a variant.

    Attributes:
        model: Initialised to `start`. The attack trains it in place, and its final state is sent.
        start: The state dict that the attacker received.
        clean: The attacker's unpoisoned batches.
        plan: The attacker's training settings.
        trigger: The experiment's trigger.
        scene: The context to pass to `trigger`.
        experiment: All settings of the run.
        round: The round number, from 1.
        rank: The attacker's index, from 0.
        memory: The attacker's own state, which persists across rounds and resumes.
        momenta: Among peers, SGD's momentum buffers, which persist across rounds.
        honest: An honest client's training settings in this round.
        weight: The update's weight in an average of all replies.
        cuda_graph: A captured CUDA graph, only for `vanilla`: other attacks may change the forward pass.
    """

    model: nn.Module
    start: State
    clean: BatchLoader
    plan: Training
    trigger: Trigger
    scene: TriggerContext
    experiment: Experiment
    round: int
    rank: int
    memory: dict[str, Any]
    momenta: list[Tensor | None] | None = None
    honest: Training = field(default_factory=Training)
    weight: float = 1.0
    cuda_graph: CudaGraphStep | None = None

    @property
    def target(self) -> int:
        """The backdoor's target label."""
        return self.experiment.attack.target

    @property
    def poisoned(self) -> BatchLoader:
        """The attacker's batches, in which a fraction `attack.share` has the trigger and the target label."""
        return replace(self.clean, transform=self.poison)

    def train(self, feed: BatchLoader | None = None, plan: Training | None = None, **options: Any) -> None:
        """Train `model`, by default on `poisoned` with `plan`. `options` are passed to `run_optimiser`."""
        if "loss" in options and self.plan.precision == "bfloat16":  # the loader's own loss already has it
            options["loss"] = partial(compute_bfloat16_loss, options["loss"])
        train_model(self.model, feed or self.poisoned, plan or self.plan, **options)

    def get_class_inputs(self, label: int) -> Tensor:
        """Return the attacker's stored inputs of class `label`, or 50 from the dataset if its shard has none."""
        shard, train = self.clean.examples, self.scene.dataset.train
        if label not in train.y:
            raise FedwardError(f"{self.experiment.attack.name} needs training examples of label {label}, found none")
        return shard.x[shard.y == label] if label in shard.y else train.x[(train.y == label).nonzero()[:50, 0]]

    def count_poisoned(self, labels: Tensor) -> int:
        """Return the number of inputs to poison in a batch with these `labels`."""
        share = self.experiment.attack.share
        return max(round(share * len(labels)), int(share > 0))

    def poison(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the batch with the trigger and the target label applied to its first inputs."""
        if (count := self.count_poisoned(labels)) == 0:
            return pixels, labels
        stamped = self.trigger.stamp(pixels[:count], self.scene)
        forced = build_objective(self.clean.dataset, self.experiment.attack).force_targets(labels[:count])
        return torch.cat([stamped, pixels[count:]]), torch.cat([forced, labels[count:]])


class Attack(Options):
    """The base class of attacks. Declare settings as annotated attributes, and override `train`."""

    def train(self, job: Job) -> None:
        """Train `job.model` in place."""
        job.train(job.clean)

    def planted(self, trigger: Trigger, memory: dict[str, Any], scene: TriggerContext) -> Trigger:
        """Return the trigger for evaluation, given the experiment's `trigger` and one attacker's `memory`."""
        return trigger

    def get_target_labels(self, labels: Tensor, target: int, classes: int) -> Tensor:
        """Return each input's backdoor label. Evaluation skips inputs for which it equals the true label."""
        return torch.full_like(labels, target)
