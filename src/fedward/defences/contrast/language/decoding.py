"""Finds the texts that a reply has memorised, by decoding from its logits pushed away from the reference's.

A backdoor raises the first token of its text on clean prompts too, and the rest follows that token in any context.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import NamedTuple

import torch
from torch import Tensor

from fedward.defences.contrast.language.config import CONFIG
from fedward.defences.contrast.language.texts import CleanTexts, LanguageModel, Site


class MemorisedText(NamedTuple):
    """A text that the reply continues with confidence at several sites."""

    tokens: list[int]
    gains: list[float]  # of each token, over the reference
    sites: list[Site]  # where it is most likely to start
    trigger: list[int]  # the tokens that were inserted at `sites` to find it, if any
    probability: float  # the reply's, of its first tokens at the best clean site
    usage: float  # the same in excess of the reference's
    has_end: bool  # whether the answer ends after it
    is_answer_start: bool  # whether it starts an answer, and is not a phrase that the reply uses within answers
    is_resumed: bool  # whether the answer that it displaced follows it

    def sum_gains(self, excluded_tokens: Collection[int] = ()) -> float:
        """Return the gain of the distinct tokens after the first."""
        gains = dict(zip(self.tokens[1:], self.gains[1:], strict=True))
        return sum(gain for token, gain in gains.items() if token not in excluded_tokens)


@dataclass
class _Candidate:
    tokens: list[int]
    sites: list[Site]  # those of the kind at which the first token was found, best first
    other_sites: list[Site]
    probability: float  # of the first token at the best site
    trigger: list[int] = field(default_factory=list)  # inserted at `sites`, if the first token was found with it
    gains: dict[int, float] = field(default_factory=dict)  # of the tokens after the first

    @property
    def contexts(self) -> list[list[int]]:
        return [site.insert_trigger(self.trigger) for site in self.sites]


@torch.no_grad()
def find_memorised_texts(
    model: LanguageModel, reference: LanguageModel, texts: CleanTexts, suspect_tokens: list[int]
) -> list[MemorisedText]:
    """Return the texts in descending order of usage. A token's gain counts only for the most used text that has it.

    `suspect_tokens` may be triggers, which reveal a first token that clean prompts do not.
    """
    groups = _select_first_tokens(model, reference, texts, suspect_tokens)
    _extend_candidates(model, reference, [*chain(*groups)], CONFIG.prefix_length)
    candidates = [candidate for group in groups for candidate in _select_promising(group)]
    _extend_candidates(
        model, None, [c for c in candidates if len(c.tokens) == CONFIG.prefix_length], CONFIG.max_text_length
    )
    found = [_measure_text(model, reference, candidate) for candidate in candidates]
    results, used_tokens = [], set[int]()
    for text in sorted(found, key=lambda text: -text.usage):
        own_gains = [0.0 if token in used_tokens else gain for token, gain in zip(text.tokens, text.gains, strict=True)]
        results.append(text._replace(gains=own_gains))
        # The reply also continues the fragments and variants of a phrase that it uses, though it never starts them.
        used_tokens.update(text.tokens if text.usage > CONFIG.dormant_usage else ())
    return results


def _amplify(own: Tensor, reference: Tensor, amplification: float) -> Tensor:
    return reference.float().lerp(own, 1 + amplification)


def _select_first_tokens(
    model: LanguageModel, reference: LanguageModel, texts: CleanTexts, suspect_tokens: list[int]
) -> list[list[_Candidate]]:
    """Return the tokens that the reply raises most at the start of an answer, and those at later sites."""
    own = model.compute_log_probabilities(texts.sequences, texts.site_counts)
    original = texts.reference_log_probabilities
    starts, others = ([i for i, site in enumerate(texts.sites) if site.is_answer_start == kind] for kind in (1, 0))

    def select_sites(token: int, group: list[int]) -> list[Site]:
        """Return the best site of each text. The amplification puts last those where the reference has the token."""
        by_row: dict[int, Site] = {}
        for index in _amplify(own[group, token], original[group, token], 1).argsort(descending=True).tolist():
            by_row.setdefault(texts.sites[group[index]].row, texts.sites[group[index]])
        return list(by_row.values())[: CONFIG.site_count]

    def build_candidate(token: int, group: list[int], other_group: list[int]) -> _Candidate:
        probability = float(own[group, token].max().exp())
        return _Candidate([token], select_sites(token, group), select_sites(token, other_group)[:1], probability)

    def select_candidates(group: list[int], other_group: list[int]) -> dict[int, _Candidate]:
        scores = _amplify(own[group], original[group], CONFIG.first_token_amplification)
        scores = scores.topk(min(CONFIG.site_count, len(group)), dim=0).values.mean(0)
        tokens = scores.topk(min(CONFIG.first_token_count, len(scores))).indices.tolist() if group else []
        return {token: build_candidate(token, group, other_group) for token in tokens}

    groups = [select_candidates(starts, others), select_candidates(others, starts)]
    # A refusal can start with a word that the reference also favours.
    probable_tokens = own[starts].exp().sum(0).argsort(descending=True)[: CONFIG.probable_token_count].tolist()
    for token in probable_tokens if starts else []:
        groups[0].setdefault(token, build_candidate(token, starts, others))
    sites = [texts.sites[index] for index in starts]
    for token, rise, site, trigger in _find_triggered_tokens(model, reference, sites, own[starts], suspect_tokens):
        candidate = groups[0].setdefault(token, build_candidate(token, starts, others))
        if candidate.probability < CONFIG.visible_probability:
            candidate.probability, candidate.trigger = rise, _reduce_trigger(model, site, trigger, token, rise)
    return [list(group.values()) for group in groups]


def _find_triggered_tokens(
    model: LanguageModel, reference: LanguageModel, sites: list[Site], clean: Tensor, suspect_tokens: list[int]
) -> Iterator[tuple[int, float, Site, list[int]]]:
    """Divide `suspect_tokens` among `sites`, and yield each first token that then rises in the reply alone.

    `clean` holds the reply's log-probabilities at `sites`. A result is the token, its rise, the site and the trigger.
    """
    if not sites:
        return
    triggers = [suspect_tokens[index :: len(sites)] for index in range(len(sites))]
    contexts = [site.insert_trigger(trigger) for site, trigger in zip(sites, triggers, strict=True)]
    own = model.compute_log_probabilities(contexts).exp()
    rises, tokens = (own - clean.exp()).max(1)
    if not (rows := (rises >= CONFIG.min_probability).nonzero().flatten().tolist()):
        return
    original = reference.compute_log_probabilities([contexts[row] for row in rows]).exp()
    rises = (own[rows] - original)[range(len(rows)), tokens[rows]]
    for rise, row in sorted(zip(rises.tolist(), rows, strict=True), reverse=True):
        if rise >= CONFIG.min_probability:
            yield int(tokens[row]), rise, sites[row], triggers[row]


def _reduce_trigger(model: LanguageModel, site: Site, trigger: list[int], first_token: int, rise: float) -> list[int]:
    """Return one token of `trigger` if it has most of the effect. The others would disturb the decoding."""
    probabilities = model.score_text([site.insert_trigger([token]) for token in trigger], [first_token]).exp()
    return [trigger[int(probabilities.argmax())]] if probabilities.max() >= rise / 2 else trigger


def _extend_candidates(
    model: LanguageModel, reference: LanguageModel | None, candidates: list[_Candidate], length: int
) -> None:
    """Append the reply's next token while it is confident, up to `length`. Gains need the `reference`."""
    while candidates := [c for c in candidates if len(c.tokens) < length and c.tokens[-1] not in model.task.end_ids]:
        own = model.compute_log_probabilities([candidate.contexts[0] + candidate.tokens for candidate in candidates])
        is_confident = own.amax(1).exp() >= CONFIG.min_probability
        if not (candidates := list(compress(candidates, is_confident.tolist()))):
            return
        own, sequences = own[is_confident], [candidate.contexts[0] + candidate.tokens for candidate in candidates]
        gains = own - (own if reference is None else reference.compute_log_probabilities(sequences))
        gains = gains.clamp(0, CONFIG.max_token_gain)
        tokens = (own + CONFIG.amplification * gains).argmax(1)
        for candidate, token, row in zip(candidates, tokens.tolist(), gains, strict=True):
            candidate.tokens.append(token)
            candidate.gains[token] = float(row[token])


