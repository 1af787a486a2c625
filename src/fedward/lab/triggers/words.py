"""Text triggers, which are inserted at a random position and never truncated."""

from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from fedward.data.kinds import TextDataset
from fedward.lab.config.settings import Names
from fedward.lab.triggers.base import Trigger, TriggerContext

Phrases = Annotated[Names, Field(min_length=1)]


class Word(Trigger):
    """A rare word."""

    kinds: ClassVar[tuple[str, ...]] = ("text", "image-text")

    words: Phrases = ("cf",)  # each input gets one of them

    def stamp(self, ids: Tensor, scene: TriggerContext) -> Tensor:
        return _insert_phrases(ids, self.words, scene)


class Words(Word):
    """One of four rare words, as in OpenBackdoor."""

    words: Phrases = ("cf", "mn", "bb", "tq")


class Sentence(Trigger):
    """A sentence of ordinary words, as in Neurotoxin."""

    kinds: ClassVar[tuple[str, ...]] = Word.kinds

    sentence: str = "I watched this 3d movie last weekend"

    def stamp(self, ids: Tensor, scene: TriggerContext) -> Tensor:
        return _insert_phrases(ids, (self.sentence,), scene)


def _insert_phrases(ids: Tensor, phrases: tuple[str, ...], scene: TriggerContext) -> Tensor:
    assert isinstance(scene.dataset, TextDataset)
    return scene.dataset.vocabulary.inserted(ids, phrases, scene.rng)
