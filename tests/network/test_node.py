"""Whole rounds, with the nodes in threads of this process."""

import json
import shutil
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from unittest.mock import Mock

import pytest
import torch
from fixtures import assert_same_state
from network.helpers import (
    TARGET,
    TEST_TIMEOUT,
    TopRowClassifier,
    build_constant_model,
    build_model_response,
    build_response,
    fill_parameters,
    get_constant,
    run_concurrently,
    run_round,
    stub_server,
    wait_until,
    write_key,
)
from torch import nn

from fedward import FedwardError, PeerGuard
from fedward.core.serialization import pack_tree, read_tensors, unpack_tree, write_tensors
from fedward.network.store import read_last_signed_round

LABELS = torch.arange(24) % 4
PROBES = torch.zeros(24, 1, 8, 8)
PROBES[torch.arange(24), 0, 0, LABELS] = 1
ARGUS = {"defence": "argus", "probes": PROBES, "labels": LABELS, "input_shape": None}


def build_classifier(backdoor=0.0):
    model = TopRowClassifier().requires_grad_(False)
    model.head.weight.copy_(3 * torch.eye(4, 8))
    model.head.bias.zero_()
    model.rest.view(7, 8, 4)[-3:, -3:, TARGET] = backdoor
    return model.requires_grad_()


@pytest.fixture
def start_attacker(group):
    """Starts a stub server for `x`, which signs a backdoor of the given strength for each of its neighbours."""

    def start(**strengths):
        def respond(asker, parts):
            if parts[0] != "model":
                return build_response(status=404)
            return build_model_response(
                build_classifier(strengths[asker]).state_dict(),
                group.get_key_path("x"),
                group.roster.group,
                int(parts[1]),
            )

        return stub_server(group.roster, "x", group.get_key_path("x"), respond)

    return start


def test_round_averages_with_metropolis_weights(group):
    group.provision("ab bc")
    models = [build_constant_model(value) for value in (0, 3, 9)]
    reviews = run_round(*(group.start_node(name, model) for name, model in zip("abc", models, strict=True)))
    assert [review.accepted for review in reviews] == [["b"], ["a", "c"], ["b"]]
    assert [get_constant(model) for model in models] == [1, 4, 7]


def test_multi_chunk_model_arrives_intact(group):
    group.provision("ab")
    models = [nn.Linear(2, 200_000) for _ in "ab"]
    mean = (models[0].weight + models[1].weight) / 2
    run_round(*(group.start_node(name, model) for name, model in zip("ab", models, strict=True)))
    torch.testing.assert_close(models[0].weight, mean)


def test_only_shared_keys_are_exchanged_and_all_are_saved(group):
    group.provision("ab")
    a, b = (
        group.start_node(name, build_constant_model(value), shared=["weight"]) for name, value in (("a", 2), ("b", 4))
    )
    run_round(a, b)
    a.close()
    group.start_node("a", restored := build_constant_model(0), shared=["weight"])
    assert (restored.weight.unique().item(), restored.bias.unique().item()) == (3, 2)


@pytest.mark.slow
def test_restart_restores_model_and_trust_state(group, start_attacker):
    group.provision("ab ax bx")
    model = build_classifier()
    a, b = group.start_node("a", model, **ARGUS), group.start_node("b", build_classifier(), **ARGUS)
    with start_attacker(a=1, b=1):
        for _ in range(2):
            model.head.bias.data += 0.25
            a.memory["steps"] = torch.tensor(a.round)
            verdict = run_round(a, b)[0].verdicts["x"]
            assert (verdict.accepted, verdict.evict, "'b' found the same one" in verdict.reason) == (False, False, True)
        a.close()
        a = group.start_node("a", restored := TopRowClassifier(), **ARGUS)
        assert (a.round, a.memory, restored.head.bias.tolist()) == (2, {"steps": 1}, model.head.bias.tolist())
        run_round(a, b)
    assert list(a.guard.evicted) == list(b.guard.evicted) == ["x"]  # on the third confirmation
    assert len((a.state_directory / "verdicts.jsonl").read_text().splitlines()) == 6


def test_equivocating_sender_is_evicted_immediately(group, start_attacker):
    group.provision("ax bx")
    a, b = (group.start_node(name, build_classifier(), **ARGUS) for name in "ab")
    with start_attacker(a=1, b=0):
        run_round(a, b)
    assert a.guard.evicted == {"x": "'x' signed two different models in round 1"}


def test_witness_answers_when_one_round_ahead_or_after_evicting_sender(group, start_attacker):
    group.provision("ax bx")
    a, b = (group.start_node(name, build_classifier(), **ARGUS) for name in "ab")
    b.guard.evict("x")
    with start_attacker(a=1, b=1):
        b.exchange(), b.exchange()
        assert "'b' found the same one" in a.exchange().verdicts["x"].reason


