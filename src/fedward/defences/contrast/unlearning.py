"""Distils a model to ignore triggers, and to keep its outputs on clean probes."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from fedward.core.records import State
from fedward.defences.base import Round
from fedward.defences.contrast.optimizer import compute_rms, minimise_losses
from fedward.defences.contrast.probes.probe_set import ProbeSet, add_local_statistics
from fedward.defences.contrast.triggers import TriggerCandidate, stack_triggers
from fedward.inference.runner import ModelReplica


def unlearn_triggers(
    round: Round,
    probe_set: ProbeSet,
    state: State,
    update: Mapping[str, Tensor],
    triggers: Sequence[TriggerCandidate],
) -> State:
    """Return `state` after unlearning `triggers`, retrying at a lower strength if clean outputs change too much.

    The keys of `update` are the parameters to train, and its RMS sets their learning rates.
    """
    config, all_rows = probe_set.config, torch.arange(len(probe_set.x), device=probe_set.x.device)
    order = all_rows[torch.randperm(len(all_rows), generator=round.generator("repair"))]
    held_out, fitting_rows = order.tensor_split([len(order) // 8])
    shape = (config.unlearning_steps, config.unlearning_batch_size)
    batches = fitting_rows[torch.randint(len(fitting_rows), shape, generator=round.generator("repair rows"))]
    teacher = round.subject.build(add_local_statistics(round, probe_set, state))
    original = probe_set.predict_outputs(teacher, all_rows)
    tolerance = config.unlearning_tolerance * original.var(0).mean()

    def compute_loss(model: ModelReplica, rows: Tensor, trigger: TriggerCandidate | None) -> Tensor:
        if trigger is not None and probe_set.task.has_pooled_scores:  # matching those would not keep the masks
            batch = probe_set.build_batch(probe_set.x[rows], rows)
            loss = (model.compute_output(batch) - teacher.compute_output(batch)).square().mean()
        else:
            loss = (probe_set.compute_outputs(model, rows) - original[rows]).square().mean()
        if trigger is None:
            return loss
        half = rows[: len(rows) // 2]
        return (
            loss + (probe_set.compute_outputs(model, half, *stack_triggers([trigger])) - original[half]).square().mean()
        )

    for strength in (1, 0.5, 0.2):
        model = round.subject.build(add_local_statistics(round, probe_set, state), trainable=list(update))
        weights, trigger_cycle = model.get_tensors(update), cycle(triggers)
        losses = [partial(compute_loss, model, rows, next(trigger_cycle)) for rows in batches]
        rates = [config.unlearning_rate * strength * compute_rms(update[key]) for key in weights]
        minimise_losses(list(weights.values()), rates, losses)
        if compute_loss(model, held_out, None) <= tolerance:
            return {**state, **{key: weight.detach() for key, weight in weights.items()}}
    return state
