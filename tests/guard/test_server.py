import copy
import gc
import json
import math
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from fixtures import SHAPE, add_noise, assert_same_state, build_toy_model, make_toy_probes
from guard.stubs import (
    Reject,
    Slope,
    get_fill_value,
    make_constant_state,
    one_round,
    peer,
    review_constants,
    scores,
    server,
)
from torch import nn

from fedward import Defence, FedwardError, Guard, Verdict
from fedward.defences import Indicator
from fedward.guard.states import digest

QUICK_INDICATOR = Indicator(ood_size=16, passes=1)


def make_replies():
    return {"a": make_constant_state(0.1), "b": make_constant_state(0.3), "c": make_constant_state(0.8)}


class Shift(Defence):
    """Has a visible effect at each stage."""

    def prepare(self, round):
        return {key: value + 1 for key, value in round.reference.items()}

    def transform(self, round, accepted, weights):
        return accepted, {client: float(client != "c") for client in accepted}

    def repair(self, round, state):
        return {key: value + 10 for key, value in state.items()}


class First(Defence):
    def aggregate(self, round, accepted, weights):
        return next(iter(accepted.values()))


def test_result_is_the_mean_of_accepted_replies():
    review = review_constants(server(defence=Reject(clients=("c",))), make_replies())
    assert (review.round, review.accepted, review.rejected, review.note) == (1, ["a", "b"], ["c"], None)
    assert (get_fill_value(review.state), review.weights) == (0.2, {"a": 0.5, "b": 0.5})
    assert_same_state(review.replies["b"], make_constant_state(0.3))


def test_unchanged_replies_leave_the_model_unchanged():
    state = build_toy_model().state_dict()
    assert_same_state(one_round(server(), dict.fromkeys(range(7), state)).state, state)


@pytest.mark.parametrize(
    ("replies", "weights", "note"),
    [
        ({}, None, "nobody replied"),
        ({"c": make_constant_state(1)}, None, "accepted"),
        (make_replies(), dict.fromkeys("abc", 0), "accepted"),
    ],
)
def test_empty_round_returns_the_model_without_the_planted_task(replies, weights, note):
    review = one_round(server(defence=[QUICK_INDICATOR, Reject(clients=("c",))]), replies, weights=weights)
    assert_same_state(review.state, build_toy_model().state_dict())
    assert note in review.note
    assert (review.accepted, review.weights) == ([], {})


def test_chain_runs_each_stage_in_order():
    guard = server(defence=[Reject(clients=("a",)), Shift(), Shift()])
    assert guard.defence == "Reject+Shift+Shift"
    assert get_fill_value(guard.broadcast(make_constant_state(-1.5))) == 0.5
    review = guard.review(make_replies() | {"a": make_constant_state(0.2)})
    assert (get_fill_value(review.state), review.weights) == (20.3, {"b": 1})


def test_later_defence_receives_only_accepted_replies():
    guard = server(defence=[Reject(clients=("a",)), Reject(clients=("a", "b")), Slope()])
    review = review_constants(guard, make_replies())
    assert review.accepted == ["c"]
    assert scores(review)["c"] is not None


def test_nan_score_rejects():
    class NanScore(Defence):
        def decide(self, round, scores):
            return [Verdict("a", True, "not over the limit", math.nan)]

    assert review_constants(server(defence=NanScore()), make_replies()).rejected == ["a"]


def test_server_rate_does_not_extrapolate_buffers():
    assert (
        get_fill_value(
            one_round(server(server_rate=0.5), {"a": make_constant_state(0.2)}, make_constant_state(1)).state
        )
        == 0.6
    )
    state = one_round(server(server_rate=2), {"a": make_constant_state(0.25)}, make_constant_state(1)).state
    assert (state["9.bias"][0], state["1.running_var"][0]) == (-0.5, 0.25)


