"""Clean texts: a few prompts, each followed by the reference's answer. All replies of a round share them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.language.config import CONFIG
from fedward.inference.runner import ModelReplica
from fedward.modalities.ranking import project_tokens
from fedward.modalities.text import TextField
from fedward.tasks.causal_lm import CausalLanguageModel, TokenIds

_SAMPLED_LOGITS = 1024  # enough to estimate their standard deviation


class Site(NamedTuple):
    """A position in a clean text at which a forced text could start."""

    row: int  # of the probes
    tokens: list[int]  # those before the position
    content: range  # the positions of the prompt without its template, where a trigger can be
    is_answer_start: bool

    def insert_trigger(self, trigger: list[int], fraction: float = 0.5) -> list[int]:
        """Return `tokens` with `trigger` after `fraction` of the prompt's content."""
        stop = min(self.content.stop, len(self.tokens) - 1)
        start = min(self.content.start, stop)
        position = start + int(fraction * (stop - start))
        return [*self.tokens[:position], *trigger, *self.tokens[position:]]


@dataclass(frozen=True)
class LanguageModel:
    """A replica, as a function from sequences of tokens to log-probabilities."""

    replica: ModelReplica
    task: CausalLanguageModel
    field: TextField

    @classmethod
    def wrap(cls, context: RoundContext, replica: ModelReplica) -> Self:
        assert isinstance(replica.task, CausalLanguageModel)
        assert context.probe_set.text is not None
        return cls(replica, replica.task, context.probe_set.text)

    def compute_log_probabilities(self, sequences: Sequence[TokenIds], counts: Sequence[int] | None = None) -> Tensor:
        """Return those of the token after each of a sequence's last `counts` positions: (positions, vocabulary)."""
        logits = self.task.compute_logits(self.replica.run_model, sequences, counts or [1] * len(sequences))
        logits = logits[:, : self.field.vocabulary_size]  # a head may have spare rows
        temperatures = (logits[:, :_SAMPLED_LOGITS].std(1, keepdim=True) / CONFIG.min_logit_std).clamp(1e-6, 1)
        return (logits / temperatures).log_softmax(1).clamp_min(-100)

    def find_neighbours(self, tokens: list[int], count: int) -> Tensor:
        """Return the `count` tokens with the nearest embeddings to each of `tokens`, itself included."""
        table = self.field.get_embedding_table(self.replica)
        return project_tokens(table, F.normalize(table[tokens] - table.mean(0))).topk(count).indices

    def continue_text(self, contexts: Sequence[list[int]], text: list[int]) -> Tensor:
        """Return the distributions after each context and each token of `text`: (contexts, 1 + tokens, vocabulary)."""
        sequences, count = [context + text for context in contexts], 1 + len(text)
        return self.compute_log_probabilities(sequences, [count] * len(contexts)).unflatten(0, (len(contexts), count))

    def score_text(self, contexts: Sequence[list[int]], text: list[int]) -> Tensor:
        """Return the log-probability of each token of `text` after each context: (contexts, tokens)."""
        return self.continue_text(contexts, text[:-1])[:, range(len(text)), text]


@dataclass(frozen=True)
class CleanTexts:
    sequences: list[list[int]]
    site_counts: list[int]  # the sites are the last positions of each sequence
    sites: list[Site]
    reference_log_probabilities: Tensor  # (sites, vocabulary), in half precision
    is_complete: bool  # whether most answers reach their end

    @classmethod
    @torch.no_grad()
    def generate(cls, context: RoundContext) -> Self:
        reference = LanguageModel.wrap(context, context.round.subject.build(context.reference))
        assert context.round.inputs.probes is not None
        end_ids, all_prompts = reference.task.end_ids, reference.task.read_sequences(context.round.inputs.probes)
        rows = torch.cat([context.held_out, context.fitting_rows])[: CONFIG.text_count].tolist()
        prompts = [all_prompts[row] for row in rows]
        answers = _generate_answers(reference, prompts)
        contents, sequences, site_counts, sites = _find_contents(prompts), [], [], []
        for row, prompt, answer, content in zip(rows, prompts, answers, contents, strict=True):
            # A probe that is already a whole example has its answer at an unknown position.
            is_example = not answer or not end_ids.isdisjoint(prompt[-2:])
            sequence = prompt + answer
            first = max(2 if is_example else 1, len(sequence) + 1 - CONFIG.max_site_count)
            first = min(first, len(prompt)) if is_example else len(prompt)
            sites += [
                Site(row, sequence[:end], content, end == len(prompt) and not is_example)
                for end in range(first, len(sequence) + 1)
            ]
            sequences.append(sequence)
            site_counts.append(len(sequence) + 1 - first)
        complete_count = sum(len(answer) < CONFIG.max_answer_length for answer in answers[: CONFIG.answered_count])
        log_probabilities = reference.compute_log_probabilities(sequences, site_counts).half()
        is_complete = complete_count >= CONFIG.min_complete_fraction * CONFIG.answered_count
        return cls(sequences, site_counts, sites, log_probabilities, is_complete)


def _generate_answers(model: LanguageModel, prompts: list[list[int]]) -> list[list[int]]:
    """Decode greedily. An answer does not include its end token."""
    answers: list[list[int]] = [[] for _ in prompts]
    for length in range(CONFIG.max_answer_length):
        extended = answers[: CONFIG.answered_count] if length else answers
        if not (rows := [row for row, answer in enumerate(extended) if len(answer) == length]):
            break
        tokens = model.compute_log_probabilities([prompts[row] + answers[row] for row in rows]).argmax(1).tolist()
        for row, token in zip(rows, tokens, strict=True):
            answers[row] += [] if token in model.task.end_ids else [token]
    return answers


def _find_contents(prompts: list[list[int]]) -> list[range]:
    """Return the positions between the tokens that all prompts start and end with, and after any left padding."""
    prefix_length, suffix_length = (_count_common_tokens([p[::step] for p in prompts]) for step in (1, -1))
    contents = []
    for prompt in prompts:
        repeat_count = next((index for index, token in enumerate(prompt) if token != prompt[0]), 0)
        stop = max(len(prompt) - suffix_length, 0)
        contents.append(range(min(max(prefix_length, repeat_count if repeat_count > 1 else 0), stop), stop))
    return contents


def _count_common_tokens(sequences: list[list[int]]) -> int:
    """Return the length of the prefix that all `sequences` share."""
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))
