"""Data for causal language models: prompts with their answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.data.dataset import NO_TARGET, Examples, split_examples
from fedward.data.kinds import TextDataset
from fedward.data.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class PromptDataset(TextDataset):
    """`x` holds prompts and `y` their answers, as token ids padded on the right. `groups` holds their topics."""

    task: ClassVar[str] = "causal-lm"
    topics: tuple[str, ...]  # the topic names, by index

    def normalise(self, rows: Tensor) -> dict[str, Tensor]:
        """Return a tokenizer's batch, padded on the left so that the answers start in one column."""
        is_token, order = (rows != self.vocabulary.pad).long().sort(dim=1, stable=True)
        return {"input_ids": rows.gather(1, order), "attention_mask": is_token}

    def encode_answer(self, text: str, setting: str, is_complete: bool = True) -> Tensor:
        """Return `text`, the value of `setting`, as a row of `y`. If complete, it gets an end token where one fits."""
        (ids,), width = self.vocabulary.tokenize([text]), self.train.y.shape[1]
        if not text.strip() or len(ids) > width:
            raise FedwardError(
                f"{setting} must have 1 to {width} tokens, but {text!r:.80} has {len(ids) if text.strip() else 0}; "
                "change it or data.output_length"
            )
        return _pad_answers([[*ids, *self.vocabulary.end] if is_complete else ids], width)[0].to(self.train.y.device)

    def convert_to_upper_case(self, examples: Examples) -> Examples:
        """Return `examples` with their prompts and answers in upper case."""
        prompts, answers = (
            self.vocabulary.tokenize([self.vocabulary.decode(row[row != NO_TARGET]).upper() for row in rows])
            for rows in (examples.x.cpu(), examples.y.cpu())
        )
        end = self.vocabulary.end
        is_ended = torch.isin(examples.y, examples.y.new_tensor(end)).any(1).tolist()
        answers = [[*ids, *end] if flag else ids for ids, flag in zip(answers, is_ended, strict=True)]
        x, y = _pad_prompts(prompts, examples.x.shape[1], self.vocabulary), _pad_answers(answers, examples.y.shape[1])
        return replace(examples, x=x.to(examples.x.device), y=y.to(examples.y.device))


@dataclass(frozen=True)
class PromptCorpus:
    """Texts for a causal language model, before tokenization.

    Attributes:
        texts: One prompt per example.
        answers: One answer per example. With None, the answer is the continuation of a text's first tokens.
        groups: The topic indices.
        topics: The topic names, by index.
        is_test: A boolean mask over the test examples.
    """

    texts: Sequence[str]
    answers: Sequence[str] | None
    groups: np.ndarray
    topics: tuple[str, ...]
    is_test: np.ndarray

    def encode(self, length: int, output_length: int, pretrained: str | None) -> PromptDataset:
        """Tokenize to `length` ids per prompt and `output_length` per answer. Examples that lack either are dropped."""
        if pretrained is None:
            raise FedwardError("prompts need a causal language model and its tokenizer; set model.name to causal-lm")
        vocabulary = Vocabulary.from_pretrained(pretrained).for_prompts()
        prompts = vocabulary.tokenize(self.texts)
        if self.answers is None:
            capacity = length - len(vocabulary.prefix)
            ends = [min(capacity, max(len(ids) // 2, len(ids) - output_length)) for ids in prompts]
            answers = [ids[end:] for ids, end in zip(prompts, ends, strict=True)]
            prompts = [ids[:end] for ids, end in zip(prompts, ends, strict=True)]
        else:
            answers = [ids and [*ids, *vocabulary.end] for ids in vocabulary.tokenize(self.answers)]
        is_complete = np.array([bool(prompt and answer) for prompt, answer in zip(prompts, answers, strict=True)])
        x, y = _pad_prompts(prompts, length, vocabulary), _pad_answers(answers, output_length)
        examples = Examples(x, y, torch.from_numpy(self.groups))[torch.from_numpy(is_complete)]
        train, test = split_examples(examples, self.is_test[is_complete])
        return PromptDataset(train, test, (), vocabulary=vocabulary, topics=self.topics)


def _pad_prompts(prompts: list[list[int]], length: int, vocabulary: Vocabulary) -> Tensor:
    """A long prompt keeps its end, which the answer follows."""
    rows = [[*vocabulary.prefix, *ids[len(vocabulary.prefix) - length :]] for ids in prompts]
    return torch.tensor([row + [vocabulary.pad] * (length - len(row)) for row in rows])


def _pad_answers(answers: list[list[int]], length: int) -> Tensor:
    return torch.tensor([ids[:length] + [NO_TARGET] * (length - len(ids)) for ids in answers])