@pytest.mark.parametrize(
    ("reported_weights", "shares"),
    [
        ((10, 20, 20), (0.2, 0.4, 0.4)),
        ((np.int64(10), torch.tensor(20), 20.0), (0.2, 0.4, 0.4)),
        ((10, 10, 10**18), (0.25, 0.25, 0.5)),
        ((1e308, 1e308, 1e308), (1 / 3, 1 / 3, 1 / 3)),
    ],
)
def test_reported_weights_are_capped(reported_weights, shares):
    review = review_constants(server(), make_replies(), weights=dict(zip("abc", reported_weights, strict=True)))
    assert list(review.weights.values()) == pytest.approx(shares)
    assert get_fill_value(review.state) == pytest.approx(np.dot(shares, [0.1, 0.3, 0.8]))


@pytest.mark.parametrize("weight", [0, -1, math.nan, math.inf, 10**400, "7", None, [1, 2], torch.ones(2)])
def test_invalid_weight_rejects_only_its_reply(weight):
    review = review_constants(server(observe_only=True), make_replies(), weights={"a": 5, "b": 5, "c": weight})
    assert (review.rejected, get_fill_value(review.state)) == (["c"], 0.2)
    assert "weight of 'c'" in review.verdicts["c"].reason


def test_observe_only_gives_verdicts_and_plain_averaging():
    guard = server(defence=[Reject(clients=("c",)), Shift(), First()], observe_only=True)
    review = one_round(guard, make_replies(), make_constant_state(-1))
    assert (review.rejected, get_fill_value(review.state)) == (["c"], 0.4)


def test_eviction_lasts_until_readmission():
    guard = server(defence=Reject(clients=("c",), evict=True))
    review_constants(guard, make_replies())
    assert (guard.evicted, guard.pending) == ({"c": "strike 1"}, {})
    assert review_constants(guard, make_replies()).verdicts["c"].reason == "'c' is evicted: strike 1"
    guard.readmit("c")
    assert review_constants(guard, make_replies()).verdicts["c"].reason == "strike 1"


def test_an_eviction_can_wait_for_approval():
    guard = server(defence=Reject(clients=("b", "c"), evict=True), eviction="approve")
    review_constants(guard, make_replies())
    assert (guard.evicted, guard.pending) == ({}, {"b": "strike 1", "c": "strike 1"})
    assert review_constants(guard, make_replies()).verdicts["c"].reason == "strike 2"
    guard.evict("c")
    guard.readmit("b")
    assert (guard.evicted, guard.pending) == ({"c": "strike 1"}, {})


def test_aggregate_receives_accepted_replies_and_is_repaired():
    def optimiser(replies, shares):
        assert shares == {"a": 0.5, "b": 0.5}
        assert_same_state(replies["b"], make_constant_state(0.3))
        return {key: 2 * value for key, value in replies["b"].items()}

    assert (
        get_fill_value(
            one_round(server(defence=Shift()), make_replies(), make_constant_state(-1), aggregate=optimiser).state
        )
        == 10.6
    )


def test_nan_from_aggregate_never_reaches_the_model():
    review = one_round(
        server(probes=None),
        make_replies(),
        make_constant_state(0.5),
        aggregate=lambda replies, shares: make_constant_state(math.nan),
    )
    assert get_fill_value(review.state) == 0.5
    assert "NaN" in review.note


@pytest.mark.parametrize("returned", [None, {}, make_constant_state(1) | {"0.weight": torch.ones(1)}])
def test_invalid_result_of_aggregate_raises_and_keeps_the_round_open(returned):
    guard = server()
    with pytest.raises(FedwardError, match=r"aggregate=.*'0\.weight'"):
        review_constants(guard, make_replies(), aggregate=lambda replies, shares: returned)
    assert get_fill_value(guard.review(make_replies()).state) == 0.4


