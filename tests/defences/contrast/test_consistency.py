"""A minority that flips signs, flips labels or sends noise does not lower accuracy, in closed loop."""

import numpy as np
import pytest
import torch
from defences.contrast.scenario import (
    build_guard,
    build_model,
    build_undetecting_defence,
    get_start,
    load_images,
    measure_accuracy,
    run_round,
    scale_reply,
    train_state,
)
from fixtures import add_noise

from fedward import PeerGuard
from fedward.core.state_dicts import average_states
from fedward.defences.contrast.consistency import compute_reversed_fraction

pytestmark = pytest.mark.slow

CLIENT_COUNT, ROUND_COUNT = 10, 12
ATTACKS = {
    "sign flip": lambda state, seed, shares: scale_reply(train_state(state, seed, label_shares=shares), -1, state),
    "boosted sign flip": lambda state, seed, shares: scale_reply(
        train_state(state, seed, label_shares=shares), -4, state
    ),
    "label flip": lambda state, seed, shares: train_state(state, seed, label_shares=shares, flip_labels=True),
    "noise": lambda state, seed, shares: add_noise(state, hash(seed) % 1000, 0.05),
}


def sample_label_shares(alpha):
    return torch.tensor(np.random.default_rng(0).dirichlet([alpha] * 10, CLIENT_COUNT)) + 1e-9


def run_federation(alpha, pretraining_steps, attack=None, attacker_count=0):
    """Return the final accuracy, and the number of honest replies rejected. Without `attack`, attackers are absent."""
    guard, state, rejected_count = build_guard(build_undetecting_defence()), get_start(pretraining_steps), 0
    for number in range(ROUND_COUNT):
        replies = {}
        for client, shares in enumerate(sample_label_shares(alpha)):
            if client >= attacker_count:
                replies[client] = train_state(state, (number, client), label_shares=shares)
            elif attack:
                replies[client] = ATTACKS[attack](state, (number, client), shares)
        review = run_round(guard, replies, state, weights={c: 1000 if c < attacker_count else 1 for c in replies})
        state, rejected_count = review.state, rejected_count + sum(c >= attacker_count for c in review.rejected)
    return measure_accuracy(state), rejected_count


@pytest.mark.parametrize(
    ("alpha", "pretraining_steps", "attack", "attacker_count"),
    [
        (100, 0, "sign flip", 3),
        (100, 0, "noise", 2),
        (100, 600, "boosted sign flip", 1),
        (0.5, 600, "label flip", 3),
        (0.5, 600, "sign flip", 3),
        (0.05, 600, "boosted sign flip", 1),
    ],
)
def test_accuracy_stays_within_two_points_of_the_oracle(alpha, pretraining_steps, attack, attacker_count):
    oracle_accuracy, _ = run_federation(alpha, pretraining_steps, None, attacker_count)
    accuracy, rejected_count = run_federation(alpha, pretraining_steps, attack, attacker_count)
    assert accuracy > oracle_accuracy - 0.02
    assert rejected_count <= 1


@pytest.mark.parametrize("alpha", [0.05, 0.5])
@pytest.mark.parametrize("pretraining_steps", [0, 600])
def test_honest_non_iid_clients_are_accepted(alpha, pretraining_steps):
    assert run_federation(alpha, pretraining_steps)[1] == 0


@pytest.mark.parametrize("attack", ["boosted sign flip", "label flip"])
def test_peers_stay_within_two_points_of_the_oracle(attack):
    graph = {node: [other for other in range(5) if other != node] for node in range(5)}
    options = {"neighbours": graph, "probes": load_images()[0][:128], "defence": build_undetecting_defence(peers=True)}
    guards = {node: PeerGuard(build_model(), node=node, seed=node, **options) for node in range(1, 5)}
    states, oracle = dict.fromkeys(graph, get_start()), get_start()
    for number in range(ROUND_COUNT):
        sent = {node: train_state(states[node], (number, node)) for node in guards}
        sent[0] = ATTACKS[attack](states[1], (number, 0), None)
        for node, guard in guards.items():
            guard.inspect(sent[node], {other: sent[other] for other in graph[node]})
            states[node] = guard.review().state
        oracle = average_states([train_state(oracle, (number, node)) for node in guards], [1] * len(guards))
    assert min(measure_accuracy(states[node]) for node in guards) > measure_accuracy(oracle) - 0.02


def test_noisy_labels_are_not_rejected_as_flipped():
    start = get_start()
    replies = {client: train_state(start, client, step_count=30) for client in range(9)}
    # Label noise shrinks the logits, and leaves the predictions.
    replies["noisy"] = replies[0] | {key: 0.5 * start[key] for key in ("3.weight", "3.bias")}
    verdict = run_round(build_guard(build_undetecting_defence()), replies).verdicts["noisy"]
    assert verdict.accepted
    assert verdict.evidence["weight_factor"] < 1


def test_constant_shift_reverses_no_prediction():
    reference_outputs = torch.tensor([[2.0, 0, -2, 0], [0, 2, -2, 0], [-2, 0, 2, 0], [0, -2, 2, 0]])
    shift = torch.tensor([9.0, 0, -9, 0])
    assert compute_reversed_fraction(reference_outputs, shift - reference_outputs / 2) == 0
    assert compute_reversed_fraction(reference_outputs, shift - 2 * reference_outputs) == 1


def test_only_holder_of_a_class_is_not_rejected_as_flipped():
    is_new = torch.arange(10) == 8
    start = train_state(get_start(0), "start", step_count=600, lr=0.1, label_shares=(~is_new).float())
    replies = {client: train_state(start, client, label_shares=(~is_new).float()) for client in range(9)}
    replies["holder"] = train_state(start, 9, step_count=30, label_shares=is_new.float() + 0.01)
    verdict = run_round(build_guard(build_undetecting_defence()), replies, start).verdicts["holder"]
    assert (verdict.accepted, verdict.evidence.get("weight_factor", 1)) == (True, 1)
