"""Attributes a model's wrong predictions to the replies in its history."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedward.core.batches import Batch, count_rows, get_parts, map_batch, select_rows
from fedward.core.errors import FedwardError
from fedward.core.records import ClientId, State
from fedward.core.seeding import seed_global_rng
from fedward.core.state_dicts import move_tensor, overlay_state, scale_update_lazily
from fedward.defences.base import Round
from fedward.inference.inputs import Text, copy_batch
from fedward.inference.runner import plain_mode
from fedward.recovery.description import load_latest_round
from fedward.recovery.outputs import OutputReader, get_probes
from fedward.tasks import TaskChoice
from fedward.tasks.base import Forward

MAX_INPUTS = 256
_PROBE_COUNT = 32


@dataclass(frozen=True)
class Attribution:
    """One client's part in some predictions.

    Attributes:
        client: The client's id.
        score: The sum of `rounds`. For a classifier it is in logits.
        rounds: How far each of the client's replies moved the inputs towards the predictions, beyond how far it moved
            the probes, by round number, highest first.
    """

    client: ClientId
    score: float
    rounds: dict[int, float]


@dataclass(frozen=True)
class Trace:
    """The result of `trace_inputs`.

    Attributes:
        clients: Each client that has a reply in the history, highest score first.
        labels: For a classifier, the latest model's label for each input.
        note: Why the cause may be older than the history, or None.
    """

    clients: list[Attribution]
    labels: list[int]
    note: str | None


def trace_inputs(
    directory: str | Path,
    inputs: Any,
    *,
    model: nn.Module | None = None,
    forward: Forward | None = None,
    task: TaskChoice = None,
    probes: Any = None,
    on_progress: Callable[[str, int, int], None] | None = None,
) -> Trace:
    """Rank the clients and rounds that caused the latest model's predictions for `inputs`.

    Args:
        directory: A guard's `history_directory`.
        inputs: A few inputs that the model gets wrong, in the form of the probes. At most 256.
        model: A module of the model's architecture, which is not changed. By default, the recorded architecture.
        forward: As for `Guard`, with `model`.
        task: As for `Guard`, with `model`.
        probes: Clean inputs. By default, the guard's.
        on_progress: Called after each round with a label, the number of rounds done, and their total.
    """
    inputs = copy_batch(inputs.probes if isinstance(inputs, Text) else inputs, "inputs")
    if count_rows(inputs) > MAX_INPUTS:
        raise FedwardError(f"there are {count_rows(inputs):,} inputs, over the limit of {MAX_INPUTS}; a few are enough")
    history, entries, latest, *_ = load_latest_round(directory, model, forward, task, probes)
    device = latest.subject.device
    scores: dict[ClientId, dict[int, float]] = {}
    with plain_mode(device), seed_global_rng("trace", device=device):
        margin = _Margin(latest, map_batch(lambda part: move_tensor(part, device), inputs))
        for count, entry in enumerate(entries, 1):
            round = replace(latest, reference={**latest.reference, **history.read_state(entry, None, latest.reference)})
            initial = margin.measure_state(round.reference)
            for index, stored in enumerate(entry.replies):
                reply = overlay_state(round.reference, history.read_state(entry, index, latest.reference))
                reply = scale_update_lazily(reply, round.reference, min(stored.share, 1), round.layout.buffers)
                change = margin.measure_state(dict(round.scale_update(reply, stored.share))) - initial
                rounds = scores.setdefault(stored.client, {})
                rounds[entry.round] = rounds.get(entry.round, 0) + (change if math.isfinite(change) else 0)
            if on_progress:
                on_progress("Tracing rounds", count, len(entries))
        earliest = margin.measure_state(history.read_state(entries[0], None, latest.reference))
        is_older = earliest > margin.measure_state(latest.reference) / 2
    clients = [
        Attribution(client, sum(rounds.values()), dict(sorted(rounds.items(), key=lambda item: -item[1])))
        for client, rounds in scores.items()
    ]
    note = f"the model leant towards these predictions before round {entries[0].round}, the oldest in the history"
    return Trace(sorted(clients, key=lambda each: -each.score), margin.labels, note if is_older else None)


class _Margin:
    """How strongly a model gives the inputs their latest predictions, minus how strongly it gives them to the probes.

    An honest client with much data of the predicted label raises both terms. A backdoor raises only the first.
    """

    @torch.no_grad()
    def __init__(self, round: Round, inputs: Batch) -> None:
        probes = get_probes(round)
        rows = torch.randperm(count_rows(probes), generator=round.generator("trace"))[:_PROBE_COUNT]
        self._subject = round.subject
        self._inputs, self._probes = _match_probes(inputs, probes), select_rows(probes, rows)
        model = round.subject.build(round.reference)
        self._reader = reader = OutputReader(model, probes)
        try:
            predictions = reader.predict(model, self._inputs)
        except (RuntimeError, IndexError) as error:
            raise FedwardError(
                f"the model fails on the inputs ({error}); give them in the form of the probes"
            ) from error
        self.labels: list[int] = predictions.tolist() if reader.is_categorical and predictions.ndim == 1 else []
        if not reader.is_categorical:
            predictions = predictions - reader.predict(model, self._probes).mean(0)
            predictions = F.normalize(predictions.reshape(len(predictions), -1)).reshape_as(predictions)
        self._targets = predictions  # labels, or unit directions

    @torch.no_grad()
    def measure_state(self, state: State) -> float:
        model, reader, targets = self._subject.build(state), self._reader, self._targets
        on_inputs, on_probes = (reader.compute_output(model, batch) for batch in (self._inputs, self._probes))
        if not reader.is_categorical:
            return float(((on_inputs - on_probes.mean(0)) * targets).sum()) / len(targets)
        typical = _compute_log_odds(on_probes).transpose(0, 1).flatten(1).mean(1)
        return float((_compute_log_odds(on_inputs).gather(1, targets[:, None])[:, 0] - typical[targets]).mean())


def _compute_log_odds(logits: Tensor) -> Tensor:
    """Return each logit minus the log-sum-exp of the others on axis 1. Unlike a probability, it does not saturate."""
    best = logits.argmax(1, keepdim=True)
    others = logits.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
    log_probabilities = logits.log_softmax(1)
    return (log_probabilities - (-log_probabilities.exp()).log1p()).scatter(1, best, logits.gather(1, best) - others)


def _match_probes(inputs: Batch, probes: Batch) -> Batch:
    """Return `inputs` with the parts of `probes`, in their order and dtypes."""
    if isinstance(probes, dict) and isinstance(inputs, dict) and probes.keys() <= inputs.keys():
        inputs = {name: inputs[name] for name in probes}
    elif isinstance(probes, dict):
        raise FedwardError(f"the inputs must have the parts {', '.join(probes)}, as the probes do")
    elif type(inputs) is not type(probes) or len(get_parts(inputs)) != len(get_parts(probes)):
        expected = f"a tuple of {len(probes)} tensors" if isinstance(probes, tuple) else "one tensor"
        raise FedwardError(f"the inputs must be {expected}, as the probes are")
    for part, like in zip(get_parts(inputs), get_parts(probes), strict=True):
        if part.is_floating_point() != like.is_floating_point():
            raise FedwardError(f"the inputs hold {part.dtype} values, but the probes hold {like.dtype}")
    return inputs
