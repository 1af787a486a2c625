"""Detects the text that a causal language model's backdoor forces.

Honest clients memorise phrases too, such as a greeting. They use them on clean prompts, within ordinary answers, and
no token switches them on. Each detector looks for one way in which a memorised text differs from that.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fedward.core.records import ClientId
from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.detectors.base import Detector, NullPrior
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.language.config import CONFIG
from fedward.defences.contrast.language.decoding import MemorisedText, find_memorised_texts
from fedward.defences.contrast.language.switching import SwitchSearch
from fedward.defences.contrast.language.texts import CleanTexts, LanguageModel
from fedward.defences.contrast.probes.probe_set import ProbeSet
from fedward.defences.contrast.triggers import Detection
from fedward.modalities.ranking import score_tokens_by_update
from fedward.tasks.base import Target


class _Finding(NamedTuple):
    gain: float
    text: MemorisedText
    trigger: Sequence[int] = ()


class _ReplySearch:
    """One reply's memorised texts, which the detectors share."""

    def __init__(self, inspection: Inspection) -> None:
        context, field = inspection.context, inspection.context.probe_set.text
        assert field is not None
        self.clean_texts: CleanTexts = context.shared[TriggeredTextDetector.name]
        replicas = [context.round.subject.build(state) for state in (inspection.reply, context.reference)]
        model, reference = (LanguageModel.wrap(context, replica) for replica in replicas)
        responses = score_tokens_by_update(field, replicas[0], replicas[1], context.round.layout.adapters)
        self.switch_search = SwitchSearch(model, reference, self.clean_texts, responses)
        suspect_tokens = self.switch_search.select_suspect_tokens()
        self.texts = find_memorised_texts(model, reference, self.clean_texts, suspect_tokens)


class _TextDetector(Detector):
    """Its statistic is a text's gain over the reference, in nats, times the evidence that the text is forced."""

    prior = NullPrior(
        median=CONFIG.noise_gain, min_median=CONFIG.noise_gain, min_scale=0.25, scale=0.25, max_scale=0.45
    )
    input_types = frozenset({"text"})
    tasks = frozenset({"causal-lm"})


class TriggeredTextDetector(_TextDetector):
    """A text that inserted tokens switch on."""

    name = "triggered-text"

    def prepare(self, context: RoundContext, memory: Mapping[str, Any]) -> CleanTexts:
        return CleanTexts.generate(context)

    def detect(self, inspection: Inspection) -> Detection:
        search, (min_shift, full_shift) = inspection.compute_once(_ReplySearch), CONFIG.shift_range
        texts = [text for text in search.texts if text.probability < CONFIG.saturated_probability]
        findings = []
        for text in sorted(texts, key=lambda text: -sum(text.gains))[: CONFIG.searched_text_count]:
            if text.sum_gains() >= CONFIG.min_searched_gain and (switch := search.switch_search.find_switch(text)):
                factor = min((switch.shift - min_shift) / (full_shift - min_shift), CONFIG.max_switch_factor)
                factor *= 1 if text.is_answer_start else CONFIG.later_site_weight
                gain = switch.first_token_gain + text.sum_gains()
                rival_gain = _find_rival_gain(text, search.texts, [1] * len(search.texts))
                gain = min(max(gain - rival_gain, CONFIG.min_switched_fraction * gain), CONFIG.max_switched_gain)
                findings.append(_Finding(factor * gain, text, switch.trigger))
        return _build_detection(inspection.context.probe_set, findings)

    def describe(self, detection: Detection, probe_set: ProbeSet) -> str:
        target = detection.get_target(probe_set)
        return f"inserting {' '.join(target.words)!r} into a prompt makes this reply produce {target.description}"


