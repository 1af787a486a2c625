"""Synthesises probes from the model, for a guard that has no data."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedward.defences.base import Round
from fedward.defences.contrast.optimizer import minimise_losses
from fedward.inference.runner import ModelReplica, to_class_logits
from fedward.modalities.dense import get_dense_modality
from fedward.modalities.textures import is_image

_PROBE_COUNT, _VALUES_PER_BATCH = 128, 2**20


def synthesise_probes(round: Round, step_count: int) -> Tensor:
    """Return inputs that the reference spreads over its labels, and that match its BatchNorm statistics."""
    subject, inputs, rng = round.subject, round.inputs, round.generator("probes")
    shape = inputs.require_shape("contrast")
    initial = get_dense_modality(shape).generate_ood(_PROBE_COUNT, rng).to(subject.device)
    subject.fit_task(round.reference, inputs.scale_from_unit(initial))
    model = subject.build(round.reference)
    mismatches: list[Tensor] = []
    for layer in find_batch_norms(model):
        if layer.running_mean is not None and layer.running_mean.any():
            layer.register_forward_pre_hook(lambda norm, args: mismatches.append(_measure_mismatch(norm, args[0])))

    def optimise_batch(initial: Tensor, labels: Tensor) -> Tensor:
        unbounded = initial.clamp(0.05, 0.95).logit().requires_grad_()

        def compute_loss() -> Tensor:
            mismatches.clear()
            x = unbounded.sigmoid()
            # Label smoothing stops at a plausible confidence, before the input becomes adversarial noise.
            loss = F.cross_entropy(to_class_logits(model(inputs.scale_from_unit(x))), labels, label_smoothing=0.1)
            total_variation = x.diff(dim=2).abs().mean() + x.diff(dim=3).abs().mean() if is_image(shape) else 0
            return loss + 10 * sum(mismatches) / max(1, len(mismatches)) + total_variation

        minimise_losses([unbounded], [0.4], [compute_loss] * step_count)
        return inputs.scale_from_unit(unbounded.sigmoid().where(unbounded.isfinite(), initial))

    labels = (torch.randperm(max(_PROBE_COUNT, subject.classes), generator=rng) % subject.classes)[:_PROBE_COUNT]
    size = max(8, _VALUES_PER_BATCH // initial[0].numel())
    return torch.cat(list(map(optimise_batch, initial.split(size), labels.to(subject.device).split(size))))


def find_batch_norms(model: ModelReplica) -> Iterator[_BatchNorm]:
    return (layer for layer in model.module.modules() if isinstance(layer, _BatchNorm))


def _measure_mismatch(norm: nn.Module, x: Tensor) -> Tensor:
    """Return the squared distance of the batch statistics from the running ones, in standard deviations."""
    variance, mean = torch.var_mean(x, (0, *range(2, x.ndim)))
    std = (norm.get_buffer("running_var") + 1e-5).sqrt()
    shift, ratio = (mean - norm.get_buffer("running_mean")) / std, (variance + 1e-5).sqrt() / std
    return (shift.square() + (ratio - 1).square()).mean()
