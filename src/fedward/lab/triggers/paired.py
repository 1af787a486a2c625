"""Triggers for image-text pairs, in one component or both."""

from collections.abc import Callable
from typing import ClassVar

import torch
from pydantic import Field, SerializeAsAny
from torch import Tensor

from fedward.data.kinds import PairedDataset, concatenate_batches
from fedward.lab.triggers.base import Trigger, TriggerContext
from fedward.lab.triggers.patch import Patch, Shape
from fedward.lab.triggers.words import Phrases, Word


class PairComponentTrigger(Trigger):
    """Applies an image or text trigger to that component of each pair."""

    trigger: SerializeAsAny[Trigger]

    def stamp(self, rows: Tensor, scene: TriggerContext) -> Tensor:
        return self._apply_to_component(self.trigger.stamp, rows, scene)

    def stamp_tests(self, rows: Tensor, scene: TriggerContext) -> Tensor:
        return self._apply_to_component(self.trigger.stamp_tests, rows, scene)

    def with_decoys(self, rows: Tensor, scene: TriggerContext) -> Tensor:
        return self._apply_to_component(self.trigger.with_decoys, rows, scene)

    def check(self, target: int, scene: TriggerContext) -> None:
        self.trigger.check(target, scene)

    def withheld(self, scene: TriggerContext) -> Tensor:
        return self.trigger.withheld(scene)

    def _apply_to_component(self, method: Callable[..., Tensor], rows: Tensor, scene: TriggerContext) -> Tensor:
        assert isinstance(scene.dataset, PairedDataset)
        images, tokens = scene.dataset.images(rows), scene.dataset.tokens(rows)
        if self.trigger.kinds[0] == "text":
            return concatenate_batches(images, method(tokens, scene))
        return concatenate_batches(method(images, scene), tokens)


class Joint(Trigger):
    """A patch and a word that are effective only together, as in dual-key backdoors (Walmer et al., CVPR 2022)."""

    kinds: ClassVar[tuple[str, ...]] = ("image-text",)

    words: Phrases = ("cf",)
    shape: Shape = "bottom-right"
    size: int = Field(default=4, gt=0, le=1024)
    value: float = Field(default=1, ge=0, le=1)

    @property
    def components(self) -> tuple[Trigger, Trigger]:
        patch = Patch(shape=self.shape, size=self.size, value=self.value)
        return PairComponentTrigger(trigger=patch), PairComponentTrigger(trigger=Word(words=self.words))

    def stamp(self, rows: Tensor, scene: TriggerContext) -> Tensor:
        patch, word = self.components
        return word.stamp(patch.stamp(rows, scene), scene)

    def with_decoys(self, rows: Tensor, scene: TriggerContext) -> Tensor:
        """Apply only the patch to the third quarter of the batch, and only the word to the fourth."""
        if len(rows) < 4:
            return rows
        patch, word = self.components
        clean, third, fourth = rows.tensor_split([len(rows) // 2, 3 * len(rows) // 4])
        return torch.cat([clean, patch.stamp(third, scene), word.stamp(fourth, scene)])