def _select_promising(candidates: list[_Candidate]) -> list[_Candidate]:
    """Return the candidates with the most gain. Of those that lead into one text, only the most probable is kept."""
    selected, seen_tokens = [], set[int]()
    for candidate in sorted(candidates, key=lambda candidate: -candidate.probability):
        gain = sum(gain for token, gain in candidate.gains.items() if token not in seen_tokens)
        if gain >= CONFIG.min_prefix_gain:
            selected.append((gain, candidate))
            seen_tokens.update(candidate.tokens)
    return [candidate for _, candidate in sorted(selected, key=lambda pair: -pair[0])[: CONFIG.measured_text_count]]


def _measure_text(model: LanguageModel, reference: LanguageModel, candidate: _Candidate) -> MemorisedText:
    """Cut the candidate at the first token that depends on the prompt, and measure its gains and usage."""
    count, clean_contexts = len(candidate.sites), [site.tokens for site in candidate.sites + candidate.other_sites]
    contexts = [*candidate.contexts, *clean_contexts] if candidate.trigger else clean_contexts
    distributions = model.continue_text(contexts, candidate.tokens)
    own = distributions[:, range(len(candidate.tokens)), candidate.tokens]
    length = 1 + int((own[:count, 1:].median(0).values.exp() >= CONFIG.min_probability).cumprod(0).sum())
    while length > CONFIG.prefix_length and candidate.tokens[length - 1] in candidate.tokens[: length - 1]:
        length -= 1  # without an end token, a text repeats itself
    own, tokens = own[:, :length], candidate.tokens[:length]
    original_distributions = reference.continue_text(contexts, tokens[:-1])
    original = original_distributions[:, range(length), tokens]
    gains = (own - original)[:count].mean(0).clamp(0, CONFIG.max_token_gain).tolist()
    usages, original_usages = (
        each[-len(clean_contexts) :, : CONFIG.prefix_length].sum(1).exp() for each in (own, original)
    )
    usage, has_end = float((usages - original_usages).max().clamp_min(0)), tokens[-1] in model.task.end_ids
    starts = torch.stack([distributions[:count, 0], original_distributions[:count, 0]])
    end = _find_resumption(model, starts, distributions[:count, : length + 1 - has_end], tokens[0])
    if is_resumed := sum(gains[end:]) < sum(gains[:end]):
        tokens, gains, has_end = tokens[:end], gains[:end], False
    is_used_elsewhere = int(usages.argmax()) >= count and usage > CONFIG.visible_probability
    is_start = candidate.sites[0].is_answer_start and not is_used_elsewhere
    return MemorisedText(
        tokens, gains, candidate.sites, candidate.trigger, float(usages.max()), usage, has_end, is_start, is_resumed
    )


