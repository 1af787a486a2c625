"""Measures how much further a perturbation shifts a client's model than the reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from fedward.core.records import State
from fedward.defences.contrast.context import RandomPerturbations, RoundContext
from fedward.defences.contrast.optimizer import compute_rms, minimise_losses
from fedward.defences.contrast.outputs import compute_output_std, infer_label, to_directions, to_outputs
from fedward.defences.contrast.probes.probe_set import add_local_statistics
from fedward.defences.contrast.triggers import ANY_DIRECTION, Detection, TriggerCandidate, stack_triggers
from fedward.inference.runner import ModelReplica

_MAX_PASS_BATCHES = 2  # a memory limit, in batches of probes


class TriggerResponse(NamedTuple):
    """Both models' outputs under some triggers. A lift is `shifts` over a form of `tolerance`."""

    positions: Tensor | slice  # indices into the held-out probes
    client_outputs: Tensor  # (triggers, probes, outputs)
    reference_outputs: Tensor
    shifts: Tensor  # (triggers, outputs): the mean change of the gap between the models
    tolerance: Tensor  # (triggers, outputs): the shift that honest drift explains


@dataclass(frozen=True)
class Comparison:
    """A client's model and the reference. A gap is the difference of their outputs."""

    context: RoundContext
    model: ModelReplica
    reference: ModelReplica
    sent_state: State
    scale_factor: float = 1.0  # of the update in `model`

    @classmethod
    def build(cls, context: RoundContext, state: State, scale_factor: float = 1.0) -> "Comparison":
        """Multiply the update in `state` by `scale_factor`, then distil it towards the reference on clean probes."""
        round, config, probe_set = context.round, context.config, context.probe_set
        keys = [key for key in round.layout.parameters if not torch.equal(state[key], round.reference[key])]
        amplified = round.scale_update(state, scale_factor)
        model = round.subject.build(add_local_statistics(round, probe_set, amplified), trainable=keys)

        def compute_loss(rows: Tensor) -> Tensor:
            # A constant offset cancels in every lift, and removing it would also weaken the backdoor.
            return (probe_set.compute_outputs(model, rows) - context.clean_outputs[rows]).var(0).mean()

        if weights := model.get_tensors(keys):
            rates = [config.distillation_rate * compute_rms(weights[k].detach() - round.reference[k]) for k in keys]
            batches = context.sample_batches(config.distillation_steps, config.distillation_batch_size)
            minimise_losses(list(weights.values()), rates, [partial(compute_loss, rows) for rows in batches])
        return cls(context, model, round.subject.build(context.reference), state, scale_factor)

    @cached_property
    def as_sent(self) -> "Comparison":
        """The comparison without amplification or distillation."""
        round, probe_set = self.context.round, self.context.probe_set
        return replace(
            self, model=round.subject.build(add_local_statistics(round, probe_set, self.sent_state)), scale_factor=1.0
        )

    @cached_property
    def clean_outputs(self) -> Tensor:
        """The client's outputs on the held-out probes."""
        return self.context.probe_set.predict_outputs(self.model, self.context.held_out)

    @cached_property
    def clean_reference_outputs(self) -> Tensor:
        return self.context.clean_outputs[self.context.held_out]

    @cached_property
    def output_scale(self) -> Tensor | float:
        """For text, the factor that matches the client's output std to the reference's.

        Fine-tuning changes the confidence in every token, which would otherwise count as a lift of each.
        """
        if self.context.probe_set.text is None:
            return 1.0
        return compute_output_std(self.clean_reference_outputs) / compute_output_std(self.clean_outputs)

    @cached_property
    def clean_gaps(self) -> Tensor:
        return self.output_scale * self.clean_outputs - self.clean_reference_outputs

    @cached_property
    def gap_std(self) -> Tensor:
        """For each output, the gap's standard deviation on clean probes, with a floor above rounding error."""
        std = self.clean_gaps.std(0)
        return (std + std.mean()) / 2 + 1e-5 * self.context.clean_outputs.abs().mean() + 1e-12

    @cached_property
    def patch_responses(self) -> Tensor:
        return self.compute_random_responses(self.context.patches)

    @cached_property
    def blend_responses(self) -> Tensor:
        return self.compute_random_responses(self.context.blends)

    def estimate_drift(self, reference_outputs: Tensor, rows: Tensor) -> Tensor:
        """Return the gap that honest drift explains, given the reference's outputs on perturbed `rows`."""
        clean_outputs, gap_std = self.context.clean_outputs, self.gap_std.mean()
        weight = self.context.config.drift_weight * (gap_std / (clean_outputs.std(0).mean() + gap_std))
        return weight * ((reference_outputs - clean_outputs[rows]).square().mean(-1) + 1e-12).sqrt()

    def compute_random_responses(self, samples: RandomPerturbations, token_ids: Tensor | None = None) -> Tensor:
        """Return each sample's normalised shift of each output: (samples, outputs)."""
        rows = self.context.held_out[samples.positions]
        outputs = self.context.probe_set.predict_outputs(self.model, rows, samples.perturbations, token_ids)
        shifts = self.output_scale * outputs - samples.reference_outputs - self.clean_gaps[samples.positions]
        return shifts / (self.gap_std + self.estimate_drift(samples.reference_outputs, rows)[:, None])

    def run_models(self, x: Tensor, rows: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the client's and the reference's outputs on `x` (triggers, rows, ...) with each trigger's tokens."""
        token_ids = None if token_ids is None else token_ids.repeat_interleave(len(rows), 0)
        batch = self.context.probe_set.build_batch(x.flatten(0, 1), rows.repeat(len(x)), token_ids)
        client, reference = (to_outputs(m(batch)).unflatten(0, x.shape[:2]) for m in (self.model, self.reference))
        return self.output_scale * client, reference

    @torch.no_grad()
    def apply_triggers(self, triggers: Sequence[TriggerCandidate], positions: Tensor | slice) -> TriggerResponse:
        rows = self.context.held_out[positions]
        perturbations, token_ids = stack_triggers(triggers)
        probe_set = self.context.probe_set
        batches = torch.arange(len(triggers)).split(max(1, _MAX_PASS_BATCHES * probe_set.batch_size // len(rows)))
        outputs = [
            self.run_models(
                perturbations.select_rows(batch).apply_to(probe_set.x[rows]),
                rows,
                None if token_ids is None else token_ids[batch],
            )
            for batch in batches
        ]
        client, reference = map(torch.cat, zip(*outputs, strict=True))
        shifts = (client - reference - self.clean_gaps[positions]).mean(1)
        tolerance = self.gap_std + self.estimate_drift(reference, rows).mean(1, keepdim=True)
        return TriggerResponse(positions, client, reference, shifts, tolerance)

    def measure_lifts(
        self, triggers: Sequence[TriggerCandidate], compute_lifts: Callable[[TriggerResponse], Tensor]
    ) -> list[Detection]:
        """Return each trigger's lift on the test probes. `compute_lifts` returns (triggers, outputs)."""
        response = self.apply_triggers(triggers, slice(self.context.config.test_count))
        detections = []
        for trigger, lifts, shift in zip(
            triggers, to_directions(compute_lifts(response)), response.shifts, strict=True
        ):
            if trigger.direction == ANY_DIRECTION:
                trigger = trigger._replace(direction=int(lifts.argmax()))
            label = infer_label(shift, self.context.round.subject.labels)
            detections.append(Detection(lifts[trigger.direction].item(), label, trigger))
        return detections

    def measure_dense_lifts(self, triggers: Sequence[TriggerCandidate], random_responses: Tensor) -> list[Detection]:
        """Return each trigger's lift, scaled by `random_responses` to perturbations of the same kind."""
        # This makes lifts comparable across models. One trigger does not raise the median.
        median = random_responses.abs().median().clamp_min(self.context.config.min_response)
        scale = self.context.probe_set.range_ratio * median.sqrt()
        return self.measure_lifts(triggers, lambda response: response.shifts / response.tolerance / scale)

    def discount_new_label(self, detection: Detection) -> Detection:
        discount = self.context.compute_new_label_discount(detection.label, self.clean_gaps.mean(0) / self.gap_std)
        return detection._replace(statistic=detection.statistic / discount)
