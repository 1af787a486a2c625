import math

import networkx as nx
import numpy as np
import pytest
import torch
from guard.stubs import peer
from torch import nn

from fedward import Defence, FedwardError, Verdict
from fedward.guard.convergence import contraction_factor


@pytest.mark.parametrize(
    ("graph", "eigenvalue"),
    [
        (nx.complete_graph(6), 0),
        (nx.complete_graph(300), 0),
        (nx.cycle_graph(12), (1 + 2 * math.cos(math.pi / 6)) / 3),
        (nx.petersen_graph(), 1 / 2),
        (nx.hypercube_graph(4), 3 / 5),
        (nx.star_graph(4), 4 / 5),
        ([(0, 1), (2, 3)], 1),
        ({"a": ["b"], "b": ["a"], "alone": []}, 1),
    ],
)
def test_factor_without_rejections_is_the_second_eigenvalue_squared(graph, eigenvalue):
    assert contraction_factor(graph) == pytest.approx(eigenvalue**2, abs=1e-9)


def test_two_nodes_match_the_closed_form():
    # Both accept: no gap is left. One does: half is. Neither: all.
    assert contraction_factor([(0, 1)], 0.3) == pytest.approx(2 * 0.3 * 0.7 / 4 + 0.3**2)


@pytest.mark.parametrize("rejection", [0.2, 0.6])
def test_factor_matches_monte_carlo_on_an_irregular_graph(rejection):
    edges = nx.to_numpy_array(nx.lollipop_graph(4, 2))
    kept = edges * (np.random.default_rng(0).random((40_000, 6, 6)) >= rejection)
    mixing = kept / (1 + np.maximum(kept.sum(2, keepdims=True), edges.sum(0)))
    mixing += np.eye(6) * (1 - mixing.sum(2, keepdims=True))
    expected = (mixing.transpose(0, 2, 1) @ (np.eye(6) - 1 / 6) @ mixing).mean(0)
    actual = contraction_factor(nx.lollipop_graph(4, 2), rejection)
    assert actual == pytest.approx(np.linalg.eigvalsh(expected)[-1], abs=0.002)


def test_factor_rises_to_one_with_the_rejection_rate():
    factors = [contraction_factor(nx.petersen_graph(), rejection) for rejection in (0, 0.25, 0.5, 0.75, 1)]
    assert factors == sorted(set(factors))
    assert factors[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    "arguments", [([(0, 1)], 1.5), ([(0, 1)], math.nan), ([], 0), (7, 0), (nx.path_graph(5000), 0)]
)
def test_invalid_arguments_are_refused(arguments):
    with pytest.raises(FedwardError):
        contraction_factor(*arguments)


class RandomRejection(Defence):
    rejection: float

    def decide(self, round, scores):
        return [Verdict(c, torch.rand((), generator=round.generator(c)).item() >= self.rejection, "") for c in scores]


@pytest.mark.slow
@pytest.mark.parametrize(("rejection", "converges"), [(0.4, True), (1, False)])
def test_a_convex_problem_converges_through_real_guards(rejection, converges):
    # Each node minimises |w − its centre|², so together they should reach the mean of the centres.
    graph, model = nx.cycle_graph(5), nn.Linear(2, 1, bias=False)
    centres = torch.tensor([[4.0, 0], [-4, 1], [0, 5], [3, -2], [2, 6]])
    guards = [
        peer(node, graph, model, probes=None, defence=RandomRejection(rejection=rejection), seed=node) for node in graph
    ]
    weights = torch.zeros(5, 2)
    for round in range(1, 151):
        trained = [{"weight": row[None]} for row in weights.lerp(centres, 1 / round)]
        for node, guard in enumerate(guards):
            guard.inspect(trained[node], {other: trained[other] for other in graph[node]})
        weights = torch.cat([guard.review().state["weight"] for guard in guards])
    assert ((weights - centres.mean(0)).norm(dim=1).max() < 0.3) == converges
