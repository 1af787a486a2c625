"""PeerGuard by itself. Its questions and answers are tested with Argus."""

import networkx as nx
import numpy as np
import pytest
import torch
from fixtures import add_noise, build_toy_model
from guard.stubs import Reject, Slope, get_fill_value, make_constant_state, peer, scores

from fedward import FedwardError, Question
from fedward.guard.states import digest

# Node 0's neighbours have the degrees 1, 2 and 5.
GRAPH = nx.Graph([(0, 1), (0, 2), (0, 3), (2, 3), (3, 4), (3, 5), (3, 6)])
RECEIVED = {1: make_constant_state(0.4), 2: make_constant_state(0.8), 3: make_constant_state(1.2)}


def run_round(node, received=RECEIVED, **options):
    node.inspect(make_constant_state(0), received, **options)
    return node.review()


@pytest.mark.parametrize(
    ("rejected", "weights", "result"),
    [
        ((), {1: 1 / 4, 2: 1 / 4, 3: 1 / 6}, 0.5),
        ((3,), {1: 1 / 3, 2: 1 / 3}, 0.4),
        ((2, 3), {1: 1 / 2}, 0.2),
        ((1, 2), {3: 1 / 6}, 0.2),
        ((1, 2, 3), {}, 0),
    ],
)
def test_metropolis_weights_over_the_accepted(rejected, weights, result):
    review = run_round(peer(0, GRAPH, defence=Reject(clients=rejected)))
    assert (review.weights, get_fill_value(review.state)) == (weights, result)
    assert (review.note is None) == bool(weights)


@pytest.mark.parametrize(
    "neighbours",
    [
        nx.to_dict_of_lists(GRAPH),
        {n: set(GRAPH[n]) for n in GRAPH[0]},
        {np.int64(n): np.array(GRAPH[n]) for n in (1, 2, 3)},
    ],
)
def test_neighbourhood_formats_are_equivalent(neighbours):
    assert run_round(peer(0, neighbours)).weights == run_round(peer(0, GRAPH)).weights


@pytest.mark.parametrize("observe_only", [False, True])
def test_non_neighbour_is_never_mixed_in(observe_only):
    review = run_round(
        peer(0, GRAPH, observe_only=observe_only),
        {0: make_constant_state(9), 1: make_constant_state(0.4), 4: make_constant_state(9)},
    )
    assert (review.rejected, get_fill_value(review.state)) == ([0, 4], 0.2)


def test_node_without_replies_keeps_its_model():
    review = run_round(peer(0, GRAPH), {})
    assert (get_fill_value(review.state), review.note) == (0, "the model is unchanged: nobody replied")


def test_eviction_after_inspect_applies_to_the_review():
    node = peer(0, GRAPH)
    node.inspect(make_constant_state(0), RECEIVED)
    node.evict(3)
    assert get_fill_value(node.review().state) == 0.4


def test_round_number_may_skip_but_not_repeat():
    node = peer(0, GRAPH)
    assert type(run_round(node, round=np.int64(5)).round) is int
    assert run_round(node).round == 6
    with pytest.raises(FedwardError, match="round 6 is over"):
        run_round(node, round=6)


def test_grad_mode_and_autocast_do_not_affect_results():
    def get_round_scores():
        return scores(run_round(peer(0, GRAPH, defence=Slope()), {1: add_noise(build_toy_model().state_dict(), 0)}))

    with torch.inference_mode(), torch.autocast("cpu"):
        inside = get_round_scores()
    assert inside == get_round_scores()


INVALID_CALLS = {
    "as a dict": lambda: peer(0, [1, 2]),
    "neighbours of 2": lambda: peer(0, {0: [1, 2], 1: [0]}),
    "neighbours of 0": lambda: peer(0, {0: 1}),
    "neighbours of 'b'": lambda: peer("a", {"b": "ac"}),
    "no node '0'": lambda: peer("0", GRAPH),
    "guard.inspect": lambda: peer(0, GRAPH).review(),
    "round must be an int": lambda: run_round(peer(0, GRAPH), round=1.5),
    "answers as one list": lambda: ((node := peer(0, GRAPH)).inspect(make_constant_state(0), {}), node.review({3: []})),
    "questions as one list": lambda: peer(0, GRAPH).answer(None),
    "only one defence": lambda: peer(0, GRAPH, defence="argus+argus"),
    "one class number": lambda: peer(0, GRAPH, labels=[0, 1]),
    "^labels must hold": lambda: peer(0, GRAPH, labels=["cat", "dog"]),
    "pass probes= too": lambda: peer(0, GRAPH, probes=None, labels=[0, 1]),
}


@pytest.mark.parametrize(("message", "call"), INVALID_CALLS.items(), ids=INVALID_CALLS)
def test_invalid_argument_names_the_remedy(message, call):
    with pytest.raises(FedwardError, match=message):
        call()


def test_callers_digest_is_used_in_answers():
    node = peer(2, GRAPH)
    node.inspect(
        make_constant_state(0), {0: make_constant_state(1), 3: make_constant_state(2)}, digests={0: "taken before"}
    )
    answers = node.answer([Question(1, 2, 0, 1), Question(0, 2, 3, 1)])
    assert [answer.digest for answer in answers] == ["taken before", digest(make_constant_state(2))]
