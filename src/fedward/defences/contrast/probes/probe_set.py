"""The probes and their perturbations: `x + mask × (pattern − x)`, inserted tokens, or both."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fedward.core.records import State
from fedward.defences.base import Round
from fedward.defences.contrast.config import SERVER_CONFIG, ContrastConfig
from fedward.defences.contrast.outputs import to_outputs
from fedward.defences.contrast.probes.synthesis import find_batch_norms, synthesise_probes
from fedward.defences.tokens import get_tokens
from fedward.inference.inputs import Batch, Inputs, get_channel_axis
from fedward.inference.runner import ModelReplica, get_values_per_pass
from fedward.modalities.dense import DenseModality, get_dense_modality
from fedward.modalities.text import TextField
from fedward.modalities.tokens import Tokens
from fedward.tasks.base import Task
from fedward.tasks.classification import Classification

# Memory limits, in input values.
_VALUES_PER_BATCH, _VALUES_PER_TOKEN, _VALUES_FOR_STATISTICS = 2**16, 32, 2**22


class Perturbations(NamedTuple):
    masks: Tensor  # (n, *shape), with one channel for images
    patterns: Tensor  # (n, *shape)

    def select_rows(self, rows: Tensor | slice) -> "Perturbations":
        return Perturbations(self.masks[rows], self.patterns[rows])

    def apply_to(self, x: Tensor) -> Tensor:
        """Return every input under every perturbation: (perturbations, inputs, *shape)."""
        return x[None].lerp(self.patterns[:, None], self.masks[:, None])


@dataclass(frozen=True)
class ProbeSet:
    """The probes, and the range within which they may be perturbed."""

    inputs: Inputs
    x: Tensor  # the probes' main floating-point part; it has no columns if there are only tokens
    tokens: Tokens | None = None
    config: ContrastConfig = SERVER_CONFIG
    task: Task = field(default_factory=Classification)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[1:])

    @property
    def text(self) -> TextField | None:
        return None if self.tokens is None else self.tokens.text

    @cached_property
    def is_code(self) -> Tensor:
        """A mask of the values of `x` that the model casts to category codes. Only tokens may change those."""
        mask = torch.zeros(self.shape, dtype=torch.bool, device=self.x.device)
        mask.view(-1)[[c.column for c in self.tokens.columns if c.part == self.inputs.main] if self.tokens else []] = (
            True
        )
        return mask

    @cached_property
    def input_types(self) -> set[str]:
        types = {"dense": not self.is_code.all(), "text": self.text, "categories": self.tokens and self.tokens.columns}
        return {name for name, is_present in types.items() if is_present}

    @property
    def modality(self) -> DenseModality:
        return get_dense_modality(self.shape)

    @property
    def values_per_input(self) -> int:
        return self.x[0].numel() + (0 if self.tokens is None else _VALUES_PER_TOKEN * self.tokens.ids.shape[1])

    @property
    def batch_size(self) -> int:
        return max(8, get_values_per_pass(self.x, _VALUES_PER_BATCH) // self.values_per_input)

    @property
    def identity(self) -> tuple[Tensor, Tensor]:
        """The mask and pattern that change nothing."""
        pattern = self.x.new_zeros(self.shape)
        return self.modality.reduce_to_mask(pattern), pattern

    @property
    def span(self) -> Tensor:
        return self.inputs.high - self.inputs.low

    @cached_property
    def range_ratio(self) -> float:
        """The perturbations' range over the probes' range, in the median column or channel."""
        dims = [dim for dim in range(self.x.ndim) if dim != 1 + get_channel_axis(self.shape)]
        ranges = (self.x.amax(dims, keepdim=True) - self.x.amin(dims, keepdim=True))[0]
        if not ranges.any():
            return 1.0
        return float((self.span / ranges)[ranges > 0].median().clamp(1, self.config.max_range_ratio))

    @property
    def statistics_rows(self) -> Tensor:
        """The probes of one batch that estimates running statistics."""
        return self.select_spread_rows(max(8, _VALUES_FOR_STATISTICS // self.values_per_input))

    def select_spread_rows(self, count: int) -> Tensor:
        """Return up to `count` evenly spaced rows, as the probes may be sorted by label."""
        count = min(count, len(self.x))
        return torch.arange(count, device=self.x.device) * len(self.x) // count

    def compute_mean_change(self, mask: Tensor, pattern: Tensor) -> Tensor:
        """Return what a perturbation adds to the mean input."""
        return mask * (pattern - self.x.mean(0)) * ~self.is_code

    def build_batch(self, x: Tensor, rows: Tensor, token_ids: Tensor | None = None) -> Batch:
        """Return the probes' `rows`, with `x` as their main part and `token_ids` applied."""
        if "categories" in self.input_types:
            x = self.x[rows].where(self.is_code, x)
        batch = self.inputs.complete(x, rows)
        return batch if token_ids is None or self.tokens is None else self.tokens.apply_tokens(batch, rows, token_ids)

    def compute_outputs(
        self,
        model: ModelReplica,
        rows: Tensor,
        perturbations: Perturbations | None = None,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        """Return `to_outputs` of the logits on `rows`, under one perturbation for all rows or one for each."""
        x = self.x[rows] if perturbations is None else self.x[rows].lerp(perturbations.patterns, perturbations.masks)
        return to_outputs(model(self.build_batch(x, rows, token_ids)))

    @torch.no_grad()
    def predict_outputs(
        self,
        model: ModelReplica,
        rows: Tensor,
        perturbations: Perturbations | None = None,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        """Like `compute_outputs`, in batches and without gradients."""
        batches = [slice(start, start + self.batch_size) for start in range(0, len(rows), self.batch_size)]
        return torch.cat(
            [
                self.compute_outputs(model, rows[batch], perturbations and perturbations.select_rows(batch), token_ids)
                for batch in batches
            ]
        )

    def clamp_patterns(self, patterns: Tensor) -> Tensor:
        return patterns.clamp(self.inputs.low, self.inputs.high)

    def scale_perturbations(self, masks: Tensor, unit_patterns: Tensor) -> Perturbations:
        """Return perturbations in the input range from patterns in [0, 1]."""
        patterns = self.inputs.scale_from_unit(unit_patterns).expand(-1, *self.shape)
        return Perturbations(masks.to(self.x), patterns.to(self.x))


def get_probe_set(round: Round, config: ContrastConfig = SERVER_CONFIG) -> ProbeSet:
    """Return the round's probes, and fit the subject's task to the reference's outputs on them."""
    probe_set, subject = _select_probes(round, config), round.subject
    if subject.task.reference_size:
        if round.cache.get("fitted task", (None,))[0] is not round.reference:
            batch = probe_set.build_batch(probe_set.x, probe_set.select_spread_rows(len(probe_set.x)))
            subject.fit_task(add_local_statistics(round, probe_set, round.reference), batch)
            round.cache["fitted task"] = round.reference, subject.task
        subject.task = round.cache["fitted task"][1]
    return replace(probe_set, task=subject.task)


def _select_probes(round: Round, config: ContrastConfig) -> ProbeSet:
    """Return the caller's probes, or else synthetic ones, which are kept in `round.memory`."""
    inputs, memory, tokens = round.inputs, round.memory, get_tokens(round)
    if (x := inputs.get_dense_probes()) is not None:
        return ProbeSet(_widen_range(inputs, config.column_margin), x, tokens, config)
    if tokens is not None:
        return ProbeSet(
            inputs, torch.empty(len(tokens.ids), 0, device=tokens.ids.device), tokens, config, round.subject.task
        )
    # The interval doubles up to the period, because a new model changes fast.
    last_round = memory.get("probes made", 0)
    if "probes" not in memory or round.number - last_round >= min(last_round, config.synthesis_period):
        memory["probes"], memory["probes made"] = synthesise_probes(round, config.synthesis_steps), round.number
    return ProbeSet(inputs, memory["probes"].to(round.subject.device), None, config)


def add_local_statistics(round: Round, probe_set: ProbeSet, state: State, *, replace_all: bool = False) -> State:
    """Return `state` with BatchNorm statistics estimated on the probes, for those that are not broadcast.

    Clients keep their own, so the server's copies are never trained. `replace_all` estimates the others too.
    """
    if not (local_keys := [key for key in round.subject.statistics if replace_all or key not in round.layout.buffers]):
        return state
    model = round.subject.build(state)
    for layer in find_batch_norms(model):
        layer.train().momentum = 1.0
    with torch.no_grad():
        probe_set.compute_outputs(model, probe_set.statistics_rows)
    return {**state, **model.get_tensors(local_keys)}


def _widen_range(inputs: Inputs, column_margin: float) -> Inputs:
    """Return `inputs` with a non-empty range in each column. Triggers often use a column that is constant."""
    low, high = inputs.low, inputs.high
    if low.numel() >= 64 and (low == low.min()).float().mean() > 0.5:
        return replace(inputs, low=low.min(), high=high.max())  # the pixels of a flattened image
    span = high - low
    high = torch.where(span > 0, high, low + span[span > 0].median())
    margin = column_margin * (high - low) if low.ndim == 1 else 0  # the caller's input_range has ndim 0
    return replace(inputs, low=low - margin, high=high + margin)
