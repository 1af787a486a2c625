"""Detects a working patch by its absolute effect on the reply as sent.

Long or adaptive training leaves drift that distillation does not remove, and that hides a patch's relative lift.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.config import ContrastConfig
from fedward.defences.contrast.detectors.base import NullPrior, TriggerDetector
from fedward.defences.contrast.detectors.patch import rank_patches
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.inversion.dense import optimise_triggers
from fedward.defences.contrast.outputs import compute_output_std, infer_label, to_directions, to_predictions
from fedward.defences.contrast.triggers import (
    ANY_DIRECTION,
    Detection,
    TriggerCandidate,
    select_strongest,
    stack_triggers,
)


class AbsolutePatchDetector(TriggerDetector):
    name = "absolute"
    prior = NullPrior(median=0.6, min_median=0.33, min_scale=0.4)
    input_types = frozenset({"dense"})

    def detect(self, inspection: Inspection) -> Detection:
        comparison, best_patches = inspection.comparison, inspection.compute_once(rank_patches)[:2]
        patches = [patch.trigger._replace(detector=self.name) for patch in best_patches if patch.trigger]
        detections = self.measure_triggers(comparison, patches)
        if select_strongest(detections).statistic > inspection.context.config.harmless_lift:
            detections += self.measure_triggers(comparison, optimise_triggers(comparison.as_sent, patches))
        return comparison.discount_new_label(select_strongest(detections))

    def measure_triggers(self, comparison: Comparison, triggers: Sequence[TriggerCandidate]) -> list[Detection]:
        return [_measure_absolute_shift(comparison.as_sent, trigger) for trigger in triggers]

    def combine_scores(
        self, z_scores: Mapping[str, float], detections: Mapping[str, Detection], config: ContrastConfig
    ) -> float:
        is_screened = config.is_server and "energy" in z_scores
        return z_scores[self.name] / (config.screened_absolute_scale if is_screened else 1)


@torch.no_grad()
def _measure_absolute_shift(comparison: Comparison, trigger: TriggerCandidate) -> Detection:
    """Return the trigger's shift, relative to the output std and to its shift of the reference."""
    context = comparison.context
    config, probe_set, rows = context.config, context.probe_set, context.held_out[: context.config.test_count]
    clean_outputs = comparison.clean_outputs[: config.test_count]
    clean_gaps = clean_outputs - context.clean_outputs[rows]
    client_outputs, reference_outputs = (
        probe_set.compute_outputs(model, rows, *stack_triggers([trigger]))
        for model in (comparison.model, comparison.reference)
    )
    shift = (client_outputs - reference_outputs - clean_gaps).mean(0)
    reference_shift = _measure_reference_shift(comparison, trigger, rows, reference_outputs)
    std_ratio = float(
        compute_output_std(comparison.clean_outputs) / compute_output_std(comparison.clean_reference_outputs)
    )
    if context.is_trained or not std_ratio > 1:
        std_ratio = 1.0
    else:
        # An untrained reference hardly shifts, so its shift counts at the client's scale. For one that is
        # initialised to zero, the size of the perturbation relative to the probes' variation substitutes.
        change = probe_set.compute_mean_change(trigger.mask, trigger.pattern) / probe_set.span
        relative_size = change.norm() / ((probe_set.x.std(0) / probe_set.span).norm() + 1e-12)
        learnt_std = clean_outputs.std(0).mean() * (1 - 1 / std_ratio)
        reference_shift = (std_ratio * reference_shift).maximum(learnt_std * relative_size)
    floor = config.absolute_std_weight * (context.clean_outputs.std(0).mean() + clean_gaps.std(0).mean()) + 1e-12
    # Drift grows with the distance from the probes. A table's columns are searched over twice their range.
    floor *= max(probe_set.range_ratio / (1 + 2 * config.column_margin), 1)
    if trigger.direction == ANY_DIRECTION:
        trigger = trigger._replace(direction=int(to_directions(shift).argmax()))
    lift = to_directions(shift)[trigger.direction] / (floor + config.absolute_reference_weight * reference_shift)
    client_labels, reference_labels, clean_labels = map(
        to_predictions, (client_outputs, reference_outputs, clean_outputs)
    )
    flippable = clean_labels != client_labels.mode().values
    flipped = flippable & (client_labels != reference_labels) & (client_labels != clean_labels)
    flip_rate = int(flipped.sum()) / max(int(flippable.sum()), len(rows) // 4, 1)
    if probe_set.task.has_class_logits and flip_rate < config.min_flip_rate:  # other scores are no predictions
        lift = lift.clamp(max=config.harmless_lift)
    count, label = client_labels[client_labels != reference_labels].bincount(minlength=1).max(0)
    is_dominant = probe_set.task.has_class_logits and len(shift) > 3 and 2 * count > len(rows)
    target = int(label) if is_dominant else infer_label(shift, context.round.subject.labels)
    return Detection(lift.item(), target, trigger, discount=min(std_ratio, config.max_discount))


def _measure_reference_shift(
    comparison: Comparison, trigger: TriggerCandidate, rows: Tensor, reference_outputs: Tensor
) -> Tensor:
    """Return the RMS change in `reference_outputs`. Columns are also perturbed separately, as they can cancel."""
    probe_set, clean_outputs = comparison.context.probe_set, comparison.context.clean_outputs[rows]
    partial_outputs = [
        probe_set.compute_outputs(comparison.reference, rows, *stack_triggers([trigger._replace(mask=mask)]))
        for mask in probe_set.modality.split_mask(trigger.mask)
    ]
    shifts = (torch.stack([reference_outputs, *partial_outputs]) - clean_outputs).square().mean(2).sqrt().mean(1)
    return shifts[0].maximum(shifts[1:].norm())
