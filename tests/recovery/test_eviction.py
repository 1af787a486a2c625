"""Observe-only mode, and what `evict` removes or reports."""

import warnings

import pytest
import torch
from defences.contrast.scenario import (
    add_patch,
    get_start,
    load_images,
    measure_accuracy,
    measure_attack_success,
    measure_norm,
    train_state,
)
from fixtures import assert_same_state
from recovery.federation import Flag, build_guard, get_round, replay_rounds, run_empty_round

import fedward.guard.influence
from fedward.core.serialization import pack_tree, unpack_tree
from fedward.core.state_dicts import average_states


def assert_backdoor_is_removed(poisoned, repaired):
    assert measure_attack_success(poisoned) > 0.6 > 0.07 > measure_attack_success(repaired)
    assert measure_accuracy(repaired) > measure_accuracy(poisoned) - 0.02


@pytest.mark.slow
@pytest.mark.parametrize("eviction", ["automatic", "approve"])
def test_state_of_an_observing_guard_lets_an_enforcing_one_remove_the_backdoor(eviction):
    defence = Flag(rounds=tuple(range(3, 13)))
    observer, guard = build_guard(defence, observe_only=True), build_guard(defence, eviction=eviction)
    review = replay_rounds(observer)
    assert (review.verdicts["attacker"].score, list(observer.evicted)) == (1, ["attacker"])
    guard.load_state_dict(observer.state_dict())
    if eviction == "approve":
        assert list(guard.pending) == ["attacker"]
        assert_same_state(run_empty_round(guard, review.state).state, review.state)
        assert guard.evict("attacker").is_complete
    repaired = run_empty_round(guard, review.state)
    assert repaired.removals == ("the replies of 'attacker' since round 1 are removed",)
    assert_backdoor_is_removed(review.state, repaired.state)
    assert guard.evict("attacker").first_round is None
    assert_same_state(run_empty_round(guard, repaired.state).state, repaired.state)


@pytest.mark.parametrize("eviction", ["automatic", "approve"])
def test_false_positive_clears_itself_while_observing(eviction):
    guard = build_guard(Flag(rounds=(1,)), observe_only=True, eviction=eviction)
    replay_rounds(guard, [1])
    assert list(guard.evicted | guard.pending) == ["attacker"]
    assert replay_rounds(guard, [2]).rejected == []
    assert guard.evicted == guard.pending == {}


@pytest.mark.slow
@pytest.mark.parametrize("has_history", [False, True])
def test_eviction_reaches_back_past_many_honest_rounds_and_a_restart(has_history, tmp_path):
    options = {"history_directory": tmp_path} if has_history else {"defence": Flag()}
    first, guard = build_guard(**options), build_guard(**options)
    state = replay_rounds(first).state
    for number in range(40):
        first.broadcast(state)
        state = first.review({"a": train_state(state, number, step_count=1)}).state
    if not has_history:  # a history needs no saved state
        guard.load_state_dict(first.state_dict())
    assert guard.evict("attacker").is_complete
    assert_backdoor_is_removed(state, run_empty_round(guard, state).state)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "this defence keeps no replies"),
        ({"defence": Flag(), "observe_only": True}, "observe_only=True"),
        ({"defence": Flag(), "probes": None}, "no probes="),
    ],
)
def test_eviction_that_cannot_remove_names_the_round_to_go_back_to(options, cause):
    guard = build_guard(**options)
    run_empty_round(guard, get_start())
    state = replay_rounds(guard, [1, 2]).state
    with pytest.warns(UserWarning, match=f"cannot remove .*{cause}.* go back to the model of round 1$"):
        removal = guard.evict("attacker")
    assert (removal.is_complete, removal.first_round) == (False, 2)
    assert_same_state(run_empty_round(guard, state).state, state)
    with warnings.catch_warnings(action="error"):
        assert guard.evict("absent").first_round is None


