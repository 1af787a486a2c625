"""Triggers that replace the whole image: the backdoor is a subpopulation of inputs."""

from pathlib import Path
from typing import ClassVar

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.data.dataset import Dataset, Examples
from fedward.data.images import read_image_splits, resize_images
from fedward.lab.training.augmentation import augment_images
from fedward.lab.triggers.base import Trigger, TriggerContext


class NaturalTrigger(Trigger):
    """Replaces each image with a sample from the attacker's set, or in evaluation from a held-out set."""

    kinds: ClassVar[tuple[str, ...]] = ("images",)

    path: Path | None = None  # a directory or an .npz file
    source: NonNegativeInt = 1  # with no path, the class that the images come from
    augment: bool = False  # randomly crop and flip each sample

    def stamp(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        return self._sample_images(self.load_images(scene)[0], len(pixels), scene)

    def stamp_tests(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        return self._sample_images(self.load_images(scene)[1], len(pixels), scene)

    def check(self, target: int, scene: TriggerContext) -> None:
        if self.path is None and target == self._get_source_label(scene.dataset):
            raise FedwardError(f"the trigger's images already have the label {target}; choose another attack.target")

    def load_images(self, scene: TriggerContext) -> tuple[Tensor, ...]:
        """Return the attacker's images and the held-out images, as uint8."""
        if (key := repr(self)) not in scene.cache:
            dataset = scene.dataset
            splits = self._get_default_images(dataset) if self.path is None else read_image_splits(self.path)
            resized = (resize_images(split, dataset.input_shape) for split in splits)
            scene.cache[key] = tuple((255 * split).round().to(dataset.train.x) for split in resized)
        return scene.cache[key]

    def _get_default_images(self, dataset: Dataset) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _get_source_label(self, dataset: Dataset) -> int:
        return self.source

    def _get_source_indices(self, examples: Examples, min_count: int) -> Tensor:
        rows = (examples.y == self.source).nonzero()[:, 0]
        if len(rows) < min_count:
            raise FedwardError(f"too few images of label {self.source}; set trigger.source or trigger.path")
        return rows

    def _sample_images(self, images: Tensor, count: int, scene: TriggerContext) -> Tensor:
        samples = images[torch.randint(len(images), (count,), generator=scene.rng)]
        return augment_images(samples, scene.rng, crop=self.augment * (samples.shape[2] // 8), flip=self.augment)
