"""Removes contributions from a model, and keeps its accuracy.

Subtraction alone loses accuracy, because honest clients have compensated for the part of a contribution that clean
inputs use. So it proceeds in small steps, each followed by a step of distillation from the model on the probes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from fedward.core.batches import Batch, count_rows, select_rows
from fedward.core.records import ClientId, State
from fedward.core.state_dicts import upcast
from fedward.defences.base import Round
from fedward.recovery.contribution import Contribution, subtract_contribution
from fedward.recovery.outputs import OutputReader, complete_statistics, get_probes

_SUBTRACTION_STEPS, _TOTAL_STEPS = 45, 60  # the learning rate decays to 0 over the remaining steps
_LEARNING_RATE = 0.07  # the norm of a step, as a fraction of the norm of what is subtracted
_MOMENTUM = 0.8
_EXCLUDED_FRACTION = 0.1  # of the probes: those whose outputs the contributions changed most
_DAMAGE_RATIO = 3.0


@dataclass(frozen=True)
class Removal:
    """How much of a client's influence can be removed from the model.

    Attributes:
        client: The client's id.
        is_complete: Whether all of its replies that entered the model are removed.
        first_round: The earliest round in which one may have entered, or None if none did. The model from before that
            round is free of them.
        message: One sentence on what is removed, and on what to do if that is not all.
    """

    client: ClientId
    is_complete: bool
    first_round: int | None
    message: str


def describe_removal(client: ClientId, first_round: int | None, oldest_round: float, cause: str) -> Removal:
    """Describe the removal of a client's replies from `oldest_round` on. `cause` is why older ones are not removed."""
    if first_round is None:
        return Removal(client, True, None, f"the model holds no reply of {client!r}")
    if oldest_round <= first_round:
        return Removal(client, True, first_round, f"the replies of {client!r} since round {first_round} are removed")
    scope = f" before round {oldest_round}" if oldest_round < math.inf else ""
    model = f"the model of round {first_round - 1}" if first_round > 1 else "the model from before round 1"
    message = (
        f"cannot remove the replies of {client!r}{scope} from the model: {cause}; to undo them, go back to {model}"
    )
    return Removal(client, False, first_round, message)


def remove_contributions(round: Round, state: State, contributions: Sequence[Contribution]) -> dict[str, Tensor]:
    """Return `state` without `contributions`."""
    subtracted = state = {key: upcast(tensor) for key, tensor in state.items()}
    for contribution in contributions:
        subtracted = subtract_contribution(round.layout, subtracted, contribution)
    probes, teacher = get_probes(round), complete_statistics(round, state)
    reader = OutputReader(round.subject.build(teacher), probes)

    earliest = min(contributions, key=lambda contribution: contribution["first_round"])["baseline"]
    baseline = {key: earliest.get(key, tensor).to(tensor) for key, tensor in state.items()}
    original, restored, current = (
        round.subject.build(complete_statistics(round, each)) for each in (baseline, subtracted, teacher)
    )
    expected, *actual = (reader.predict(model, probes) for model in (original, restored, current))
    restored_distance, current_distance = (reader.measure_distance(each, expected) for each in actual)
    # If subtraction restores the earlier predictions, the contributions changed them, and distillation would too.
    if _DAMAGE_RATIO * restored_distance < current_distance:
        return subtracted
    # A probe that happens to hold the trigger, such as a rare word, would teach the backdoor again.
    changes = torch.minimum(*(reader.measure_divergences(model, current, probes) for model in (original, restored)))
    probes = select_rows(probes, changes.argsort()[: len(changes) - int(_EXCLUDED_FRACTION * len(changes))])
    return subtracted | _distil_gradually(round, reader, probes, teacher, subtracted)


def _distil_gradually(
    round: Round, reader: OutputReader, probes: Batch, state: State, subtracted: State
) -> dict[str, Tensor]:
    """Return the trainable parameters after moving from `state` by `subtracted − state`, with the same outputs.

    The optimiser is normalised SGD, which stays in the span of the probes' gradients. Adam would also move the weights
    that clean inputs hardly use, and so undo their subtraction.
    """
    keys, generator = round.layout.trainable, round.generator("removal")
    teacher = round.subject.build(state)
    student = round.subject.build({**state, **subtracted, **{key: state[key] for key in keys}}, trainable=keys)
    weights, changes = list(student.get_tensors(keys).values()), [subtracted[key] - state[key] for key in keys]
    velocities, step_norm = list(map(torch.zeros_like, weights)), _LEARNING_RATE * float(get_total_norm(changes))
    for step in range(_TOTAL_STEPS):
        batch = select_rows(probes, torch.randperm(count_rows(probes), generator=generator)[: reader.batch_size])
        with torch.no_grad():
            target = reader.compute_output(teacher, batch)
            if step < _SUBTRACTION_STEPS:
                torch._foreach_add_(weights, changes, alpha=1 / _SUBTRACTION_STEPS)
        loss = reader.compute_divergences(reader.compute_output(student, batch), target).mean()
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        gradients = tuple(gradient.to_dense() for gradient in gradients)  # an embedding's may be sparse
        if 0 < (norm := float(get_total_norm(gradients))) < math.inf:
            decay = min(1, (_TOTAL_STEPS - step) / (_TOTAL_STEPS - _SUBTRACTION_STEPS))
            with torch.no_grad():
                torch._foreach_lerp_(velocities, torch._foreach_div(gradients, norm), 1 - _MOMENTUM)
                torch._foreach_add_(weights, velocities, alpha=-decay * step_norm)
    return {key: weight.detach() for key, weight in zip(keys, weights, strict=True)}
