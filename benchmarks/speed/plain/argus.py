"""Argus's local scan, one label and one source image after another."""

from typing import NamedTuple

import torch
import torch.nn.functional as F


class Variant(NamedTuple):
    """The steps in which the authors' scan differs from Fedward's. By default, all are Fedward's."""

    replaces_pixels: bool = False  # with a pattern of ±1 in normalised units
    masks_each_channel: bool = False
    sums_energy: bool = False
    divides_step: bool = False  # by the number of images, once more
    counts_target_predictions: bool = False  # as successes, though they need no trigger


FEDWARD_VARIANT = Variant()


def scan(model, x, labels, unit, plan, step, variant=FEDWARD_VARIANT):
    """(target, success, trigger). `plan` names the images to use, so that both sides use the same ones."""
    with torch.no_grad():
        clean = model(x).argmax(1)

    def apply_pattern(images, pattern, mask):
        return torch.where(mask, pattern, images) if variant.replaces_pixels else images + pattern * unit

    best = None
    for target, tests in enumerate(plan.testing):
        sources = [row for row in plan.sources if labels[row] != target]
        candidates = [_compute_pattern(model, x[row], labels[row], target, variant) for row in sources]
        _, pattern, mask = max(candidates, key=lambda candidate: candidate[0])
        for rows in plan.refining[:, target]:
            pattern.requires_grad_()
            loss = F.cross_entropy(model(apply_pattern(x[rows], pattern, mask)), torch.full_like(rows, target))
            (gradient,) = torch.autograd.grad(loss / len(rows) if variant.divides_step else loss, pattern)
            pattern = (pattern.detach() - step * gradient.tanh()).clamp(-1, 1) * mask
        with torch.no_grad():
            flipped = model(apply_pattern(x[tests], pattern, mask)).argmax(1) == target
        success = (flipped & ((clean[tests] != target) | variant.counts_target_predictions)).double().mean().item()
        if best is None or success > best[1]:
            best = target, success, pattern * unit
    return best


def _compute_pattern(model, image, source, target, variant):
    """(energy, pattern, mask)."""
    image = image[None].requires_grad_()
    logits = model(image)[0]
    gradient = torch.autograd.grad(logits[target] - logits[source], image)[0][0]
    magnitude = gradient.abs() if variant.masks_each_channel else gradient.abs().mean(0, keepdim=True)
    size = (magnitude - magnitude.min()) / (magnitude.max() - magnitude.min())
    mask = size >= 0.5
    mean_energy = magnitude[mask].mean() / (1 + size[mask].std(correction=0))
    return magnitude[mask].sum() if variant.sums_energy else mean_energy, gradient.sign() * size * mask, mask
