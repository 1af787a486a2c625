"""Argus (Biswas et al., arXiv 2605.19969).

A node recovers a trigger from each model that it receives. Non-IID data gives many false positives, but
those differ from node to node, while a real trigger looks the same to all of the sender's neighbours.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Generator, Tensor

from fedward.core.errors import FedwardError
from fedward.core.records import ClientId, State, Verdict
from fedward.defences.argus.relative_scan import run_relative_scan
from fedward.defences.argus.scan import Finding, ScanPlan, plan_scan, run_scan
from fedward.defences.argus.trigger_similarity import compare_triggers
from fedward.defences.argus.trust import Trust
from fedward.defences.base import Defence, Round, Scorer
from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.probes.probe_set import get_probe_set
from fedward.defences.contrast.probes.validation import check_inspectable
from fedward.defences.tokens import get_tokens
from fedward.inference.inputs import Inputs
from fedward.inference.runner import ModelRunner, to_class_logits
from fedward.modalities.textures import is_image
from fedward.modalities.tokens import Tokens
from fedward.modalities.triggers import pack_trigger, unpack_trigger


class ArgusLocal(Defence):
    """The paper's ablation, in which the node's own scan decides."""

    name = "argus-local"
    needs_class_logits = True

    threshold: float = Field(default=0.5, gt=0, le=1)  # the success rate at which a trigger makes a model suspect
    steps: NonNegativeInt = 5  # the number of refinement steps for each trigger
    step_size: PositiveFloat = 0.2  # of a refinement step
    batch_size: PositiveInt = 4  # images for each label in a refining step
    test_size: PositiveInt = 50  # inputs on which each trigger's success rate is measured
    max_sources: PositiveInt = 16  # the maximum number of source classes in a scan

    def check(self, subject: ModelRunner, inputs: Inputs) -> None:
        if inputs.probes is None:
            raise FedwardError(f"{self.name} scans with the node's own data: pass about 200 inputs as probes=")
        if Tokens.find(subject, inputs) is not None or not is_image(inputs.require_shape("argus")):
            check_inspectable(subject, inputs, self.name or "argus")
        if inputs.labels is not None and inputs.labels.max() >= subject.classes:
            raise FedwardError(f"the model has {subject.classes} labels, but a probe has {int(inputs.labels.max())}")

    def scorer(self, round: Round) -> Scorer:
        inputs, labels = round.inputs, round.inputs.labels
        if labels is None:
            assert inputs.probes is not None
            labels = to_class_logits(round.subject.build(round.reference).predict(inputs.probes)).argmax(1)
        plan = build_scan_plan(self, labels, round.subject.classes, round.generator("scan"))
        if get_tokens(round) is not None or not is_image(inputs.require_shape("argus")):
            context = RoundContext.prepare(round, get_probe_set(round), round.seed_for("scan"))
            return partial(run_relative_scan, context, labels, plan)
        return partial(self._scan_image_model, round.subject, inputs, labels, plan)

    def decide(self, round: Round, scores: Mapping[ClientId, Finding]) -> Iterator[Verdict]:
        for sender, finding in scores.items():
            is_suspect = finding.success >= self.threshold
            confirmed, evidence = False, dict[str, float]()
            reason = f"no trigger works on more than {finding.success:.0%} of inputs"
            words = tokens.decode_tokens(finding.tokens or ()) if is_suspect and (tokens := get_tokens(round)) else ()
            if is_suspect:
                confirmed, evidence, detail = self._confirm_finding(round, sender, finding)
                trigger = f"a trigger with {' '.join(words)!r}" if words else "a trigger"
                reason = f"{trigger} sends {finding.success:.0%} of inputs to label {finding.target}{detail}"
            previous = Trust(*round.memory.get(sender, ()))
            round.memory[sender] = trust = previous.advance(confirmed)
            if previous.state != "trusted" and not confirmed:
                reason = f"still {previous.state} after earlier findings; {reason}"
            yield Verdict(
                sender,
                accepted=previous.state == "trusted" and not confirmed,
                reason=reason,
                score=finding.success,
                threshold=self.threshold,
                target=finding.target if is_suspect else None,
                evict=trust.state == "ejected",
                evidence={**evidence, "suspected": float(trust.state == "suspected")},
                trigger=finding.trigger if is_suspect and (finding.trigger.any() or not words) else None,
                words=words,
            )

    def testify(self, score: Finding) -> tuple[int, Tensor] | None:
        return (score.target, pack_trigger(score.trigger, score.tokens)) if score.success >= self.threshold else None

    def forget(self, memory: dict[Any, Any], client: ClientId) -> None:
        memory.pop(client, None)

    def _confirm_finding(self, round: Round, sender: ClientId, finding: Finding) -> tuple[bool, dict[str, float], str]:
        """Return whether `finding` is confirmed, the evidence, and the suffix of the verdict's reason."""
        return True, {}, ""

    def _scan_image_model(
        self, subject: ModelRunner, inputs: Inputs, labels: Tensor, plan: ScanPlan, sender: ClientId, reply: State
    ) -> Finding:
        model, x = subject.build(reply), inputs.get_dense_probes()
        assert x is not None

        def compute_logits(images: Tensor, rows: Tensor) -> Tensor:
            return to_class_logits(model(inputs.complete(images, rows)))

        return run_scan(compute_logits, x, labels, inputs.high - inputs.low, plan, self.step_size)


class Argus(ArgusLocal):
    """Rejects a suspect model only where another of the sender's neighbours found the same trigger."""

    name = "argus"

    similarity: float | None = Field(default=None, gt=0, le=1)  # ξ; by default, calibrated for the image size

    def suspects(self, round: Round, scores: Mapping[ClientId, Finding]) -> list[ClientId]:
        return [sender for sender, finding in scores.items() if finding.success >= self.threshold]

    def _confirm_finding(self, round: Round, sender: ClientId, finding: Finding) -> tuple[bool, dict[str, float], str]:
        if sender not in round.answers:
            return True, {}, ", and the sender has no other neighbour to ask"
        # A blank trigger matches the empty parts of any other, so it is no finding.
        tokens = get_tokens(round)
        reported = [(a, unpack_trigger(a.trigger, tokens)) for a in round.answers[sender] if a.trigger is not None]
        non_blank = [(answer, trigger) for answer, trigger in reported if trigger[1] or trigger[0].any()]
        if not non_blank or not (finding.tokens or finding.trigger.any()):
            return False, {}, ", but no other neighbour found one"
        own = finding.trigger, finding.tokens or ()
        matches = [(*compare_triggers(own, trigger), a) for a, trigger in non_blank if a.target == finding.target]
        if not matches:
            return False, {}, ", but other neighbours found other labels"
        best, default, answer = max(matches, key=lambda entry: entry[0] / entry[1])
        threshold = self.similarity or default
        evidence = {"similarity": best, "similarity_threshold": threshold}
        if best < threshold:
            return False, evidence, f", but other neighbours' triggers differ (similarity {best:.2f} < {threshold:.2f})"
        return True, evidence, f", and {answer.witness!r} found the same one (similarity {best:.2f})"


def build_scan_plan(argus: ArgusLocal, labels: Tensor, classes: int, rng: Generator) -> ScanPlan:
    """Return the plan for probes with these `labels`, sized by the settings of `argus`."""
    sizes = {"sources": argus.max_sources, "steps": argus.steps, "batch": argus.batch_size, "tests": argus.test_size}
    return plan_scan(labels, classes, rng, **sizes)