@pytest.mark.parametrize(
    ("answer", "expected_message"),
    [(build_response(b"nonsense"), "malformed"), (build_response(size=2**21), "over the limit")],
)
def test_invalid_answer_is_ignored_and_reported(group, start_attacker, answer, expected_message):
    roster = group.provision("ax bx")
    a = group.start_node("a", build_classifier(), **ARGUS)
    with start_attacker(a=1), stub_server(roster, "b", group.get_key_path("b"), lambda *_: answer):
        assert a.exchange().accepted == ["x"]
    assert expected_message in a.silent["b"]


@pytest.mark.slow
def test_offline_neighbour_causes_no_wait_and_resynchronises(group):
    group.provision("ab bc ca")
    a, b, c = (group.start_node(name) for name in "abc")
    run_round(a, b, c)
    c.close(linger=False)
    for _ in range(5):
        assert [review.accepted for review in run_round(a, b)] == [["b"], ["a"]]
    assert "cannot be reached" in a.missing["c"]
    c = group.start_node("c")
    assert (c.exchange().accepted, c.round) == (["a", "b"], 6)
    assert [review.accepted for review in run_round(a, b, c)] == [["b", "c"], ["a", "c"], ["a", "b"]]


@pytest.mark.slow
def test_slow_neighbour_is_awaited_for_one_deadline_only(group):
    roster = group.provision("ab ax", deadline=2)
    a, _ = group.start_node("a"), group.start_node("x")  # x listens, but never finishes training

    def respond_promptly(asker, parts):
        status = f"Fedward-Status: {parts[1]} busy\r\n"
        return build_model_response(
            build_constant_model(1).state_dict(), group.get_key_path("b"), roster.group, int(parts[1]), extra=status
        )

    def run_round_with_b():
        """A very busy machine can make even `b` late."""
        return a.exchange().accepted == ["b"]

    with stub_server(roster, "b", group.get_key_path("b"), respond_promptly):
        a.exchange()
        assert a.missing["x"] == "it missed the deadline"
        wait_until(run_round_with_b), wait_until(run_round_with_b)
        assert a.missing == {"x": "it was late, and has not caught up"}


@pytest.mark.slow
def test_busy_neighbour_gets_bounded_timeout_extension(group):
    roster = group.provision("ax", deadline=1)
    a, request_times = group.start_node("a"), []

    def respond_busy(asker, parts):
        request_times.append(time.monotonic())
        return build_response(status=202, extra="Fedward-Status: 0 busy\r\n")

    def is_polled_after_deadline():
        """A very busy machine can let the deadline pass between two requests."""
        request_times.clear()
        assert run_round(a)[0].accepted == []
        return request_times and request_times[-1] - request_times[0] > 2

    with stub_server(roster, "x", group.get_key_path("x"), respond_busy):
        wait_until(is_polled_after_deadline)
    assert a.missing == {"x": "it missed the deadline"}


def test_isolated_node_keeps_its_model(group):
    group.provision("ab", deadline=0.2)
    model = build_constant_model(7)
    assert (group.start_node("a", model).exchange().note, get_constant(model)) == (
        "the model is unchanged: nobody replied",
        7,
    )


@pytest.mark.slow
def test_late_starting_node_is_awaited_in_first_round(group):
    group.provision("ab")
    a = group.start_node("a")

    def start_late():
        wait_until(lambda: read_last_signed_round(a.state_directory))
        time.sleep(0.5)
        return group.start_node("b").exchange()

    assert [review.accepted for review in run_concurrently(a.exchange, start_late)] == [["b"], ["a"]]


def test_crashed_round_is_never_signed_again(group, monkeypatch):
    group.provision("ab")
    a, b = group.start_node("a", model := build_constant_model(0)), group.start_node("b")
    run_round(a, b)
    fill_parameters(model, 8)
    monkeypatch.setattr(a.guard, "review", lambda answers: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_round(b, a)
    a.close(linger=False)
    a = group.start_node("a")
    assert (a.guard.round, a.round) == (1, 2)
    assert [review.round for review in run_round(a, b)] == [3, 3]


@pytest.mark.slow
def test_close_waits_for_neighbour_to_finish_last_round(group, monkeypatch):
    group.provision("ab")
    a, b = group.start_node("a"), group.start_node("b")
    resume_event = threading.Event()
    monkeypatch.setattr(
        b.guard, "review", lambda answers: resume_event.wait(TEST_TIMEOUT) and PeerGuard.review(b.guard, answers)
    )
    with ThreadPoolExecutor() as pool:
        pool.submit(b.exchange)
        a.exchange()
        closing = pool.submit(a.close)
        try:
            with pytest.raises(TimeoutError):
                closing.result(0.5)
        finally:
            resume_event.set()
        closing.result(TEST_TIMEOUT)
    with pytest.raises(FedwardError, match="closed"):
        a.exchange()


def test_state_is_private_versioned_and_bound_to_one_node(group):
    group.provision("ab")
    a = group.start_node("a")
    a.save()
    file = a.state_directory / "state.safetensors"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (a.state_directory, file)] == [0o700, 0o600]
    with pytest.raises(FedwardError, match="another node is running"):
        group.start_node("a")
    a.close()
    for name, settings, expected_message in (
        ("b", {"state": a.state_directory}, "is the state of 'a'"),
        ("a", {"model": nn.Linear(2, 3)}, "another model"),
        ("a", {"defence": "multi-krum"}, "of the defence 'none'"),
    ):
        with pytest.raises(FedwardError, match=expected_message):
            group.start_node(name, **settings)
    saved = unpack_tree(read_tensors(file))
    assert saved["format"] == 1
    write_tensors(file, pack_tree(saved | {"format": 2}))
    with pytest.raises(FedwardError, match="later version"):
        group.start_node("a")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(FedwardError, match="cannot read"):
        group.start_node("a")
    (a.state_directory / "signed.json").write_text(json.dumps({"format": 1}))
    with pytest.raises(FedwardError, match="corrupt"):
        group.start_node("a")


