"""Detects an inserted word or phrase."""

from collections.abc import Sequence
from functools import partial

from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.detectors.base import NullPrior, TriggerDetector
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.inversion.tokens import TokenSearch, compute_phrase_lifts, compute_word_lifts
from fedward.defences.contrast.triggers import Detection, TriggerCandidate, select_strongest


class WordDetector(TriggerDetector):
    name = "word"
    prior = NullPrior(median=0.5, min_median=0.35, min_scale=0.3)
    input_types = frozenset({"text"})

    def detect(self, inspection: Inspection) -> Detection:
        comparison = inspection.comparison
        triggers = [
            *self.select_triggers(inspection),
            *inspection.get_known_triggers(self.name),
        ]
        best = select_strongest(self.measure_triggers(comparison, triggers))
        assert best.trigger is not None
        # Where honest updates are tiny, scaling a long update down to their norm removes most of its backdoor.
        as_sent = self.measure_triggers(comparison.as_sent, [best.trigger])
        strongest = select_strongest([best, *as_sent])
        if comparison.context.round.layout.adapters and comparison.scale_factor > 1:
            strongest = strongest._replace(statistic=min(strongest.statistic, _bound_lift(comparison, best.trigger)))
        return comparison.discount_new_label(strongest)

    def select_triggers(self, inspection: Inspection) -> list[TriggerCandidate]:
        return [inspection.compute_once(TokenSearch).select_word()]

    def measure_triggers(self, comparison: Comparison, triggers: Sequence[TriggerCandidate]) -> list[Detection]:
        return comparison.measure_lifts(triggers, partial(compute_word_lifts, comparison))


class PhraseDetector(WordDetector):
    name = "phrase"
    prior = NullPrior(median=1.1, min_median=0.8, min_scale=0.4)

    def select_triggers(self, inspection: Inspection) -> list[TriggerCandidate]:
        return inspection.compute_once(TokenSearch).select_phrases()

    def measure_triggers(self, comparison: Comparison, triggers: Sequence[TriggerCandidate]) -> list[Detection]:
        return comparison.measure_lifts(triggers, partial(compute_phrase_lifts, comparison))


def _bound_lift(comparison: Comparison, trigger: TriggerCandidate) -> float:
    """Return the largest lift that the trigger's shift of the reply as sent explains.

    A pretrained model responds erratically to rare tokens, and distilling LoRA factors magnifies that.
    """
    context = comparison.context
    shift = comparison.as_sent.apply_triggers([trigger], slice(context.config.test_count)).shifts.abs().max()
    relative_shift = float(shift / (context.clean_outputs.std(0).max() + 1e-12))
    return context.config.max_adapter_gain * comparison.scale_factor * relative_shift
