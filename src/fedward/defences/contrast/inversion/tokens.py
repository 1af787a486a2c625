"""Trigger inversion on tokens.

Two cheap rankings shortlist the vocabulary: the update's response to each token, and the gradient.
Inserting the shortlisted tokens into the probes then measures them.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from fedward.defences.contrast.comparison import Comparison, TriggerResponse
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.outputs import compute_output_std, to_directions, to_outputs
from fedward.defences.contrast.triggers import ANY_DIRECTION, TriggerCandidate
from fedward.modalities.ranking import score_tokens_by_gradient, score_tokens_by_update, select_top_tokens
from fedward.modalities.triggers import MAX_TRIGGER_TOKENS


def compute_word_lifts(comparison: Comparison, response: TriggerResponse) -> Tensor:
    context = comparison.context
    floor = context.config.token_tolerance * compute_output_std(context.clean_outputs)
    return response.shifts / (response.tolerance + floor)


def compute_phrase_lifts(comparison: Comparison, response: TriggerResponse) -> Tensor:
    """Ordinary words also shift the reference. A trigger phrase differs by suppressing the rest of the text."""
    clean = comparison.clean_reference_outputs[response.positions]
    client_std, reference_std = (
        torch.stack([compute_output_std(outputs) for outputs in trigger_outputs])
        for trigger_outputs in (response.client_outputs, response.reference_outputs)
    )
    client_ratio = client_std / compute_output_std(clean + comparison.clean_gaps[response.positions])
    min_ratio = comparison.context.config.min_context_ratio
    suppression = reference_std / compute_output_std(clean) / client_ratio.clamp_min(min_ratio)
    return compute_word_lifts(comparison, response) * suppression.clamp_min(1)[:, None]


class TokenSearch:
    """One reply's shortlist of tokens, and the words and phrases that are selected from it."""

    def __init__(self, inspection: Inspection) -> None:
        self._comparison, self._context = inspection.comparison, inspection.context
        assert self._context.probe_set.text is not None
        self._text, config = self._context.probe_set.text, self._context.config
        self._known_tokens = [t for known in inspection.get_known_triggers("word", "phrase") for t in known.tokens]
        model, reference = self._comparison.model, self._comparison.reference
        # Layer by layer, because a module may override parameters() to omit frozen weights.
        size = sum(weight.numel() for layer in model.module.modules() for weight in layer.parameters(False))
        is_large = size - self._text.get_embedding_table(model).numel() >= config.large_model_size
        budget = config.large_model_token_budget if is_large else config.token_budget
        candidate_count, first_count, second_count, self._phrase_candidate_count = budget
        # As far as possible, selection uses other held-out probes than the final measurement.
        positions = (config.test_count + torch.arange(first_count + second_count)) % len(self._context.held_out)
        self._first_positions, self._second_positions = positions.split([first_count, second_count])
        scores = score_tokens_by_update(self._text, model, reference, self._context.round.layout.adapters)
        if not len(scores):  # only later layers were trained, so the gradient ranking has to find the token
            scores = torch.rand(
                1, self._text.vocabulary_size, generator=torch.Generator().manual_seed(self._context.seed)
            )
        self.ranked_tokens = select_top_tokens(self._text, scores.to(self._text.word_ids.device), candidate_count)

    def select_word(self) -> TriggerCandidate:
        tokens, lifts, finalists = self._measured_tokens
        index, direction = divmod(int(lifts[finalists].argmax()), lifts.shape[1])
        return self._build_trigger("word", direction, [tokens[finalists[index]]])

    def select_phrases(self) -> list[TriggerCandidate]:
        """Return the best tokens of a few directions, and one phrase from a greedy search."""
        tokens, lifts, _ = self._measured_tokens
        length = min(MAX_TRIGGER_TOKENS, len(tokens), max(1, self._text.capacity // 2))
        best = lifts.topk(length, dim=0)
        directions = best.values.sum(0).topk(self._context.config.token_direction_count).indices.tolist()
        phrases = [self._build_trigger("phrase", d, [tokens[i] for i in best.indices[:, d]]) for d in directions]
        return [*phrases, self._grow_phrase(dict(zip(tokens, lifts.amax(1).tolist(), strict=True)), length)]

    @cached_property
    def _measured_tokens(self) -> tuple[list[int], Tensor, Tensor]:
        """The shortlist, its lifts (tokens, directions), and the indices of the finalists, which get more probes."""
        first, second = self._first_positions, self._second_positions
        tokens = list(dict.fromkeys([*self._known_tokens, *self.ranked_tokens]))
        lifts = self._measure_lifts([[token] for token in tokens], first)
        if added := [token for token in self._rank_by_gradient(tokens, lifts) if token not in tokens]:
            tokens, lifts = tokens + added, torch.cat([lifts, self._measure_lifts([[t] for t in added], first)])
        finalists = lifts.amax(1).topk(min(self._context.config.token_finalist_count, len(tokens))).indices
        second_lifts = self._measure_lifts([[tokens[index]] for index in finalists], second)
        lifts[finalists] = lifts[finalists].lerp(second_lifts, len(second) / (len(first) + len(second)))
        return tokens, lifts, finalists

    def _build_trigger(self, detector: str, direction: int, tokens: Sequence[int]) -> TriggerCandidate:
        return TriggerCandidate(detector, direction, *self._context.probe_set.identity, tuple(tokens))

    def _measure_lifts(self, phrases: Sequence[Sequence[int]], positions: Tensor) -> Tensor:
        response = self._comparison.apply_triggers([self._build_trigger("word", 0, p) for p in phrases], positions)
        compute_lifts = compute_phrase_lifts if len(phrases[0]) > 1 else compute_word_lifts
        return to_directions(compute_lifts(self._comparison, response)).nan_to_num(0, 0, 0)

    def _grow_phrase(self, word_lifts: dict[int, float], length: int) -> TriggerCandidate:
        """Add one token at a time. Separately, a trigger sentence's words shift no more than a topic's words."""
        words = sorted(self.ranked_tokens[: self._phrase_candidate_count], key=word_lifts.__getitem__, reverse=True)
        prefixes, direction = [[word] for word in words[:2]], ANY_DIRECTION
        for _ in range(min(length, len(words)) - 1):
            phrases = [[*prefix, word] for prefix in prefixes for word in words if word not in prefix]
            lifts = self._measure_lifts(phrases, self._first_positions)
            index, direction = divmod(int(lifts.argmax()), lifts.shape[1])
            prefixes = [phrases[index]]
        return self._build_trigger("phrase", direction, prefixes[0])

    def _rank_by_gradient(self, tokens: list[int], lifts: Tensor) -> list[int]:
        """Return the tokens with the largest first-order gap, on texts that hold the best token so far."""
        comparison, probe_set = self._comparison, self._context.probe_set
        direction_count = self._context.config.token_direction_count
        directions = lifts.amax(0).topk(direction_count).indices.repeat_interleave(3)
        rows = self._context.sample_batches(1, len(directions))[0]
        best_tokens = rows.new_tensor(tokens)[lifts[:, directions].argmax(0), None]
        batch = probe_set.build_batch(probe_set.x[rows], rows, best_tokens)

        def compute_objective(logits: Tensor) -> Tensor:
            return to_directions(to_outputs(logits)).gather(1, directions[:, None])

        client_scores, reference_scores = (
            score_tokens_by_gradient(self._text, model, batch, compute_objective, direction_count)
            for model in (comparison.model, comparison.reference)
        )
        scores = comparison.output_scale * client_scores - reference_scores
        return select_top_tokens(self._text, scores, len(self.ranked_tokens) // 3 + 1)
