"""Finds out what training does to each broadcast tensor by running the model, whatever the tensor's name."""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from fedward.core.errors import FedwardError
from fedward.core.records import State
from fedward.core.seeding import seed_global_rng
from fedward.defences.base import Round
from fedward.defences.contrast.probes.probe_set import ProbeSet

_MAX_EXTRAPOLATED_STEPS = 1000


class KeyRoles(NamedTuple):
    running_buffers: list[str]  # those that a forward pass in training mode changes
    constant_buffers: list[str]
    unused_parameters: list[str]  # those that the logits do not depend on


def get_key_roles(round: Round, probe_set: ProbeSet) -> KeyRoles:
    """Return the roles of the broadcast keys. Raise FedwardError if the logits depend on no parameter."""
    layout = round.layout
    if (cache_key := f"roles of {layout.parameters + layout.buffers}") not in round.cache:
        model = round.subject.build(round.reference, trainable=layout.parameters)
        outputs = probe_set.compute_outputs(model, probe_set.select_spread_rows(2))
        if not outputs.requires_grad:
            raise FedwardError("the logits depend on nothing that was broadcast; check forward= and the keys")
        weights = model.get_tensors(layout.parameters)
        gradients = torch.autograd.grad(outputs.sum(), list(weights.values()), allow_unused=True)
        unused = [key for key, gradient in zip(weights, gradients, strict=True) if gradient is None]
        running = list(estimate_running_buffers(round, probe_set, round.reference)) if layout.buffers else []
        round.cache[cache_key] = KeyRoles(running, [key for key in layout.buffers if key not in running], unused)
    return round.cache[cache_key]


@torch.no_grad()
def estimate_running_buffers(round: Round, probe_set: ProbeSet, state: State) -> dict[str, Tensor]:
    """Return the value that each running buffer converges to on the probes, with the parameters of `state`."""
    model, keys = round.subject.build(state), round.layout.buffers
    model.module.train()
    snapshots = [{key: value.clone() for key, value in model.get_tensors(keys).items()}]
    for _ in range(2):
        # A model may need labels in training mode, or return other outputs. Its layers have usually run by then.
        with seed_global_rng("running buffers", device=round.subject.device), suppress(Exception):
            probe_set.compute_outputs(model, probe_set.statistics_rows)
        snapshots.append({key: value.clone() for key, value in model.get_tensors(keys).items()})
    # These also count where the pass failed before it reached them, and so do the ranges of quantisation observers.
    known = {
        id(buffer)
        for layer in model.module.modules()
        if isinstance(layer, _NormBase) or "activation_post_process" in layer._modules
        for buffer in layer.buffers()
    }
    estimates = {}
    for key, buffer in model.get_tensors(keys).items():
        start, first, second = (snapshot[key] for snapshot in snapshots)
        if not start.shape == first.shape == second.shape or not second.isfinite().all():
            estimates[key] = start
        elif not torch.equal(start, first) or id(buffer) in known:
            # The steps of an exponential moving average form a geometric series.
            ratio = (torch.dist(second, first) / torch.dist(first, start)).nan_to_num(0)
            limit = start + (first - start) / (1 - ratio).clamp_min(1 / _MAX_EXTRAPOLATED_STEPS)
            estimates[key] = limit.clamp_min(0) if (torch.stack([start, first, second]) >= 0).all() else limit
    return estimates