def test_log_has_each_verdict_with_its_digest(tmp_path):
    path = tmp_path / "new" / "log.jsonl"
    guard = server(defence=Reject(clients=(3,)), log=path)
    review_constants(guard, {np.int64(3): make_constant_state(0.1), "line\nbreak": None})
    path.write_text(path.read_text() + '{"cut sh')
    review_constants(guard, {3: make_constant_state(0.1)})
    first, second, _, third = path.read_text().splitlines()
    record = json.loads(first)
    assert record.pop("time").endswith("+00:00")
    assert record == {
        "format": 1, "defence": "Reject", "enforced": True, "judge": None, "round": 1, "client": 3,
        "accepted": False, "reason": "strike 1", "score": 0.9, "threshold": 0.5, "target": 2, "evict": False,
        "evidence": {}, "detector": None, "probes": [], "sha256": digest(make_constant_state(0.1)),
        "words": [], "direction": None, "forced_text": None, "nearest_probes": [], "share": 0,
    }  # fmt: skip
    assert (json.loads(second)["client"], json.loads(second)["sha256"]) == ("line\nbreak", None)
    assert json.loads(third)["round"] == 2


def test_unwritable_log_keeps_the_round_open(tmp_path):
    directory = tmp_path / "logs"
    guard = server(log=directory / "log")
    shutil.rmtree(directory)
    directory.touch()
    with pytest.raises(FedwardError, match="cannot write the log"):
        review_constants(guard, make_replies())
    directory.unlink()
    assert guard.review(make_replies()).round == 1


INVALID_CALLS = {
    "guard.broadcast": lambda: server().review(make_replies()),
    "before each": lambda: (review_constants(guard := server(), make_replies()), guard.review(make_replies())),
    "one state dict": lambda: one_round(server(), make_constant_state(1)),
    "as a dict from": lambda: one_round(server(), [make_constant_state(1)]),
    "a str or an int": lambda: one_round(server(), {(1, 2): make_constant_state(1)}),
    "same ids": lambda: one_round(server(), {1: make_constant_state(1)}, weights={"1": 5}),
    "weights as a dict": lambda: review_constants(server(), make_replies(), weights=[1, 2, 3]),
    "leave out aggregate=": lambda: review_constants(
        server(defence=First()), make_replies(), aggregate=lambda replies, shares: {}
    ),
    "model.state_dict": lambda: server().broadcast(build_toy_model()),
    "did you mean '9.bias'": lambda: server().broadcast({"9.bais": torch.ones(4)}),
    "has the shape": lambda: server().broadcast(build_toy_model(classes=5).state_dict()),
    "holds NaN": lambda: server().broadcast(make_constant_state(math.nan)),
    "none of the model's parameters": lambda: server().broadcast({"1.running_mean": torch.ones(4)}),
    "must be a torch.nn.Module": lambda: server(make_constant_state(1)),
    "no parameters": lambda: server(nn.Flatten()),
    "lazy": lambda: server(nn.LazyLinear(3)),
    "did you mean 'indicator'": lambda: server(defence="indicater"),
    "a Defence object": lambda: server(defence=[]),
    "probes= or input_shape=": lambda: server(probes=None, defence="indicator"),
    "fails on the inputs": lambda: server(probes=make_toy_probes()[0]),
    "probes must be a tensor": lambda: server(probes="images/"),
    "no NaN": lambda: server(probes=make_toy_probes() / 0),
    "same number of rows": lambda: server(probes=(torch.ones(2, 3), torch.ones(3, 3))),
    "each probe is": lambda: server(input_shape=(3, 8, 8)),
    "must be like": lambda: server(input_shape=8),
    "over the limit": lambda: server(probes=None, input_shape=(10**6, 10**6)),
    "low below high": lambda: server(input_range=(1, 0)),
    "input_range must be": lambda: server(input_range=255),
    "reply_format": lambda: server(reply_format="diff"),
    "server_rate": lambda: server(server_rate=0),
    "server_rate .* got '1'": lambda: server(server_rate="1"),
    "weight_cap": lambda: server(weight_cap=0.5),
    "weight_cap .* got None": lambda: server(weight_cap=None),
    "'approve'": lambda: server(eviction="manual"),
    "seed": lambda: server(seed=1.5),
    "is not evicted": lambda: server().readmit("a"),
}


@pytest.mark.parametrize(("message", "call"), INVALID_CALLS.items(), ids=INVALID_CALLS)
def test_invalid_argument_names_the_remedy(message, call):
    with pytest.raises(FedwardError, match=message):
        call()