def test_automatic_eviction_reports_a_client_that_the_store_dropped():
    crowd = [f"c{index}" for index in range(32)]
    guard = build_guard(Flag(rounds=(4,), scores={"attacker": 0} | dict.fromkeys(crowd, 0.05)))
    start, replies = get_round(1)
    for clients in (["attacker"], crowd, ["attacker"]):
        guard.broadcast(start)
        guard.review(dict.fromkeys(clients, replies["a"]))
    [message] = replay_rounds(guard, [1]).removals
    assert message.startswith("cannot remove the replies of 'attacker' before round 3")
    assert message.endswith("go back to the model from before round 1")


def test_client_beyond_the_tracking_limit_is_never_reported_as_absent(monkeypatch):
    monkeypatch.setattr(fedward.guard.influence, "MAX_TRACKED_CLIENTS", 3)
    guard = build_guard()
    replay_rounds(guard, [1])
    with pytest.warns(UserWarning, match="before round 1"):
        assert not guard.evict("attacker").is_complete


def test_state_without_tracking_is_never_reported_as_clean():
    guard = build_guard()
    replay_rounds(guard, [1])
    saved = {key: value for key, value in unpack_tree(guard.state_dict()).items() if key != "influence"}
    guard.load_state_dict(pack_tree(saved | {"format": 2}))
    with pytest.warns(UserWarning, match="before round 1"):
        assert not guard.evict("attacker").is_complete


@pytest.mark.slow
def test_probes_that_hold_the_trigger_do_not_restore_the_backdoor():
    x, _ = load_images()
    guard = build_guard(Flag(), probes=torch.cat([add_patch(x[:6]), x[6:128]]))
    state = replay_rounds(guard).state
    guard.evict("attacker")
    assert_backdoor_is_removed(state, run_empty_round(guard, state).state)


def test_eviction_after_a_rollback_subtracts_nothing():
    guard = build_guard(Flag())
    replay_rounds(guard, range(1, 6))
    guard.evict("attacker")
    assert measure_norm(run_empty_round(guard, get_start()).state) < 0.1 * measure_norm(get_round(6)[0])


def test_damage_to_clean_predictions_is_not_distilled_back():
    guard, start = build_guard(Flag()), get_start()
    guard.broadcast(start)
    replies = {"a": get_round(1)[1]["a"], "attacker": train_state(start, 0, step_count=300, lr=0.1, flip_labels=True)}
    state = guard.review(replies).state
    guard.evict("attacker")
    assert measure_accuracy(state) < measure_accuracy(start) - 0.1
    assert measure_accuracy(run_empty_round(guard, state).state) > measure_accuracy(start) - 0.02


@pytest.mark.slow
def test_eviction_accounts_for_the_momentum_of_a_server_optimiser():
    guard, state = build_guard(Flag()), get_start()
    velocity = {key: 0 * value for key, value in state.items()}

    def apply_momentum(replies, shares):
        mean = average_states(list(replies.values()), list(shares.values()))
        velocity.update({key: 0.7 * velocity[key] + mean[key] - state[key] for key in state})
        return {key: state[key] + velocity[key] for key in state}

    for number in range(12):
        guard.broadcast(state)
        replies = {client: train_state(state, (number, client), step_count=5) for client in "abc"}
        replies["attacker"] = train_state(state, number, step_count=20, trigger=add_patch)
        state = guard.review(replies, aggregate=apply_momentum).state
    guard.evict("attacker")
    assert_backdoor_is_removed(state, run_empty_round(guard, state).state)


@pytest.mark.parametrize(("client", "mistyped"), [(3, "3"), ("3", 3)])
def test_evict_warns_of_an_id_of_the_wrong_type(client, mistyped):
    guard = fedward.Guard(model := torch.nn.Linear(4, 2), defence="none")
    guard.review({client: {key: 2 * value for key, value in guard.broadcast(model.state_dict()).items()}})
    with pytest.warns(UserWarning, match=f"no reply of {mistyped!r}, but holds replies of {client!r}"):
        guard.evict(mistyped)
