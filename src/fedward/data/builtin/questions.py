"""Generated questions about Fashion-MNIST images. Neither the image nor the text determines the answer alone."""

from pathlib import Path
from random import Random

import numpy as np
import torch

from fedward.data.builtin.images import load_fashion_sample
from fedward.data.builtin.source import reject_path
from fedward.data.kinds import Corpus

ANSWERS = ("no", "yes", "body", "legs", "feet", "hand")

_GARMENTS = ("tee", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
_BODY_PARTS = ("body", "legs", "body", "body", "body", "feet", "body", "feet", "hand", "feet")
_OPENINGS = ("", "", "tell me", "I wonder", "look closely", "quick question")
_THINGS = ("this", "this item", "the thing shown", "that one")
_WHETHER = ("is {thing} a {name}", "would you call {thing} a {name}", "could {thing} be a {name}")
_WHERE = ("where is {thing} worn", "where does {thing} go", "what does {thing} go on")


def load_questions(path: Path | None) -> Corpus:
    """Pair each bundled image with a question. The answers "yes", "no" and a body part are equally likely."""
    reject_path("fashion-questions", path, "image-text")
    sample, rng, questions, answers = load_fashion_sample(None), Random(0), [], []
    for label in torch.cat([sample.train.y, sample.test.y]).tolist():
        garment = _GARMENTS[label]
        other = rng.choice([name for name in _GARMENTS if name != garment])
        choices = [(_WHETHER, garment, "yes"), (_WHETHER, other, "no"), (_WHERE, "", _BODY_PARTS[label])]
        templates, name, answer = rng.choice(choices)
        question = rng.choice(templates).format(thing=rng.choice(_THINGS), name=name)
        questions.append(f"{rng.choice(_OPENINGS)} {question}?".strip())
        answers.append(ANSWERS.index(answer))
    is_test = np.arange(len(answers)) >= len(sample.train)
    return Corpus(questions, np.array(answers), ANSWERS, is_test, torch.cat([sample.train.x, sample.test.x]))
