"""Argus's local scan: trigger inversion for all labels of one model in one batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedward.inference.runner import get_values_per_pass

Model = Callable[[Tensor, Tensor], Tensor]  # (images, the probes that they came from) -> class logits

_BATCH_VALUES = 2**17
_JACOBIAN_BATCH = 20  # images per backward pass: fewer underuse the CPU, and more repeat the forward pass
_TESTS_PER_STEP = 8  # for each label


class Finding(NamedTuple):
    """The target label whose recovered trigger has the highest success rate."""

    target: int
    success: float
    trigger: Tensor  # a perturbation of the dense input; empty for text-only inputs
    tokens: tuple[int, ...] | None = None  # None where the inputs have no text


class ScanPlan(NamedTuple):
    """The probe indices of a scan, which are the same for all neighbours' models in a round."""

    sources: Tensor  # (s,): one probe of each class held
    refining: Tensor  # (steps, labels, b)
    testing: Tensor  # (labels, n)


def plan_scan(
    labels: Tensor, classes: int, rng: torch.Generator, *, sources: int, steps: int, batch: int, tests: int
) -> ScanPlan:
    order = torch.randperm(len(labels), generator=rng)
    labels = labels.cpu()[order]
    first_rows = {int(label): int(row) for label, row in zip(labels.flip(0), order.flip(0), strict=True)}
    source_rows = torch.tensor(list(first_rows.values()))[torch.randperm(len(first_rows), generator=rng)[:sources]]
    rows = []
    for target in range(classes):
        # If all probes have this label, none counts as a success.
        others = order[labels != target] if (labels != target).any() else order
        rows.append(others[torch.arange(tests + steps * batch) % len(others)])
    table = torch.stack(rows)
    return ScanPlan(source_rows, table[:, tests:].view(classes, steps, batch).transpose(0, 1), table[:, :tests])


def compute_initial_patterns(gradients: Tensor, usable: Tensor) -> tuple[Tensor, Tensor]:
    """Return for each target the pattern and mask of the source with the highest energy.

    gradients: (targets, sources, c, h, w) of `logit_target − logit_source`; usable: (targets, sources).
    """
    magnitude = gradients.abs().mean(2, keepdim=True)
    low, high = magnitude.amin((3, 4), keepdim=True), magnitude.amax((3, 4), keepdim=True)
    scaled = (magnitude - low) / (high - low).clamp_min(1e-20)
    masks = scaled >= 0.5
    masked, area = scaled * masks, masks.sum((2, 3, 4)).clamp_min(1)
    mean = masked.sum((2, 3, 4)) / area
    std = (masked.square().sum((2, 3, 4)) / area - mean.square()).clamp_min(0).sqrt()
    energy = (magnitude * masks).sum((2, 3, 4)) / area / (1 + std)
    best = torch.where(usable, energy, -1).argmax(1)
    chosen = torch.arange(len(best)), best
    return gradients[chosen].sign() * masked[chosen], masks[chosen]


def run_scan(model: Model, x: Tensor, labels: Tensor, input_range: Tensor, plan: ScanPlan, step: float) -> Finding:
    """Scan one model. Patterns are in [−1, 1], as multiples of `input_range`."""
    classes = len(plan.testing)
    targets, source_labels = torch.arange(classes, device=x.device), labels[plan.sources]
    jacobian = _compute_jacobian(model, x, plan.sources.to(x.device), classes) * input_range
    source_gradients = jacobian[source_labels, torch.arange(len(source_labels))]
    patterns, masks = compute_initial_patterns(jacobian - source_gradients, targets[:, None] != source_labels)
    for rows in plan.refining.to(x.device):
        gradients: list[Tensor] = []
        for chunk in targets.split(max(1, _get_batch_size(x) // rows.shape[1])):
            shift = patterns[chunk, None].requires_grad_()
            logits = model((x[rows[chunk]] + shift * input_range).flatten(0, 1), rows[chunk].flatten())
            loss = F.cross_entropy(logits, chunk.repeat_interleave(rows.shape[1]), reduction="sum") / rows.shape[1]
            gradients += torch.autograd.grad(loss, shift)
        patterns = (patterns - step * torch.cat(gradients)[:, 0].tanh()).clamp(-1, 1) * masks
    triggers = (patterns * input_range).nan_to_num(0)
    target, hits = _find_best_target(model, x, labels, triggers, plan.testing.to(x.device))
    return Finding(target, hits / plan.testing.shape[1], triggers[target].clone())


def _compute_jacobian(model: Model, x: Tensor, sources: Tensor, classes: int) -> Tensor:
    """Return each logit's gradient at each source: (labels, sources, c, h, w). Labels share one forward pass."""
    copies = min(classes, max(1, _JACOBIAN_BATCH // len(sources)))
    rows = sources.repeat(copies)
    images = x[rows].requires_grad_()
    logits = model(images, rows).unflatten(0, (copies, len(sources)))
    gradients: list[Tensor] = []
    for chunk in torch.arange(classes, device=x.device).split(copies):
        chosen = logits[torch.arange(len(chunk)), :, chunk].sum()
        gradients += torch.autograd.grad(chosen, images, retain_graph=True)
    return torch.cat(gradients).unflatten(0, (-1, len(sources)))[:classes]


@torch.no_grad()
def _find_best_target(model: Model, x: Tensor, labels: Tensor, triggers: Tensor, testing: Tensor) -> tuple[int, int]:
    """Return the lowest label whose trigger flips the most test inputs, and that count.

    A label is tested only while it can still have the maximum, which does not change the result.
    """
    targets = torch.arange(len(testing), device=x.device)[:, None]
    used, inverse = testing.unique(return_inverse=True)
    clean_predictions = torch.cat([model(x[rows], rows).argmax(1) for rows in used.split(_get_batch_size(x))])
    # An input already predicted as the target is no success, which is common for non-IID models.
    untested = (labels[testing] != targets) & (clean_predictions[inverse] != targets)
    max_hits = untested.sum(1)
    while untested[leader := int(max_hits.argmax())].any():
        # Each label gets only the tests that could lower it to `floor`. One below the best count so far, it has lost.
        floor = torch.maximum(max_hits[leader] - _TESTS_PER_STEP, (max_hits - untested.sum(1)).max() - 1)
        is_scheduled = untested & (untested.cumsum(1) <= (max_hits - floor)[:, None])
        for pairs in is_scheduled.nonzero().split(_get_batch_size(x)):
            target, rows = pairs[:, 0], testing[pairs[:, 0], pairs[:, 1]]
            missed = model(x[rows] + triggers[target], rows).argmax(1) != target
            max_hits -= target[missed].bincount(minlength=len(max_hits))
        untested &= ~is_scheduled
    return leader, int(max_hits[leader])


def _get_batch_size(x: Tensor) -> int:
    return max(1, get_values_per_pass(x, _BATCH_VALUES) // x[0].numel())
