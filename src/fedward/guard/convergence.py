"""The convergence rate of gossip averaging when honest models are rejected at random."""

from functools import lru_cache
from typing import Any

import networkx as nx
import numpy as np
from scipy.stats import binom

from fedward.core.errors import FedwardError
from fedward.guard.weights import compute_metropolis_weight

_MAX_NODES = 4096


def contraction_factor(graph: Any, rejection: float = 0.0) -> float:
    """Return the worst-case expected factor by which one round of mixing scales the nodes' squared disagreement.

    Each node rejects each neighbour's model independently with probability `rejection`, and mixes the
    rest as `PeerGuard` does. For that random matrix W, this is λ_max(E[Wᵀ P W]) with P = I − 11ᵀ/n.
    Where W is doubly stochastic it equals λ_max(E[WᵀW] − 11ᵀ/n). One-sided rejections move the
    nodes' mean too, and that form would count the move as disagreement. Below 1 means convergence.

    Args:
        graph: A NetworkX graph, an adjacency dict or a list of edges.
        rejection: The probability of a false rejection.
    """
    if not 0 <= rejection <= 1:
        raise FedwardError(f"rejection is a probability, got {rejection}")
    try:
        graph = nx.convert_node_labels_to_integers(nx.Graph(graph))
    except (nx.NetworkXError, TypeError):
        raise FedwardError("give the graph as a NetworkX graph, an adjacency dict or a list of edges") from None
    graph.remove_edges_from(list(nx.selfloop_edges(graph)))
    size = len(graph)
    if not 0 < size <= _MAX_NODES:
        raise FedwardError(f"the graph needs 1 to {_MAX_NODES} nodes, got {size}")
    mean, covariance = np.zeros((size, size)), np.zeros((size, size))
    moments = lru_cache(maxsize=8)(_compute_row_moments)  # in a regular graph, all rows have the same
    for node in graph:
        indices = [node, *graph[node]]
        first, second = moments(tuple(graph.degree[other] for other in indices[1:]), 1 - rejection)
        mean[node, indices] = first
        covariance[np.ix_(indices, indices)] += second - np.outer(first, first)
    # The rows of W are independent, so only each row's own covariance adds to the mean's part.
    expected = mean.T @ (mean - mean.mean(0)) + (1 - 1 / size) * covariance
    return max(0.0, float(np.linalg.eigvalsh(expected)[-1]))


def _compute_row_moments(degrees: tuple[int, ...], acceptance: float) -> tuple[np.ndarray, np.ndarray]:
    """Return E[w] and E[wwᵀ] for one node's weights: its own first, then those of its neighbours."""
    count = len(degrees)
    accepted = np.arange(1, count + 1)
    distinct, inverse = np.unique(np.array(degrees, dtype=int), return_inverse=True)
    weights = np.vectorize(compute_metropolis_weight, otypes=[float])(accepted[:, None], distinct)[:, inverse]
    # The probability of each accepted count, jointly with one given neighbour or two given ones being accepted.
    p_single = binom.pmf(accepted, count, acceptance) * accepted / max(1, count)
    p_pair = p_single * (accepted - 1) / max(1, count - 1)
    first, second = p_single @ weights, weights.T @ (p_pair[:, None] * weights)
    np.fill_diagonal(second, p_single @ weights**2)
    cross_moments = first - second.sum(1)
    own = np.array([[1 - 2 * first.sum() + second.sum()]])
    return np.append(1 - first.sum(), first), np.block([[own, cross_moments[None]], [cross_moments[:, None], second]])
