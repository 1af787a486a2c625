"""DeepSight (Rieger et al., NDSS 2022)."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.core.records import ClientId, State, Verdict
from fedward.core.seeding import make_generator
from fedward.core.state_dicts import upcast
from fedward.defences.base import Round, Scorer
from fedward.defences.baselines import Replies, Weights
from fedward.defences.baselines.geometry import Geometry, compute_cosines
from fedward.defences.baselines.layers import OutputLayerDefence
from fedward.defences.clipping import clip_updates, compute_median_norm
from fedward.inference.inputs import Inputs
from fedward.inference.runner import ModelRunner

_BATCH_SIZE = 128


class DeepSight(OutputLayerDefence):
    """Clusters replies by their output layer and predictions, and rejects clusters trained on few labels."""

    name = "deepsight"
    needs_class_logits = True
    scores_on_arrival = True

    samples: int = Field(default=20_000, gt=0, le=1_000_000)  # random inputs for each seed
    seeds: int = Field(default=3, gt=0, le=100)  # the number of random input sets
    threshold: float = Field(default=1 / 3, gt=0, le=1)  # τ: the fraction of suspicious members that rejects a cluster
    min_cluster_size: int = Field(default=5, ge=2)  # for HDBSCAN

    def check(self, subject: ModelRunner, inputs: Inputs) -> None:
        inputs.require_shape("deepsight")
        if subject.classes < 3:
            raise FedwardError("deepsight needs at least 3 labels: with two, no reply is ever suspicious")
        super().check(subject, inputs)

    def scorer(self, round: Round) -> Scorer:
        seeds = [round.seed_for("deepsight", index) for index in range(self.seeds)]
        noise = _NoiseInputs(round.subject, round.inputs, seeds, self.samples)
        baseline = [batch.clamp_min(math.log(1e-30)) for batch in noise.iterate_log_probabilities(round.reference)]
        return partial(_compute_ddifs, noise, baseline)

    def decide(self, round: Round, scores: Mapping[ClientId, Tensor]) -> Iterator[Verdict]:
        keys = self._get_output_keys(round)
        # HDBSCAN breaks ties by row, so rows are sorted by content, with the DDifs as the primary key.
        biases = [key for key in keys if round.reference[key].ndim == 1]
        geometry = Geometry.from_round(round, biases or keys)
        clients = sorted(geometry.clients, key=lambda client: scores[client].tolist())
        neups = torch.stack([compute_neups(round.replies[client], round.reference, keys) for client in clients])
        counts = count_threshold_exceedings(neups).tolist()
        suspicious = np.array(counts) < statistics.median(counts) / 2
        rows = [geometry.clients.index(client) for client in clients]
        ddifs = torch.stack([scores[client] for client in clients], 1)
        cosines = compute_cosines(geometry.gram[rows][:, rows])
        labels = cluster_ensemble(1 - cosines, neups, ddifs, self.min_cluster_size)
        for client, label, count in zip(clients, labels, counts, strict=True):
            flags = suspicious[labels == label]
            share = float(flags.mean())
            reason = f"{flags.sum()} of the {len(flags)} in its cluster trained on suspiciously few labels"
            yield Verdict(client, share < self.threshold, reason, share, self.threshold, evidence={"labels": count})

    def transform(self, round: Round, accepted: Replies, weights: Weights) -> tuple[Replies, Weights]:
        return clip_updates(round, accepted, compute_median_norm(round, round.replies.values())), weights

    def _get_output_keys(self, round: Round) -> list[str]:
        keys = super()._get_output_keys(round)
        if per_label := [key for key in keys if round.reference[key].shape[:1] == (round.subject.classes,)]:
            return per_label
        raise FedwardError(f"deepsight needs a row for each label, and {keys[0]!r} has none; check layer=")


def compute_neups(reply: State, reference: State, keys: Sequence[str]) -> Tensor:
    """Return the paper's NEUPs: each output neuron's fraction of the squared update energy, or 0 for no update."""
    updates = [(upcast(reply[key]) - reference[key]).reshape(len(reference[key]), -1) for key in keys]
    squares = torch.cat(updates, 1).abs().sum(1).cpu().double().square()
    return squares / squares.sum().clamp_min(1e-300)


def count_threshold_exceedings(neups: Tensor) -> Tensor:
    """Return the estimated number of labels that each client trained on: (n, labels) -> (n,)."""
    return (neups > max(0.01, 1 / neups.shape[1]) * neups.amax(1, keepdim=True)).sum(1)


def cluster_ensemble(cosine_distances: Tensor, neups: Tensor, ddifs: Tensor, min_size: int) -> np.ndarray:
    """Cluster by how often three clusterings separate each pair: (n, n), (n, labels), (seeds, n, labels) -> (n,)."""

    def separate_pairs(distances: Tensor) -> np.ndarray:
        labels = _run_hdbscan(distances.numpy(), min_size)
        return (labels[:, None] != labels).astype(float)

    def separate_rows(rows: Tensor) -> np.ndarray:
        return separate_pairs(torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist"))

    by_ddifs = np.mean([separate_rows(rows) for rows in ddifs], 0)
    return _run_hdbscan((separate_pairs(cosine_distances) + separate_rows(neups) + by_ddifs) / 3, min_size)


def _run_hdbscan(distances: np.ndarray, min_size: int) -> np.ndarray:
    """Return HDBSCAN's labels, with each noise point in its own cluster."""
    from sklearn.cluster import HDBSCAN

    singletons = -1 - np.arange(len(distances))
    if len(distances) < min_size:
        return singletons
    hdbscan = HDBSCAN(min_size, min_samples=1, metric="precomputed", allow_single_cluster=True, copy=True)
    labels = hdbscan.fit_predict(distances)
    return np.where(labels < 0, singletons, labels)


@dataclass(frozen=True)
class _NoiseInputs:
    """The same random inputs for every model. They are regenerated, since storing them would take gigabytes."""

    subject: ModelRunner
    inputs: Inputs
    seeds: list[int]
    samples: int

    def iterate_log_probabilities(self, state: State) -> Iterator[Tensor]:
        """Yield a (samples, labels) tensor for each seed."""
        model, shape = self.subject.build(state), self.inputs.require_shape("deepsight")
        sizes = [min(_BATCH_SIZE, self.samples - start) for start in range(0, self.samples, _BATCH_SIZE)]
        for rng in map(make_generator, self.seeds):
            batches = (self.inputs.scale_from_unit(torch.rand(size, *shape, generator=rng)) for size in sizes)
            yield torch.cat([model.predict(self.inputs.complete(x)) for x in batches]).log_softmax(1).cpu()


def _compute_ddifs(noise: _NoiseInputs, baseline: Sequence[Tensor], client: ClientId, reply: State) -> Tensor:
    """Return the paper's DDifs, the mean ratio of a reply's probabilities to the reference's: (seeds, labels)."""
    pairs = zip(noise.iterate_log_probabilities(reply), baseline, strict=True)
    ddifs = torch.stack([(log_p - log_q).double().exp().mean(0) for log_p, log_q in pairs])
    return ddifs.nan_to_num(1e30)  # one reply's overflow must not abort the clustering
