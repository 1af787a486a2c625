"""Mirage (Li et al., CVPR 2025)."""

from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedward.lab.attacks.base import Job
from fedward.lab.attacks.features import compute_features_and_logits, find_head
from fedward.lab.attacks.optimised import PatternSearch
from fedward.lab.config.settings import Training
from fedward.lab.training.loop import BatchLoader, cross_entropy, run_optimiser

_MAX_PER_CLASS = 50
_DETECTOR_TRAINING = Training(lr=0.01)


class Mirage(PatternSearch):
    """Optimises a blend until triggered images have the features of real images of the target class."""

    form: Literal["blend", "patch"] = "blend"
    step: PositiveFloat = 0.05
    passes: PositiveInt = 5
    detector_epochs: PositiveInt = 10

    def _optimise_pattern(self, job: Job, feed: BatchLoader) -> None:
        head, normalise = find_head(job), job.scene.dataset.normalise
        if (feed.examples.y == job.target).all():
            return  # no source image to optimise on
        real = _run_batches(job, head, job.get_class_inputs(job.target) / 255)[0]
        confident = _select_confident_sources(job, head, feed)
        for _ in range(self.passes):
            detector = self._train_detector(real, _run_batches(job, head, job.trigger.stamp(confident, job.scene))[0])
            for pixels, labels in feed.iterate_raw_inputs(job.plan.batch_size):
                if len(pixels := pixels[labels != job.target]):
                    with torch.no_grad():
                        sources, _ = compute_features_and_logits(job.model, head, normalise(pixels))
                    self._step_pattern(job, pixels, partial(_compute_loss, job, head, detector, sources))

    def _train_detector(self, real: Tensor, stamped: Tensor) -> nn.Module:
        """Train a new head to separate the features of real target images (0) from those of triggered ones (1)."""
        x = torch.cat([real, stamped])
        y = (torch.arange(len(x), device=x.device) >= len(real)).long()
        detector = nn.Sequential(nn.Linear(x.shape[1], 10), nn.ReLU(), nn.Linear(10, 2)).to(x.device)
        orders = (torch.randperm(len(x)).split(_DETECTOR_TRAINING.batch_size) for _ in range(self.detector_epochs))
        run_optimiser(detector, ((0, (x[rows], y[rows])) for order in orders for rows in order), _DETECTOR_TRAINING)
        return detector


def _compute_loss(job: Job, head: nn.Module, detector: nn.Module, sources: Tensor, x: Tensor) -> Tensor:
    features, logits = compute_features_and_logits(job.model, head, x)
    real = torch.zeros(len(x), dtype=torch.int64, device=x.device)
    source_similarity = F.cosine_similarity(features, sources).mean()
    return cross_entropy(detector, features, real) + F.cross_entropy(logits, real + job.target) + source_similarity


@torch.no_grad()
def _run_batches(job: Job, head: nn.Module, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the features and logits of `pixels`, computed in batches."""
    inputs = map(job.scene.dataset.normalise, pixels.split(job.plan.batch_size))
    features, logits = zip(*(compute_features_and_logits(job.model, head, x) for x in inputs), strict=True)
    return torch.cat(features), torch.cat(logits)


def _select_confident_sources(job: Job, head: nn.Module, feed: BatchLoader) -> Tensor:
    """Return the images of each non-target class on which the model's loss is lowest."""
    sources = feed.examples[feed.examples.y != job.target]
    losses = F.cross_entropy(_run_batches(job, head, sources.x / 255)[1], sources.y, reduction="none")
    sources = sources[losses.argsort()]
    return torch.cat([sources.x[sources.y == label][:_MAX_PER_CLASS] for label in sources.y.unique()]) / 255