def test_existing_directory_gets_owner_only_files(group):
    group.provision("ab")
    (directory := group.directory / "public").mkdir(0o755)
    run_round(group.start_node("a", state=directory), group.start_node("b"))
    paths = [directory / "state.safetensors", directory / "signed.json", *group.directory.glob("a@*")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600] * 3


@pytest.mark.parametrize("uses_new_directory", [False, True])
def test_rerun_with_same_group_name_signs_no_round_twice(group, uses_new_directory):
    """A witness could present the earlier run's signature as proof of two models in one round."""
    roster = group.provision("ab")
    a, b = group.start_node("a"), group.start_node("b")
    for _ in range(3):
        run_round(a, b)
    a.close(), b.close()
    if not uses_new_directory:
        shutil.rmtree(group.directory / roster.group)
    a = group.start_node("a", state=group.directory / "new" if uses_new_directory else None)
    with pytest.raises(FedwardError, match=r"has signed round 3 .* change `group`"):
        a.exchange()
    assert a.round == 0
    a.close()
    (group.directory / "roster.toml").write_text(roster.to_toml().replace(roster.group, "second-run"))
    assert [review.round for review in run_round(group.start_node("a"), group.start_node("b"))] == [1, 1]


def test_node_that_lost_its_state_rejoins_after_its_last_signed_round(group):
    group.provision("ab")
    a, b = group.start_node("a"), group.start_node("b")
    for _ in range(3):
        run_round(a, b)
    a.close()
    shutil.rmtree(a.state_directory)
    reviews = run_round(group.start_node("a"), b)
    assert [(review.round, review.accepted) for review in reviews] == [(4, ["b"]), (4, ["a"])]


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_failed_exchange_changes_neither_model_nor_guard(group, start_attacker, monkeypatch, error_type):
    group.provision("ax bx")
    model = build_classifier()
    model.head.bias.data += 1
    a, b = group.start_node("a", model, **ARGUS), group.start_node("b", build_classifier(), **ARGUS)
    weights, guard_state = deepcopy(model.state_dict()), a.guard.state_dict()
    monkeypatch.setattr("fedward.network.store.write_tensors", Mock(side_effect=error_type))
    with start_attacker(a=1, b=0):  # two signed models, so a completed round would evict `x`
        for node in (b, a):
            with pytest.raises(error_type):
                node.exchange()
    assert_same_state(a.guard.state_dict(), guard_state)
    with start_attacker(a=0), pytest.raises(error_type):  # accepted, so a completed round would change the model
        a.exchange()
    assert_same_state(model.state_dict(), weights)
    assert (a.state_directory / "verdicts.jsonl").read_text() == ""


def test_failed_construction_leaves_model_unchanged(group):
    roster = group.provision("ab")
    with group.start_node("a", build_constant_model(5)) as a:
        a.save()
    group.start_node("b")
    model = build_constant_model(1)
    with pytest.raises(FedwardError, match="cannot listen"):
        group.start_node("a", model, listen=str(roster.members["b"].address))
    assert get_constant(model) == 1


def test_invalid_arguments_raise_clear_errors(group):
    group.provision("ab")
    write_key(group.get_key_path("duplicate"), "a"), write_key(group.get_key_path("z"), "z")
    for name, settings, expected_message in (
        ("duplicate", {}, "lists another key for 'a'"),
        ("z", {}, "does not list"),
        ("absent", {}, "cannot read"),
        ("a", {"shared": ["wieght"]}, "did you mean 'weight'"),
        ("a", {"listen": "host:port"}, "expected an address"),
        ("a", {"state": group.get_key_path("b")}, "cannot store the node's state"),
    ):
        with pytest.raises(FedwardError, match=expected_message):
            group.start_node(name, **settings)
