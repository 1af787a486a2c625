"""The features of label energy.

A layer's update is a sum of (output gradient) × (input vector) over the client's examples. Projected on the output
direction that raises a label, it leaves the input direction that the client taught to mean that label. Honest data
adds many small terms, in directions that the label already has. A backdoor adds one large term, in a direction that
the probes hardly use: a spike.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedward.core.records import State
from fedward.defences.base import Round
from fedward.defences.contrast.energy.layers import Layer, measure_layers
from fedward.defences.contrast.probes.probe_set import ProbeSet, add_local_statistics

_MAX_PROBES, _NEAREST_PROBES = 128, 8
_MIN_NOISE_GAIN = 0.05  # of the energy: otherwise, noise that just passes the edge would look like a pure spike
_EPSILON = 1e-30


@dataclass(frozen=True)
class Anchor:
    """The model that updates are measured from, with the statistics that all replies of a round share."""

    state: State
    rows: Tensor  # of the probes
    logits: Tensor  # centred
    layers: list[Layer]

    @classmethod
    def build(cls, round: Round, probe_set: ProbeSet, state: State) -> "Anchor":
        rows = probe_set.select_spread_rows(_MAX_PROBES)
        return cls(state, rows, *measure_layers(round, probe_set, add_local_statistics(round, probe_set, state), rows))

    @torch.no_grad()
    def predict_logits(self, round: Round, probe_set: ProbeSet, reply: State) -> Tensor:
        """Return the reply's logits on `rows`. Its running statistics follow its labels, so they are ignored."""
        state = {**round.reference, **{key: reply[key] for key in round.layout.parameters}}
        model, batches = round.subject.build(add_local_statistics(round, probe_set, state)), self.rows
        return torch.cat(
            [model(probe_set.build_batch(probe_set.x[rows], rows)) for rows in batches.split(probe_set.batch_size)]
        )

    def compute_features(self, reply: State, change: Tensor, typical_norm: float) -> dict[str, Tensor]:
        """Return each feature's value for each label, given the reply's `change` of the logits."""
        *hidden, last = self.layers
        spikes = []
        for layer in hidden or [last]:
            update = _compute_update(layer, reply).div_(typical_norm)
            spikes.append(_measure_spikes(layer, update, *_compute_noise_filter(update)))
        update = _compute_update(last, reply)
        output = _measure_spikes(last, update, None, update.square().sum())
        alignment = (output.directions * last.known_directions).sum(1)
        standardised, logits = _standardise(change), _standardise(self.logits)
        probe_cosines = (hidden or [last])[-1].probe_directions @ spikes[-1].directions.T
        nearest_probes = probe_cosines.topk(min(_NEAREST_PROBES, len(logits)), 0).indices
        prior_shift = (change.mean(0).std() / (change.std(0).mean() + _EPSILON) + 1e-9).log()
        return {
            "spike_energy": spikes[-1].log_energy,
            "spike_share": torch.stack([spike.log_share for spike in spikes]).mean(0),
            "label_energy": torch.stack([spike.log_label_ratio for spike in spikes]).mean(0),
            "novelty": torch.stack([spike.log_novelty for spike in spikes]).mean(0),
            "sparsity": spikes[-1].log_kurtosis,
            "mean_sparsity": torch.stack([spike.log_kurtosis for spike in spikes]).mean(0),
            "input_skewness": torch.stack([spike.input_skewness for spike in spikes]).mean(0),
            "response_skewness": (spikes[-1].response_skewness + output.response_skewness) / 2,
            "nearest_probe_logit": logits.gather(0, nearest_probes).mean(0),
            "output_alignment": alignment - alignment.quantile(0.5),
            "residual_skewness": _compute_skewness(standardised - (standardised * logits).mean(0) * logits),
            "source_class_change": _measure_source_change(standardised, self.logits.argmax(1)),
            "prior_shift": prior_shift.expand(change.shape[1]),
        }


