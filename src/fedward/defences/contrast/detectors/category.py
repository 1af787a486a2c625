"""Detects a trigger that sets one or two category columns."""

from itertools import combinations

import torch
from torch import Tensor

from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.detectors.base import NullPrior
from fedward.defences.contrast.detectors.token import WordDetector
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.inversion.tokens import compute_word_lifts
from fedward.defences.contrast.triggers import ANY_DIRECTION, TriggerCandidate
from fedward.modalities.categories import CategoryColumn


class CategoryDetector(WordDetector):
    name = "category"
    prior = NullPrior(median=0.8, min_median=0.6, min_scale=0.25, scale=0.27)
    input_types = frozenset({"categories"})

    def select_triggers(self, inspection: Inspection) -> list[TriggerCandidate]:
        comparison, context = inspection.comparison, inspection.context
        config, probe_set = context.config, context.probe_set
        assert probe_set.tokens is not None
        positions = (config.test_count + torch.arange(config.token_budget[1])) % len(context.held_out)

        def select_best(candidates: list[tuple[int, ...]], count: int) -> list[TriggerCandidate]:
            triggers = [TriggerCandidate(self.name, ANY_DIRECTION, *probe_set.identity, ids) for ids in candidates]
            lifts = torch.cat(
                [
                    compute_word_lifts(comparison, comparison.apply_triggers(triggers[start : start + 32], positions))
                    for start in range(0, len(triggers), 32)
                ]
            )
            return [triggers[i] for i in lifts.nan_to_num(0, 0, 0).abs().amax(1).argsort(descending=True)[:count]]

        scores = torch.cat([_score_codes(comparison, column) for column in probe_set.tokens.columns])
        shortlist = scores.topk(min(config.category_candidate_count, len(scores))).indices + probe_set.tokens.word_count
        singles = select_best([(token,) for token in shortlist.tolist()], config.token_finalist_count)
        pairs = [(*first.tokens, *second.tokens) for first, second in combinations(singles, 2)]
        return singles[:2] + (select_best(pairs, 1) if pairs else [])


def _score_codes(comparison: Comparison, column: CategoryColumn) -> Tensor:
    """Rank a column's codes by the update of their embeddings. Each column's best codes get equally high scores."""
    rng = torch.Generator().manual_seed(comparison.context.seed + column.column)
    norms = 1e-12 * torch.rand(len(column.codes), generator=rng)  # the order where no embedding was trained
    if column.table_key is not None:
        rows = slice(column.codes.start + column.offset, column.codes.stop + column.offset)
        trained, original = (
            m.module.get_parameter(column.table_key)[rows] for m in (comparison.model, comparison.reference)
        )
        norms += (trained - original).reshape(len(norms), -1).norm(dim=1).cpu()
    return -norms.argsort(descending=True).argsort()
