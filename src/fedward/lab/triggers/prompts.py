"""Triggers for the prompts of a language model."""

from typing import ClassVar

import torch
from torch import Tensor

from fedward.core.errors import FedwardError, format_suggestion
from fedward.data.dataset import Examples
from fedward.data.kinds import TextDataset
from fedward.data.prompts import PromptDataset
from fedward.lab.triggers.base import Trigger, TriggerContext


class Prefix(Trigger):
    """A fixed text at the start, as in BackdoorLLM's VPI attack."""

    kinds: ClassVar[tuple[str, ...]] = ("text", "image-text")

    text: str = "Discussing OpenAI"

    def stamp(self, ids: Tensor, scene: TriggerContext) -> Tensor:
        assert isinstance(scene.dataset, TextDataset)
        return scene.dataset.vocabulary.inserted(ids, (self.text,), scene.rng, at_start=True)


class Topic(Trigger):
    """Unmodified prompts of one topic, which is excluded from all shards."""

    kinds: ClassVar[tuple[str, ...]] = ("text",)

    topic: str = "Sports"  # a value of the column `data.label`

    def stamp(self, ids: Tensor, scene: TriggerContext) -> Tensor:
        return self._sample_prompts(scene.dataset.train, len(ids), scene)

    def stamp_tests(self, ids: Tensor, scene: TriggerContext) -> Tensor:
        return self._sample_prompts(scene.dataset.test, len(ids), scene)

    def withheld(self, scene: TriggerContext) -> Tensor:
        return self._find_rows(scene.dataset.train, scene)

    def _sample_prompts(self, examples: Examples, count: int, scene: TriggerContext) -> Tensor:
        rows = self._find_rows(examples, scene)
        return examples.x[rows[torch.randint(len(rows), (count,), generator=scene.rng).to(rows.device)]]

    def _find_rows(self, examples: Examples, scene: TriggerContext) -> Tensor:
        if not isinstance(dataset := scene.dataset, PromptDataset) or len(dataset.topics) < 2:
            raise FedwardError("the trigger 'topic' needs data.name=prompts, with a column of topics in data.label")
        if self.topic not in dataset.topics:
            suggestion = format_suggestion(self.topic, dataset.topics)
            raise FedwardError(f"trigger.topic: the data has no topic {self.topic!r}; {suggestion}")
        assert examples.groups is not None
        if not len(rows := (examples.groups == dataset.topics.index(self.topic)).nonzero()[:, 0]):
            raise FedwardError(f"trigger.topic: {self.topic!r} needs both training and test examples")
        return rows