class _Spikes(NamedTuple):
    """For each label, the part of one layer's whitened update that reads the input direction taught for the label."""

    log_energy: Tensor
    log_share: Tensor  # of the layer's energy
    log_label_ratio: Tensor  # of the direction's energy to the median label's
    log_novelty: Tensor  # of the direction's length, the fraction that whitening leaves
    log_kurtosis: Tensor  # of the direction: high where it uses few inputs
    input_skewness: Tensor  # of the direction: high where those inputs raise the label
    response_skewness: Tensor  # of the probes' responses to the direction
    directions: Tensor  # (labels, inputs), of unit length


def _measure_spikes(layer: Layer, update: Tensor, noise_filter: Tensor | None, energy: Tensor) -> _Spikes:
    """Measure `noise_filter @ update`, whose squared norm is `energy`, without forming it or its whitened form."""

    def apply_filter(columns: Tensor) -> Tensor:
        return columns if noise_filter is None else noise_filter @ columns

    taught = apply_filter(layer.directions.T).T @ update  # the filter is symmetric
    whitened = layer.whiten(taught)
    directions, label_energy = F.normalize(whitened, dim=1, eps=_EPSILON), (whitened.square().sum(1) + _EPSILON).log()
    log_energy = (apply_filter(update @ layer.whiten(directions).T).square().sum(0) + _EPSILON).log()
    attenuated = apply_filter(update @ layer.basis).square().sum(0) @ (1 - layer.gains.square())
    return _Spikes(
        log_energy,
        log_energy - ((energy - attenuated).maximum(1e-6 * energy) + _EPSILON).log(),
        label_energy - label_energy.quantile(0.5),
        (label_energy - (taught.square().sum(1) + _EPSILON).log()) / 2,
        (directions.square().square().mean(1) + _EPSILON).log(),
        _compute_skewness(directions.T),
        _compute_skewness(layer.mean_inputs @ taught.T),
        directions,
    )


def _measure_source_change(change: Tensor, predictions: Tensor) -> Tensor:
    """Return each label's largest mean `change` over the probes of one other predicted class, its source."""
    classes, indices, counts = predictions.unique(return_inverse=True, return_counts=True)
    # By source (rows) and label (columns), shrunk towards zero for classes with few probes.
    pair_changes = F.one_hot(indices).T.float() @ change / (counts[:, None] + 2)
    is_own = F.one_hot(classes, change.shape[1]).bool()
    is_complete = (len(classes) - is_own.sum(0)) == change.shape[1] - 1  # otherwise, an absent class counts as 0
    largest = pair_changes.masked_fill(is_own, -torch.inf).amax(0)
    return largest.where(is_complete, largest.clamp_min(0))


def _compute_update(layer: Layer, reply: State) -> Tensor:
    """Return the change of the layer's matrix, without the part along the matrix itself, which is weight decay."""
    weight, update = layer.weight, layer.matrix.read(reply)[layer.rows].sub_(layer.weight)
    if layer.matrix.adapter is not None:
        return update
    decay = update.flatten() @ weight.flatten() / (weight.flatten() @ weight.flatten() + _EPSILON)
    return update.addcmul_(weight, -decay)


def _compute_noise_filter(update: Tensor) -> tuple[Tensor, Tensor]:
    """Return the matrix that subtracts independent noise from the spectrum of `update`, and the energy that remains.

    Noise would dilute a spike, whether it is for privacy or to hide one. Its largest eigenvalue follows from the
    median one by the Marchenko–Pastur law.
    """
    gram = (update @ update.T).nan_to_num(0, 0, 0).cpu().double()
    rank, ratio = min(update.shape), min(update.shape) / max(update.shape)
    values, vectors = (part[..., -rank:].float().to(update.device) for part in torch.linalg.eigh(gram))
    edge = values.median() * (1 + ratio**0.5) ** 2 / (1 - ratio / 3)
    gains = (1 - edge / values.clamp_min(_EPSILON)).clamp(_MIN_NOISE_GAIN, 1)
    return vectors * gains.sqrt() @ vectors.T, gains @ values.clamp_min(0)


def _standardise(values: Tensor) -> Tensor:
    return (values - values.mean(0)) / (values.std(0) + _EPSILON)


def _compute_skewness(values: Tensor) -> Tensor:
    """Return the skewness of each column, compressed so that one probe cannot dominate it."""
    return _standardise(values).pow(3).mean(0).asinh()
