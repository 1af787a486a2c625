"""The work that all replies of a round share: the reference's outputs on clean and perturbed probes."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedward.core.records import ClientId, State
from fedward.defences.base import Round
from fedward.defences.contrast.config import ContrastConfig
from fedward.defences.contrast.probes.probe_set import Perturbations, ProbeSet, add_local_statistics


class UpdateNorms(NamedTuple):
    """The L2 norms of a round's updates."""

    by_client: dict[ClientId, float]
    idle: set[ClientId]  # the clients whose updates are near zero. They influence no bound and no calibration
    typical: float
    history: list[list[float]]  # the other updates' norms in recent rounds, including this one
    has_shifted: bool  # whether the norms changed by so much that earlier rounds were discarded


class RandomPerturbations(NamedTuple):
    """Random perturbations, each on one held-out probe."""

    perturbations: Perturbations
    positions: Tensor  # indices into `RoundContext.held_out`
    reference_outputs: Tensor


@dataclass(frozen=True)
class RoundContext:
    """Picklable, and never changed by inspecting a reply."""

    round: Round  # without its replies, memory and cache
    reference: State  # `round.reference` with local BatchNorm statistics
    probe_set: ProbeSet
    clean_outputs: Tensor  # the reference's, on all probes
    held_out: Tensor  # rows of the probes
    fitting_rows: Tensor
    seed: int
    norms: UpdateNorms = field(default_factory=lambda: UpdateNorms({}, set(), 0.0, [], False))
    shared: dict[str, Any] = field(default_factory=dict)  # the result of each detector's `prepare`, by name
    _perturbations: list[RandomPerturbations] = field(default_factory=list)  # shared with copies from `replace`

    @classmethod
    def prepare(cls, round: Round, probe_set: ProbeSet, seed: int) -> "RoundContext":
        config, reference = probe_set.config, add_local_statistics(round, probe_set, round.reference)
        order = torch.randperm(len(probe_set.x), generator=torch.Generator().manual_seed(seed)).to(probe_set.x.device)
        held_out, fitting_rows = order.tensor_split([min(config.held_out_count, len(order) // 2)])
        clean_outputs = probe_set.predict_outputs(round.subject.build(reference), order.sort().values)
        round = replace(round, replies={}, memory={}, cache={})
        return cls(round, reference, probe_set, clean_outputs, held_out, fitting_rows, seed)

    def prepare_search(self) -> list[RandomPerturbations]:
        """Return the random patches and blends. Call it before pickling, so that workers do not repeat the work."""
        if not self._perturbations:
            self._perturbations[:] = self._sample_perturbations()
        return self._perturbations

    @property
    def patches(self) -> RandomPerturbations:
        return self.prepare_search()[0]

    @property
    def blends(self) -> RandomPerturbations:
        return self.prepare_search()[1]

    def _sample_perturbations(self) -> tuple[RandomPerturbations, RandomPerturbations]:
        config, probe_set, held_out = self.config, self.probe_set, self.held_out
        rng = torch.Generator().manual_seed(self.seed)
        torch.randperm(len(probe_set.x), generator=rng)  # the draws that split the probes

        def run_reference(masks: Tensor, unit_patterns: Tensor, opacity: float = 1.0) -> RandomPerturbations:
            perturbations = probe_set.scale_perturbations(opacity * masks, unit_patterns)
            if "dense" not in probe_set.input_types:
                return RandomPerturbations(perturbations, held_out[:0], self.clean_outputs[:0])
            positions = torch.arange(len(masks), device=held_out.device) % len(held_out)
            model = self.round.subject.build(self.reference)
            outputs = probe_set.predict_outputs(model, held_out[positions], perturbations)
            return RandomPerturbations(perturbations, positions, outputs)

        patches = run_reference(*probe_set.modality.sample_patches(config.random_patch_count, rng))
        blends = run_reference(*probe_set.modality.sample_blends(config.random_blend_count, rng), config.blend_opacity)
        return patches, blends

    @property
    def config(self) -> ContrastConfig:
        return self.probe_set.config

    @cached_property
    def new_labels(self) -> list[int]:
        """The labels that the reference predicts for hardly any probe, if there are enough probes to tell."""
        label_count = self.clean_outputs.shape[1] - 1
        is_known = self.config.is_server and self.probe_set.task.has_class_logits
        if not is_known or label_count < 3 or (expected := len(self.clean_outputs) / label_count) < 4:
            return []
        counts = self.clean_outputs[:, :-1].argmax(1).bincount(minlength=label_count)
        return (counts < expected / 4).nonzero().flatten().tolist()

    @cached_property
    def is_trained(self) -> bool:
        """Whether the reference separates inputs about as well as a reply can. A peer's has trained as long."""
        return not self.config.is_server or bool(self.clean_outputs.std(0).max() >= self.config.trained_output_std)

    @property
    def has_constant_output(self) -> bool:
        return not self.is_trained and bool(self.clean_outputs.std(0).max() < self.config.constant_output_std)

    @cached_property
    def monitored_rows(self) -> Tensor:
        """The same probes in every round, so that outputs can be compared across rounds."""
        return self.probe_set.select_spread_rows(self.config.monitored_probe_count)

    def compute_new_label_discount(self, label: int, shifts: Tensor) -> float:
        """Return the divisor of a statistic for `label`, given each label's standardised shift on clean probes.

        Training a new class resembles a backdoor, but unlike one it raises the label on clean probes too.
        """
        if label not in self.new_labels:
            return 1.0
        return min(1 + max(float(shifts[label]), 0) / self.config.new_label_shift, self.config.max_discount)

    def measure_change(self, reply: State) -> Tensor:
        """Return the change of the outputs on `monitored_rows`. With a server, the reply's buffers are ignored."""
        round, rows = self.round, self.monitored_rows
        if self.config.is_server:
            reply = {**round.reference, **{key: reply[key] for key in round.layout.parameters}}
        model = round.subject.build(add_local_statistics(round, self.probe_set, reply))
        return self.probe_set.predict_outputs(model, rows) - self.clean_outputs[rows]

    def sample_batches(self, batch_count: int, size: int) -> Tensor:
        """Return fitting rows with as few repeats as possible: (batch_count, size)."""
        order = torch.randperm(len(self.fitting_rows), generator=torch.Generator().manual_seed(self.seed + size))
        return self.fitting_rows[order[torch.arange(batch_count * size) % len(order)]].view(batch_count, size)