def test_probes_may_have_any_byte_order():
    assert server(probes=make_toy_probes().numpy().astype(">f4")).task == "classification"


def test_shape_and_range_may_come_from_numpy():
    guard = server(probes=None, input_shape=tuple(np.array(SHAPE)), input_range=np.array([0, 1]), defence=Slope())
    plain = server(probes=None, input_shape=SHAPE, defence=Slope())
    assert scores(review_constants(guard, make_replies())) == scores(review_constants(plain, make_replies()))


def run_two_rounds(guard, model):
    outcome = []
    for _ in range(2):
        sent = guard.broadcast(model.state_dict())
        review = guard.review({client: add_noise(sent, client, 0.1) for client in range(3)})
        outcome.append((review.verdicts, digest(sent), digest(review.state)))
    return outcome


MODES = {"autocast": partial(torch.autocast, "cpu"), "no_grad": torch.no_grad, "inference": torch.inference_mode}


@pytest.mark.parametrize("built_inside", [False, True])
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_grad_mode_and_autocast_do_not_affect_results(mode, built_inside):
    chain = [Slope(), QUICK_INDICATOR]
    with mode() if built_inside else nullcontext():
        guard = server(model := build_toy_model(), defence=chain)
        guard.load_state_dict(guard.state_dict())
    with mode():
        outcome = run_two_rounds(guard, model)
    assert outcome == run_two_rounds(server(defence=chain), build_toy_model())


def test_executor_does_not_affect_results():
    with ThreadPoolExecutor(2) as executor:
        outcome = run_two_rounds(server(defence=Slope(), executor=executor), build_toy_model())
    assert outcome == run_two_rounds(server(defence=Slope()), build_toy_model())


def test_callers_tensors_and_random_state_are_unchanged(capfd):
    model, probes = nn.Sequential(nn.Dropout(), *build_toy_model()).train(), make_toy_probes()
    replies = {"a": add_noise(model.state_dict(), 0)}
    before = copy.deepcopy((model.state_dict(), replies["a"]))
    generators = torch.get_rng_state(), random.getstate()

    guard = Guard(model, probes=probes, defence=Indicator(ood_size=16, passes=1, threshold=1))
    sent = guard.broadcast(model.state_dict())
    for value in (*sent.values(), *guard.review(replies).state.values()):
        value.zero_()

    assert_same_state(model.state_dict(), before[0])
    assert_same_state(replies["a"], before[1])
    assert torch.equal(probes, make_toy_probes())
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]
    assert all(layer.training for layer in model.modules())
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert capfd.readouterr() == ("", "")


def test_clients_may_modify_the_broadcast_tensors():
    guard, state = server(server_rate=0.5), make_constant_state(1)
    for value in (*guard.broadcast(state).values(), *state.values()):
        value.zero_()
    assert get_fill_value(guard.review({"a": make_constant_state(0.5)}).state) == 0.75


def test_the_default_seed_is_not_shared_between_guards():
    assert scores(one_round(server(defence=Slope(), seed=None), {0: build_toy_model().state_dict()})) != scores(
        one_round(server(defence=Slope(), seed=None), {0: build_toy_model().state_dict()})
    )


@pytest.mark.slow
def test_memory_is_constant_over_200_rounds():
    def count_tensors():
        gc.collect()
        tensors = sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())
        return tensors, [len(guard.state_dict()) for guard in (server_guard, node)]

    model, probes = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)), torch.eye(4)
    server_guard = server(model, probes=probes, defence=Indicator(ood_size=8, passes=1))
    node = peer(0, {1: [0]}, model, probes=probes, defence=Slope())
    for round in range(200):
        sent = server_guard.broadcast(model.state_dict())
        server_guard.review({round: sent})
        node.inspect(model.state_dict(), {1: sent})
        node.review()
        if round == 5:
            early = count_tensors()
    tensors, saved = count_tensors()
    assert tensors <= early[0]
    assert saved == early[1]
