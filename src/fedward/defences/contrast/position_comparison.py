"""Compares two models position by position, for tasks with one label per pixel or token.

Logits drift too much in a long training for a pooled score to show a backdoor. Predictions do not: away from a small
perturbation, two honest models label nearly the same positions with each class.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedward.core.batches import get_parts
from fedward.core.records import State
from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.context import RandomPerturbations, RoundContext
from fedward.defences.contrast.probes.probe_set import Perturbations, add_local_statistics
from fedward.defences.contrast.triggers import TriggerCandidate, stack_triggers
from fedward.inference.inputs import get_channel_axis
from fedward.tasks.segmentation import Segmentation

# Added to a class's area, in positions and as a fraction of all, so that a few uncertain positions count little.
_MIN_AREA, _MIN_AREA_FRACTION = 4, 5e-4
# Of losses and of gains. A patch amplifies a disagreement that non-IID models already have on clean probes.
_CLEAN_FLIP_WEIGHTS = (1.0, 2.0)


class Flips(NamedTuple):
    """Each is (triggers, 2, classes), with the losses before the gains."""

    areas: Tensor
    fractions: Tensor  # of the class's area, beyond what the models' disagreement on clean probes explains


@dataclass(frozen=True)
class PositionComparison(Comparison):
    """A gap is how much lower a class's log-odds are in the client's model, where the reference predicts that class."""

    @classmethod
    def from_state(cls, context: RoundContext, state: State) -> "PositionComparison":
        """Compare `state` without amplification or distillation.

        With a server, a reply comes with the reference's BatchNorm statistics, which no longer fit after a long
        training. So both models get those of the probes.
        """
        round, probe_set, is_server = context.round, context.probe_set, context.config.is_server
        model, reference = (
            round.subject.build(add_local_statistics(round, probe_set, each, replace_all=is_server))
            for each in (state, round.reference)
        )
        return cls(context, model, reference, state)

    def run_models(self, x: Tensor, rows: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        gaps = _pool_gaps(*self._compute_log_odds(x.flatten(0, 1), rows.repeat(len(x)), None)).unflatten(0, x.shape[:2])
        return gaps, torch.zeros_like(gaps)

    def estimate_drift(self, reference_outputs: Tensor, rows: Tensor) -> Tensor:
        return reference_outputs[..., 0]

    def compute_random_responses(self, samples: RandomPerturbations, token_ids: Tensor | None = None) -> Tensor:
        gaps = self._summarise_rows(self.context.held_out[samples.positions], samples.perturbations, None)[:, 0]
        return gaps - self._clean_summary[samples.positions, 0]

    def measure_flips(self, triggers: Sequence[TriggerCandidate], positions: slice) -> Flips:
        """Return what each trigger makes the client's model alone lose and gain, on the held-out `positions`."""
        rows, (perturbations, token_ids) = self.context.held_out[positions], stack_triggers(triggers)
        indices = torch.arange(len(triggers), device=rows.device).repeat_interleave(len(rows))
        token_ids = None if token_ids is None else token_ids[indices]
        summary = self._summarise_rows(rows.repeat(len(triggers)), perturbations, token_ids, indices)
        totals, clean = summary.unflatten(0, (len(triggers), -1)).sum(1), self._clean_summary[positions].sum(0)
        areas = totals[:, 3].maximum(clean[3])
        areas = areas + _MIN_AREA + _MIN_AREA_FRACTION * areas.sum(1, keepdim=True)
        changes = totals[:, 1:3] - clean[1:3]
        excess = changes - clean[1:3] * clean.new_tensor(_CLEAN_FLIP_WEIGHTS)[:, None]
        # Where it is the reference's area that the trigger changes, the client has lost or gained nothing.
        growth = totals[:, 4] - clean[4]
        excess -= torch.stack([growth, -growth], 1).relu()
        # Any faint noise can fill an honest model's output with a rare class, so only a blend's losses count.
        is_blend = ((perturbations.masks > 0) & (perturbations.masks < 1)).flatten(1).any(1)
        excess[is_blend, 1] = 0
        return Flips(changes, excess / areas[:, None])

    @cached_property
    def background(self) -> int:
        """The class with the largest area."""
        return int(self._clean_summary[:, 3].sum(0).argmax())

    @cached_property
    def _clean_summary(self) -> Tensor:
        identity = Perturbations(*(part[None] for part in self.context.probe_set.identity))
        return self._summarise_rows(self.context.held_out, identity, None, torch.zeros_like(self.context.held_out))

    @torch.no_grad()
    def _summarise_rows(
        self, rows: Tensor, perturbations: Perturbations, token_ids: Tensor | None, indices: Tensor | None = None
    ) -> Tensor:
        """Return (rows, 5, classes): the gap, the lost and the gained area, the union, and the reference's area."""
        probe_set, summaries = self.context.probe_set, []
        for batch in torch.arange(len(rows), device=rows.device).split(probe_set.batch_size):
            masks, patterns = perturbations.select_rows(batch if indices is None else indices[batch])
            x, ids = probe_set.x[rows[batch]].lerp(patterns, masks), None if token_ids is None else token_ids[batch]
            client, reference, is_counted = self._compute_log_odds(x, rows[batch], ids, masks)
            difference, union = client.sigmoid() - reference.sigmoid(), client.maximum(reference).sigmoid()
            # Squared, so that a position of which either model is unsure counts little.
            parts = F.relu(-difference), F.relu(difference), union, reference.sigmoid()
            areas = [(part.square() * is_counted).sum(2) for part in parts]
            summaries.append(torch.stack([_pool_gaps(client, reference, is_counted), *areas], 1))
        return torch.cat(summaries)

    def _compute_log_odds(
        self, x: Tensor, rows: Tensor, token_ids: Tensor | None, masks: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return both models' (inputs, classes, positions), and a mask without padding and the trigger's positions.

        An honest client may well label the trigger itself differently: it can be a name, or resemble a lesion.
        """
        probe_set = self.context.probe_set
        assert isinstance(probe_set.task, Segmentation)
        batch = probe_set.build_batch(x, rows, token_ids)
        client, reference = (model.compute_output(batch) for model in (self.model, self.reference))
        is_counted = probe_set.task.find_real_positions(client.flatten(2), batch)
        if token_ids is not None and probe_set.text is not None and client.ndim == 3:
            ids = get_parts(batch)[probe_set.text.part][:, : client.shape[2]]
            if ids.shape[1] == client.shape[2]:
                is_counted = is_counted & (ids[:, None] != token_ids[..., None]).all(1, keepdim=True)
        if masks is not None and masks.ndim == client.ndim:
            is_counted = is_counted & ~_dilate_masks(masks == 1, client.shape[2:]).flatten(2)
        client, reference = (probe_set.task.compute_log_odds(part.flatten(2)) for part in (client, reference))
        return client, reference, is_counted


def _pool_gaps(client: Tensor, reference: Tensor, is_counted: Tensor) -> Tensor:
    weights = reference.detach().sigmoid() * is_counted
    return (weights * (reference - client)).sum(2) / (weights.sum(2) + 1)


def _dilate_masks(masks: Tensor, grid: torch.Size) -> Tensor:
    """Return the positions of `grid` that are under or beside `masks`: (inputs, 1, *grid)."""
    masks = masks.movedim(1 + get_channel_axis(masks.shape[1:]), 1).any(1, keepdim=True)
    masks = F.interpolate(masks.float(), grid, mode="area") > 0
    for axis in range(2, masks.ndim):
        masks = masks | masks.roll(1, axis) | masks.roll(-1, axis)
    return masks
