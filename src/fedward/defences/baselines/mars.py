"""MARS (Wan et al., NeurIPS 2025)."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.core.records import ClientId, State, Verdict
from fedward.defences.base import Defence, Round, Scorer
from fedward.defences.baselines.layers import get_weight_matrix, list_layers
from fedward.inference.inputs import Batch, Inputs
from fedward.inference.runner import ModelRunner

LayerPair = tuple[str, str]  # the names of a layer and of the BatchNorm that follows it


class Mars(Defence):
    """Splits the models into two clusters by backdoor energy, and rejects the cluster with the higher energy."""

    name = "mars"
    scores_on_arrival = True

    threshold: NonNegativeFloat = 0.03  # the distance between the clusters up to which all are accepted
    top_share: float = Field(default=0.05, gt=0, le=1)  # of each layer's channels

    def check(self, subject: ModelRunner, inputs: Inputs) -> None:
        if not find_normalised_layers(subject, inputs):
            raise FedwardError("mars needs a layer that is followed by BatchNorm, and the model has none")

    def prepare(self, round: Round) -> State:
        self._get_layer_pairs(round)  # raises before any client trains
        return round.reference

    def scorer(self, round: Round) -> Scorer:
        return partial(
            _compute_top_energies, round.subject, round.inputs.sample(), self._get_layer_pairs(round), self.top_share
        )

    def decide(self, round: Round, scores: Mapping[ClientId, Tensor]) -> Iterator[Verdict]:
        clients = sorted(scores, key=lambda client: scores[client].tolist())  # k-means depends on row order
        energies = torch.stack([scores[client] for client in clients])
        higher, gap = split_by_energy(energies, round.seed_for("k-means"))
        for client, is_higher, energy in zip(clients, higher.tolist(), energies.mean(1).tolist(), strict=True):
            score, reason = 0.0, "its cluster has the lower backdoor energy"
            if is_higher:
                score, reason = gap, f"its cluster has the higher backdoor energy, at a distance of {gap:.3g}"
            yield Verdict(client, score <= self.threshold, reason, score, self.threshold, evidence={"energy": energy})

    def _get_layer_pairs(self, round: Round) -> list[LayerPair]:
        """Return the layer pairs of which at least one tensor was broadcast."""
        if "pairs" not in round.cache:
            round.cache["pairs"] = find_normalised_layers(round.subject, round.inputs)
        prefixes = {key[:index] for key in round.reference for index, char in enumerate(key) if char == "."}
        if pairs := [pair for pair in round.cache["pairs"] if prefixes & set(pair)]:
            return pairs
        raise FedwardError("mars needs a layer that is followed by BatchNorm, and none was broadcast")


def find_normalised_layers(subject: ModelRunner, inputs: Inputs) -> list[LayerPair]:
    """Return each convolutional or linear layer that is followed by a BatchNorm with running statistics."""
    layers = [
        (name, get_weight_matrix(layer), getattr(layer, "running_var", None))
        for name, layer in list_layers(subject, inputs).items()
    ]
    layers = [entry for entry in layers if entry[1] is not None or entry[2] is not None]
    return [
        (name, norm)
        for (name, weight, _), (norm, _, variance) in pairwise(layers)
        if weight is not None and variance is not None and len(weight) == len(variance)
    ]


def compute_backdoor_energies(weight: Tensor, scale: Tensor | None, variance: Tensor) -> Tensor:
    """Return each output channel's Lipschitz constant, including BatchNorm: (channels,)."""
    kernels = weight.detach().cpu().double().reshape(*weight.shape[:2], -1)
    gain = (variance.cpu().double().clamp_min(0) + 1e-5).rsqrt()
    return torch.linalg.matrix_norm(kernels, 2) * gain * (1 if scale is None else scale.detach().cpu().abs())


def compute_wasserstein_distances(values: Tensor) -> Tensor:
    """Return the 1-D Wasserstein distances between rows: (n, k) -> (n, n)."""
    ordered = values.sort().values
    return torch.cdist(ordered, ordered, p=1) / values.shape[1]


def split_by_energy(energies: Tensor, seed: int) -> tuple[Tensor, float]:
    """Return a mask of the cluster with the higher energy, and the distance between the two centroids."""
    from sklearn.cluster import KMeans

    distances = compute_wasserstein_distances(energies)
    if not distances.any():
        return torch.zeros(len(energies), dtype=torch.bool), 0.0
    in_second = torch.from_numpy(KMeans(2, n_init=10, random_state=seed % 2**32).fit_predict(distances.numpy()) == 1)
    centres = torch.stack([energies[~in_second].mean(0), energies[in_second].mean(0)])
    distance = compute_wasserstein_distances(centres)[0, 1].item()
    return in_second == bool(centres[1].sum() > centres[0].sum()), distance


def _compute_top_energies(
    subject: ModelRunner, sample: Batch | None, pairs: list[LayerPair], top_share: float, client: ClientId, reply: State
) -> Tensor:
    model = subject.build(reply)
    if sample is not None:
        model.predict(sample)  # a pruned layer computes its weight in the forward pass
    layers: dict[str, Any] = dict(model.module.named_modules())
    top_energies = []
    for name, norm in pairs:
        energies = compute_backdoor_energies(layers[name].weight, layers[norm].weight, layers[norm].running_var)
        # The number of values at or above the quantile if there are no ties.
        top_energies.append(energies.topk(1 + int(top_share * (len(energies) - 1))).values)
    return torch.cat(top_energies)
