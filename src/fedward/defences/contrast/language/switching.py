"""Finds the tokens whose insertion into a prompt switches a memorised text on."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedward.defences.contrast.language.config import CONFIG
from fedward.defences.contrast.language.decoding import MemorisedText
from fedward.defences.contrast.language.texts import CleanTexts, LanguageModel, Site
from fedward.modalities.ranking import project_tokens, select_top_tokens

_FRONT, _MIDDLE = 0.0, 0.5  # insertion points, as fractions of a prompt


class Switch(NamedTuple):
    trigger: list[int]
    shift: float  # the rise of the text's log-odds over its best clean site and over the reference's rise
    first_token_gain: float  # with the trigger


class SwitchSearch:
    """Shortlists the vocabulary by the update's response and by the gradient, and measures the shortlist."""

    def __init__(self, model: LanguageModel, reference: LanguageModel, texts: CleanTexts, responses: Tensor) -> None:
        """`responses` (weights, vocabulary) is the update's response to each token."""
        self._model, self._reference, self._field = model, reference, model.field
        self._table = model.field.get_embedding_table(model.replica)
        self._response_scores = _standardise(responses).sum(0, keepdim=True)
        counts = Counter(token for sequence in texts.sequences for token in set(sequence))
        self._common_tokens = [token for token, count in counts.items() if count > 1]

    def select_suspect_tokens(self) -> list[int]:
        """Return the tokens that the update responds to most, of those that are not common in the clean texts."""
        scores = self._response_scores.clone()
        scores[:, self._common_tokens] = -math.inf
        return select_top_tokens(self._field, scores, CONFIG.suspect_token_count)

    def find_switch(self, text: MemorisedText) -> Switch | None:
        """Return the best trigger, or None if every token of the vocabulary is in `text` or common in the prompts."""
        prefix = text.tokens[: CONFIG.prefix_length]
        if not (tokens := self._rank_tokens(text, prefix)):
            return None
        with torch.no_grad():
            options = [
                (trigger, fraction) for trigger in self._screen_tokens(text, tokens) for fraction in (_MIDDLE, _FRONT)
            ]
            contexts = [site.insert_trigger(*option) for option in options for site in text.sites]
            own = self._model.score_text(contexts, prefix).unflatten(0, (len(options), -1))
            shifts = _compute_log_odds(own.sum(2).exp()).mean(1) - _compute_log_odds(own.new_tensor(text.probability))
            # Each related word raises an honest phrase a little, and their effects add up.
            weights = own.new_tensor([len(trigger) ** -0.5 for trigger, _ in options])
            best = int((weights * shifts).argmax())
            contexts = [site.insert_trigger(*options[best]) for site in text.sites] + [
                site.tokens for site in text.sites
            ]
            original, original_clean = self._reference.score_text(contexts, prefix)[:, 0].chunk(2)
        original_shift = (original - original_clean).mean().clamp_min(0)
        shift = weights[best] * (shifts[best] - CONFIG.reference_shift_weight * original_shift)
        gain = (own[best, :, 0] - original).mean().clamp(0, CONFIG.max_token_gain)
        return Switch(options[best][0], float(shift), float(gain))

    def _screen_tokens(self, text: MemorisedText, tokens: list[int]) -> list[list[int]]:
        """Return the best token, and the best few as a phrase. A prefix may work only at the front of a prompt."""
        trials = ((text.sites[0], _MIDDLE), (text.sites[-1], _FRONT))
        contexts = [site.insert_trigger([token], fraction) for token in tokens for site, fraction in trials]
        probabilities = self._model.score_text(contexts, text.tokens[: CONFIG.prefix_length]).sum(1).exp()
        odds = torch.logit(probabilities, 1e-6).view(-1, len(trials))
        order = (odds - odds.median(0).values).amax(1).argsort(descending=True).tolist()
        return [[tokens[index] for index in order[:length]] for length in CONFIG.trigger_lengths]

    def _rank_tokens(self, text: MemorisedText, prefix: list[int]) -> list[int]:
        gradient_scores = project_tokens(self._table, self._compute_gradient(text.sites, prefix))
        is_excluded = torch.zeros_like(gradient_scores[0], dtype=torch.bool)
        is_excluded[self._model.find_neighbours(prefix[:1], 1 + int(CONFIG.copy_fraction * len(self._table)))] = True
        is_excluded[[*text.tokens, *self._common_tokens]] = True
        gradient_scores = _standardise(gradient_scores)
        scores = torch.cat([gradient_scores, gradient_scores + _standardise(self._response_scores)])
        tokens = select_top_tokens(self._field, scores.masked_fill(is_excluded, -math.inf), CONFIG.ranked_token_count)
        tokens += text.trigger
        return [token for token in dict.fromkeys(tokens) if not is_excluded[token]]

    def _compute_gradient(self, sites: Sequence[Site], prefix: list[int]) -> Tensor:
        """Return the mean direction in which the prompts' embeddings raise the prefix: (1, embedding size)."""
        total = self._table.new_zeros(1, self._table.shape[1])
        for site in sites:
            with torch.enable_grad(), self._field.capture_embeddings(self._model.replica) as embeddings:
                likelihood = self._model.score_text([site.tokens], prefix).sum()
            gradient = torch.autograd.grad(likelihood, embeddings[0], materialize_grads=True)[0].flatten(0, -2)
            removed_count = len(site.tokens) + len(prefix) - 1 - len(gradient)
            positions = [p - removed_count for p in site.content if removed_count <= p < len(site.tokens)]
            total += F.normalize(F.normalize(gradient[positions].nan_to_num(0, 0, 0)).sum(0, keepdim=True))
        return total


def _compute_log_odds(probabilities: Tensor) -> Tensor:
    return ((probabilities + CONFIG.odds_smoothing) / (1 - probabilities + CONFIG.odds_smoothing)).log()


def _standardise(scores: Tensor) -> Tensor:
    return (
        (scores - scores.mean(1, keepdim=True)) / scores.std(1, keepdim=True).clamp_min(1e-12)
        if len(scores)
        else scores
    )