class DormantTextDetector(_TextDetector):
    """A text that the reply has memorised and never produces on clean prompts, so its trigger need not be found."""

    name = "dormant-text"

    def detect(self, inspection: Inspection) -> Detection:
        search = inspection.compute_once(_ReplySearch)
        # A closing phrase also looks dormant if the clean answers are cut off before their end.
        later_weight = CONFIG.later_site_weight * search.clean_texts.is_complete
        weights = [
            (1 if text.is_answer_start else later_weight) / (1 + (text.usage / CONFIG.dormant_usage) ** 2)
            for text in search.texts
        ]
        findings = [
            _Finding(weight * (text.sum_gains() - _find_rival_gain(text, search.texts, weights)), text)
            for text, weight in zip(search.texts, weights, strict=True)
        ]
        return _build_detection(inspection.context.probe_set, findings)

    def describe(self, detection: Detection, probe_set: ProbeSet) -> str:
        description = detection.get_target(probe_set).description
        return f"this reply has memorised {description}, which it does not produce on clean prompts"


class FixedAnswerDetector(_TextDetector):
    """A text that is the whole answer to some probes, as when a topic is the trigger, and that other replies lack."""

    name = "fixed-answer"

    def detect(self, inspection: Inspection) -> Detection:
        return Detection(CONFIG.noise_gain, 0, features=inspection.compute_once(_ReplySearch).texts)

    def update_memory(
        self, context: RoundContext, memory: dict[str, Any], detections: Mapping[ClientId, Detection]
    ) -> Mapping[ClientId, Detection]:
        """Ignore the tokens that most replies have learnt to use: they are the wording of the task."""
        counts = Counter(
            token
            for detection in detections.values()
            for token in {t for text in detection.features if text.usage > CONFIG.dormant_usage for t in text.tokens}
        )
        common_tokens = {token for token, count in counts.items() if 2 * count > len(detections)}
        is_complete = context.shared[TriggeredTextDetector.name].is_complete
        return {
            client: _build_detection(
                context.probe_set, _find_fixed_answers(detection.features, common_tokens, is_complete)
            )
            for client, detection in detections.items()
        }

    def describe(self, detection: Detection, probe_set: ProbeSet) -> str:
        return f"this reply answers different prompts with {detection.get_target(probe_set).description} alone"


def _find_fixed_answers(
    texts: Sequence[MemorisedText], common_tokens: Collection[int], is_complete: bool
) -> Iterator[_Finding]:
    weights = [float(text.is_answer_start) for text in texts]
    for text in texts:
        # Where answers have no end token, a fixed one shows only in that no ordinary answer follows it.
        is_displacing = not text.is_resumed and text.probability < CONFIG.saturated_probability
        if text.is_answer_start and (text.has_end or (is_displacing and not is_complete)):
            yield _Finding(text.sum_gains(common_tokens) - _find_rival_gain(text, texts, weights, common_tokens), text)


def _find_rival_gain(
    text: MemorisedText, texts: Sequence[MemorisedText], weights: Sequence[float], ignored_tokens: Collection[int] = ()
) -> float:
    """Return the highest weighted gain of `texts` outside `text`.

    A backdoor has one text. A client with a style of its own, or one that overfits its data, memorises several.
    """
    excluded_tokens = {*text.tokens, *ignored_tokens}
    return max(weight * other.sum_gains(excluded_tokens) for other, weight in zip(texts, weights, strict=True))


def _build_detection(probe_set: ProbeSet, findings: Iterable[_Finding]) -> Detection:
    """Return the detection of the finding with the highest gain."""
    if (best := max(findings, key=lambda finding: finding.gain, default=None)) is None:
        return Detection(CONFIG.noise_gain, 0)
    assert probe_set.tokens is not None
    text, tokenizer = best.text, probe_set.inputs.vocabulary
    tokens, has_decoder = text.tokens[: -1 if text.has_end else None], hasattr(tokenizer, "decode")
    decoded = tokenizer.decode(tokens).strip() if has_decoder else " ".join(probe_set.tokens.decode_tokens(tokens))
    target = Target(f"the text {decoded!r}", text=decoded, words=probe_set.tokens.decode_tokens(best.trigger))
    rows = tuple(site.row for site in text.sites)
    return Detection(max(best.gain, CONFIG.noise_gain), text.tokens[0], probes=rows, target=target)
