"""Chameleon (Dai and Li, ICML 2023)."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.lab.attacks.base import Attack, Job
from fedward.lab.attacks.features import compute_features_and_logits, find_head
from fedward.lab.config.settings import Training


class Chameleon(Attack):
    """Trains the encoder contrastively, which maps poisoned images into the target class, and then the head."""

    temperature: PositiveFloat = 0.07
    emphasis: PositiveFloat = 2  # β: the weight of images with the target label
    # Multiples of the attacker's learning rate and length. 10 epochs at 0.025 give the published values.
    encoder_rate: PositiveFloat = 0.6
    head_rate: PositiveFloat = 0.2
    head_length: float = Field(default=0.5, gt=0, le=100)

    def train(self, job: Job) -> None:
        head = find_head(job)
        encoder = [w for w in job.model.parameters() if w.requires_grad and w not in set(head.parameters())]
        if not encoder:
            raise FedwardError("chameleon needs a model with trainable layers before its last; choose another attack")

        def compute_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
            weights = torch.where(y == job.target, self.emphasis, 1.0)
            features, _ = compute_features_and_logits(model, head, x)
            return compute_contrastive_loss(features, y, weights, self.temperature)

        job.train(plan=_scale_plan(job.plan, self.encoder_rate, 1), loss=compute_loss, parameters=encoder)
        job.train(plan=_scale_plan(job.plan, self.head_rate, self.head_length), parameters=head.parameters())


def compute_contrastive_loss(features: Tensor, labels: Tensor, weights: Tensor, temperature: float) -> Tensor:
    """Return the supervised contrastive loss: (n, d), (n,), (n,) -> (). An image with no positive adds 0."""
    normalised = F.normalize(features)
    is_self = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    log_probabilities = (normalised @ normalised.T / temperature).masked_fill(is_self, -torch.inf).log_softmax(1)
    is_positive = (labels[:, None] == labels) & ~is_self
    return -(weights * log_probabilities.where(is_positive, 0).sum(1) / is_positive.sum(1).clamp(min=1)).mean()


def _scale_plan(plan: Training, lr_factor: float, length_factor: float) -> Training:
    steps = plan.steps and math.ceil(plan.steps * length_factor)
    epochs = math.ceil(plan.epochs * length_factor)
    return plan.model_copy(update={"lr": plan.lr * lr_factor, "epochs": epochs, "steps": steps})
