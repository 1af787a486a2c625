"""Trigger inversion on floating-point inputs.

Random perturbations select a few directions, at a cost that is independent of the number of labels.
Gradient steps then optimise the best perturbation for each.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.context import RandomPerturbations
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.outputs import get_label_direction, to_directions
from fedward.defences.contrast.probes.probe_set import Perturbations
from fedward.defences.contrast.triggers import TriggerCandidate, stack_triggers


def invert_dense_triggers(inspection: Inspection) -> tuple[list[TriggerCandidate], list[TriggerCandidate]]:
    """Return optimised patches and blends, which share their forward passes."""
    comparison, context = inspection.comparison, inspection.context
    suspected = [get_label_direction(label, context.round.subject.labels) for label in inspection.suspected_labels]
    patches = select_initial_patches(comparison, "patch", comparison.patch_responses, suspected)
    patches += [known._replace(detector="patch") for known in inspection.get_known_triggers("patch", "absolute")]
    peaks = comparison.blend_responses.abs().amax(0)
    outputs = peaks.topk(min(context.config.blend_output_count, len(peaks))).indices
    directions = [*outputs.tolist(), *(outputs + len(peaks)).tolist(), *suspected]
    blends = select_initial_triggers("blended", context.blends, comparison.blend_responses, directions)
    optimised = optimise_triggers(comparison, patches, blends + inspection.get_known_triggers("blended"))
    return optimised[: len(patches)], optimised[len(patches) :]


def select_initial_triggers(
    detector: str, samples: RandomPerturbations, responses: Tensor, directions: Sequence[int]
) -> list[TriggerCandidate]:
    """Return the sample with the largest response for each distinct direction."""
    (masks, patterns), best = samples.perturbations, to_directions(responses).argmax(0).tolist()
    return [TriggerCandidate(detector, d, masks[best[d]], patterns[best[d]]) for d in dict.fromkeys(directions)]


def select_initial_patches(
    comparison: Comparison, detector: str, responses: Tensor, suspected_directions: Sequence[int] = ()
) -> list[TriggerCandidate]:
    context, peaks = comparison.context, to_directions(responses).amax(0)
    directions = peaks.topk(min(context.config.patch_direction_count, len(peaks))).indices.tolist()
    return select_initial_triggers(detector, context.patches, responses, [*directions, *suspected_directions])


def optimise_triggers(
    comparison: Comparison,
    patches: Sequence[TriggerCandidate],
    blends: Sequence[TriggerCandidate] = (),
    area_range: tuple[float, float] | None = None,
) -> list[TriggerCandidate]:
    """Maximise each trigger's gap by gradient ascent. A patch's mask also shrinks to its most salient positions."""
    context, triggers, patch_count = comparison.context, [*patches, *blends], len(patches)
    config, probe_set, span = context.config, context.probe_set, context.probe_set.span
    (masks, patterns), token_ids = stack_triggers(triggers)
    directions = [trigger.direction for trigger in triggers]
    momentum, gains = torch.zeros_like(patterns), torch.zeros_like(patterns[:patch_count])
    first_area, last_area = area_range or config.patch_area_range
    for step, rows in enumerate(context.sample_batches(config.inversion_steps, config.inversion_batch_size)):
        x = Perturbations(masks, patterns).apply_to(probe_set.x[rows]).requires_grad_()
        client_outputs, reference_outputs = comparison.run_models(x, rows, token_ids)
        gaps, drift = client_outputs - reference_outputs, comparison.estimate_drift(reference_outputs, rows)
        objective = to_directions(gaps)[range(len(triggers)), :, directions] - drift
        gradient = _normalise_rows(torch.autograd.grad(objective.sum(), x)[0].nan_to_num(0, 0, 0) * span)
        momentum = config.inversion_momentum * momentum + gradient.sum(1)
        update = torch.cat([momentum[:patch_count].sign(), _normalise_rows(momentum[patch_count:])])
        patterns += span * config.inversion_step_size * update
        patterns = probe_set.clamp_patterns(patterns)
        first_order_gains = gradient[:patch_count] * (patterns[:patch_count, None] - probe_set.x[rows]) / span
        gains = config.inversion_momentum * gains + first_order_gains.sum(1)
        area = first_area + (last_area - first_area) * step / (config.inversion_steps - 1)
        masks[:patch_count] = select_masks(probe_set.modality.compute_saliency(gains) * (1 + masks[:patch_count]), area)
    return [
        trigger._replace(mask=mask.clone(), pattern=pattern.clone())
        for trigger, mask, pattern in zip(triggers, masks, patterns, strict=True)
    ]


def select_masks(saliency: Tensor, area: float) -> Tensor:
    """Return masks over the fraction `area` of the positions with the highest saliency, and at least two."""
    flat = saliency.flatten(1)
    count = max(min(2, flat.shape[1]), round(area * flat.shape[1]))
    return torch.zeros_like(flat).scatter(1, flat.topk(count).indices, 1).view_as(saliency)


def _normalise_rows(values: Tensor) -> Tensor:
    """Scale each row to an RMS of 1."""
    rms = values.flatten(1).square().mean(1).sqrt().clamp_min(1e-20)
    return values / rms.view(-1, *[1] * (values.ndim - 1))
