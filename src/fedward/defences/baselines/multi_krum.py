"""Multi-Krum (Blanchard et al., NeurIPS 2017), in the forms that BackdoorIndicator and Argus compare with."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from fedward.core.records import ClientId, Verdict
from fedward.defences.base import Defence, Round
from fedward.defences.baselines.geometry import Geometry


class MultiKrum(Defence):
    """Repeatedly selects the update that is closest to its nearest neighbours. Ties are selected together."""

    name = "multi-krum"

    attackers: NonNegativeInt = 1  # f: the number of attackers to tolerate in a round
    keep: PositiveInt | None = None  # m: n − 2f − 2 by default, and at most n − f

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterator[Verdict]:
        count, min_count = len(round.replies), 2 * self.attackers + 3
        if count < min_count:
            reason = f"multi-krum with attackers={self.attackers} needs {min_count} usable replies, and got {count}"
            yield from (Verdict(client, False, reason) for client in round.replies)
            return
        geometry = Geometry.from_round(round)
        distances, is_selected = geometry.squared_distances, torch.zeros(count, dtype=torch.bool)
        keep = min(self.keep or count - min_count + 1, count - self.attackers)
        while (missing := keep - int(is_selected.sum())) > 0:
            rest = (~is_selected).nonzero()[:, 0]
            krum = compute_krum_scores(distances[rest][:, rest], len(rest) - self.attackers - 2)
            # The rest are rescored after each selection, while more than 2f + 3 remain.
            is_selected[rest] = krum <= krum.kthvalue(1 if len(rest) > min_count else missing).values
        yield from _make_verdicts(geometry, is_selected, compute_krum_scores(distances, count - self.attackers - 2))


class PeerMultiKrum(Defence):
    """Rejects the neighbours' models that are furthest from the other neighbours' models. Ties are accepted."""

    name = "multi-krum"

    attackers: PositiveInt = 1  # the number of models to reject; at least one is accepted

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterator[Verdict]:
        geometry = Geometry.from_round(round)
        keep = max(1, len(round.replies) - self.attackers)
        # Krum itself counts one neighbour fewer, which would be none at degree 3.
        krum = compute_krum_scores(geometry.squared_distances, keep - 1)
        threshold = krum.kthvalue(keep).values.item()
        return _make_verdicts(geometry, krum <= threshold, krum, threshold)


def compute_krum_scores(squared_distances: Tensor, neighbour_count: int) -> Tensor:
    """Return each row's summed squared distance to its nearest neighbours, at least one: (n, n) -> (n,)."""
    # Zeroing the furthest is faster than sorting. A row's distance to itself is 0, and adds nothing.
    furthest = squared_distances.topk(max(0, len(squared_distances) - 1 - max(1, neighbour_count)), sorted=False)
    return squared_distances.scatter(1, furthest.indices, 0).sum(1)


def _make_verdicts(
    geometry: Geometry, is_selected: Tensor, scores: Tensor, threshold: float | None = None
) -> Iterator[Verdict]:
    selection = f"the {int(is_selected.sum())} of {len(scores)} that lie closest to others"
    for client, accepted, score in zip(geometry.clients, is_selected.tolist(), scores.tolist(), strict=True):
        reason = f"its update is {'among' if accepted else 'not among'} {selection}"
        yield Verdict(client, accepted, reason, score, threshold)