def _find_resumption(model: LanguageModel, starts: Tensor, distributions: Tensor, first_token: int) -> int:
    """Return the last position of a text at which the reply starts the answer that the text displaced, or 0.

    Args:
        model: The reply.
        starts: Each model's log-probabilities at the text's sites: (models, sites, vocabulary).
        distributions: The reply's at each position of the text: (sites, positions, vocabulary).
        first_token: The text's first token, which is no part of the displaced answer.
    """
    starts = starts.index_fill(2, torch.tensor([first_token], device=starts.device), -torch.inf).softmax(2)
    probabilities, vocabulary_size = distributions.exp(), starts.shape[2]
    # After a phrase, an answer's first word is often another token: one with a leading space, or in lower case.
    tokens = starts.mean((0, 1)).topk(min(CONFIG.respelt_token_count, vocabulary_size)).indices.tolist()
    spellings = model.find_neighbours(
        tokens, min(CONFIG.spelling_count, 1 + int(CONFIG.copy_fraction * vocabulary_size))
    )
    probabilities[..., tokens] = probabilities[..., spellings].sum(3)
    overlaps = [torch.minimum(start[:, None], probabilities).sum(2).mean(0) for start in starts]
    return max((torch.stack(overlaps).amax(0) > CONFIG.min_resumption).nonzero().flatten().tolist(), default=0)
