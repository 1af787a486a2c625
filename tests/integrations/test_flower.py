import inspect
import io
import json
import logging
import math
import re
import stat
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from fixtures import SHAPE, add_noise, assert_same_state, build_toy_model, make_toy_probes
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from hypothesis import given
from hypothesis import strategies as st
from integrations.grids import LocalGrid, build_content, read_state, reply_with_error
from torch import nn

from fedward import Defence, FedwardError, Guard, Verdict
from fedward.core.seeding import seed_global_rng
from fedward.defences import DEFENCES, Indicator, NormClip
from fedward.integrations.flower import GuardedStrategy
from fedward.integrations.metrics import align_metrics

ATTACKER = 2**64 - 1  # node ids are unsigned 64-bit numbers
KEY = "9.bias"
TRAIN_ONLY = {"fraction_evaluate": 0.0, "min_train_nodes": 1, "min_available_nodes": 1}
NON_PRIVATE = {
    "Bulyan": {},
    "FedAdagrad": {"eta": 0.01},
    "FedAdam": {"eta": 0.01},
    "FedAvg": {},
    "FedAvgM": {"server_momentum": 0.9},
    "FedMedian": {},
    "FedProx": {"proximal_mu": 0.1},
    "FedTrimmedAvg": {"beta": 0.3},
    "FedYogi": {},
    "Krum": {},
    "MultiKrum": {"num_nodes_to_select": 2},
    "QFedAvg": {"client_learning_rate": 0.1},
}
PRIVATE = {
    f"DifferentialPrivacy{side}Side{kind}Clipping": options
    for side in ("Client", "Server")
    for kind, options in (("Fixed", {"clipping_norm": 0.1}), ("Adaptive", {"clip_norm_lr": 1e-12}))
}
TREES = ["FedXgbBagging", "FedXgbCyclic"]


class RejectOneNode(Defence):
    """Rejects one node from some round on, and shifts one tensor as its repair."""

    node: int = ATTACKER
    since: int = 1
    evict: bool = False
    shift: float = 0.0

    def decide(self, round, scores):
        if self.node in scores and round.number >= self.since:
            yield Verdict(self.node, False, "it is banned", 9.0, 1.0, 3, self.evict)

    def repair(self, round, state):
        return {**state, KEY: state[KEY] + self.shift}


class IndicatorWithoutVerdicts(Indicator):
    def decide(self, round, scores):
        return ()


class Spy(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        self.seen = {reply.metadata.src_node_id: reply for reply in replies}
        return super().aggregate_train(server_round, replies)


def build_strategy(name, noise=0.0):
    if name in NON_PRIVATE:
        return getattr(flower, name)(**NON_PRIVATE[name], **TRAIN_ONLY)
    return getattr(flower, name)(
        build_strategy("FedAvg"), noise_multiplier=noise, num_sampled_clients=5, **PRIVATE[name]
    )


def simulate_training(state, seed, size):
    """Flower's own average turns BatchNorm's counter into a float, which must not draw noise."""
    return state | add_noise({key: value for key, value in state.items() if value.ndim}, seed, size)


def build_honest_node(seed, metrics=None, size=0.01):
    return lambda message: build_content(simulate_training(read_state(message), seed, size), metrics)


def reply_unchanged(message):
    return build_content(read_state(message))


def build_nodes(count=4):
    return {i: build_honest_node(i, {"num-examples": 10 + i}) for i in range(2, 2 + count)}


def run_rounds(strategy, clients, rounds=1, start=None, **options):
    """Guards the strategy if there are options for a guard."""
    model = build_toy_model()
    if options:
        strategy = GuardedStrategy(strategy, model, input_shape=SHAPE, seed=0, **options)
    result = strategy.start(LocalGrid(clients), start or ArrayRecord(model.state_dict()), rounds)
    state, metrics = result.arrays.to_torch_state_dict(), result.train_metrics_clientapp.get(rounds)
    return SimpleNamespace(state=state, metrics=metrics, result=result, strategy=strategy)


def assert_close(first, second):
    for key in first:
        if first[key].ndim:
            torch.testing.assert_close(first[key].float(), second[key].float(), rtol=0, atol=1e-5, msg=key)


@pytest.fixture(autouse=True)
def _disable_garbage_collection(monkeypatch):
    """Some strategies collect garbage after each reply, which takes long once torch is imported."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def test_every_flower_strategy_is_covered():
    assert {*NON_PRIVATE, *PRIVATE, *TREES} == set(flower.__all__) - {"Result", "Strategy"}


@pytest.mark.parametrize("name", [*NON_PRIVATE, *PRIVATE])
def test_result_equals_unguarded_run_without_rejected_nodes(name):
    faulty_nodes = {
        ATTACKER: build_honest_node(9, {"train_loss": 50.0}, size=0.1),
        7: reply_with_error,
        8: lambda message: RecordDict(),
    }
    guarded = run_rounds(
        build_strategy(name), build_nodes() | faulty_nodes, 3, defence=RejectOneNode(), waive_privacy_guarantee=True
    )
    # Bare, QFedAvg fails on BatchNorm's integer counter.
    floats = ArrayRecord({key: value.float() for key, value in build_toy_model().state_dict().items()})
    assert_close(guarded.state, run_rounds(build_strategy(name), build_nodes(), 3, floats).state)
    assert not guarded.state[KEY].equal(build_toy_model().state_dict()[KEY])
    assert {k: v.dtype for k, v in guarded.state.items()} == {
        k: v.dtype for k, v in build_toy_model().state_dict().items()
    }
    assert guarded.metrics["train_loss"] == pytest.approx(1)
    assert guarded.metrics["fedward-rejected-nodes"] == [8, ATTACKER]


@pytest.mark.parametrize("name", [*NON_PRIVATE, *PRIVATE])
def test_repair_persists_across_rounds(name):
    clients = dict.fromkeys(range(2, 6), reply_unchanged)
    guarded = run_rounds(
        build_strategy(name), clients, 3, defence=RejectOneNode(shift=1.0), waive_privacy_guarantee=True
    )
    torch.testing.assert_close(guarded.state[KEY], build_toy_model().state_dict()[KEY] + 3, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", [*NON_PRIVATE, *PRIVATE])
def test_zero_update_does_not_end_run(name):
    guarded = run_rounds(
        build_strategy(name), build_nodes() | {9: reply_unchanged}, defence="none", waive_privacy_guarantee=True
    )
    assert (guarded.metrics["fedward-accepted"], guarded.metrics["fedward-updated"]) == (5, 1)


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", "QFedAvg"])
@pytest.mark.slow
def test_indicator_task_is_not_counted_as_client_update(name):
    sent = []
    clients = {2: lambda message: sent.append(read_state(message)) or reply_unchanged(message)}
    guarded = run_rounds(build_strategy(name), clients, 2, defence=IndicatorWithoutVerdicts(passes=1, ood_size=32))
    assert guarded.metrics["fedward-accepted"] == 1
    assert not sent[1][KEY].allclose(sent[0][KEY], atol=1e-4)
    assert_close(guarded.state, sent[1])


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", "FedYogi"])
def test_eviction_clears_momentum(name):
    def changes_in_second_round(evict):
        clients = {2: reply_unchanged, ATTACKER: build_honest_node(0)}
        first, second = (
            run_rounds(build_strategy(name), clients, n, defence=RejectOneNode(since=2, evict=evict)).state
            for n in (1, 2)
        )
        return not first[KEY].allclose(second[KEY], atol=1e-6)

    assert changes_in_second_round(evict=False)
    assert not changes_in_second_round(evict=True)


def test_adam_cannot_make_variance_negative():
    def halve_variance(message):
        state = add_noise(read_state(message), 0)
        return build_content(state | {"1.running_var": read_state(message)["1.running_var"] / 2})

    assert run_rounds(flower.FedAdam(eta=2, **TRAIN_ONLY), {2: halve_variance}).state["1.running_var"].min() < 0
    guarded = run_rounds(flower.FedAdam(eta=2, **TRAIN_ONLY), {2: halve_variance}, defence="none")
    assert (guarded.state["1.running_var"].tolist(), guarded.metrics["fedward-updated"]) == ([1] * 4, 1)


def test_strategy_receives_clipped_replies_and_capped_weights():
    clients = {
        2: build_honest_node(2),
        3: build_honest_node(3),
        4: build_honest_node(4),
        5: build_honest_node(5),
        6: build_honest_node(6, {"num-examples": 10**9}, 0.2),
    }
    spy = Spy(**TRAIN_ONLY)
    run_rounds(spy, clients | {ATTACKER: build_honest_node(7)}, defence=[RejectOneNode(), NormClip(bound=0.5)])
    assert [reply.content["metrics"]["num-examples"] for reply in spy.seen.values()] == [*[10] * 4, pytest.approx(30)]
    seen = read_state(spy.seen[6])
    steps = [(seen[key] - weight).flatten() for key, weight in build_toy_model().named_parameters()]
    assert torch.cat(steps).norm().item() == pytest.approx(0.5)


@pytest.mark.parametrize("usual_weight", [1, 100])
def test_weight_whose_share_underflows_does_not_end_run(usual_weight):
    def build_node(seed, weight):
        train = build_honest_node(seed, {"num-examples": weight})
        evaluation = RecordDict({"metrics": MetricRecord({"num-examples": weight, "accuracy": float(seed == 9)})})
        return lambda message: train(message) if message.metadata.message_type == "train" else evaluation

    usual = {node: build_node(node, usual_weight) for node in (2, 3, 4)}
    run = run_rounds(flower.FedAvg(), usual | {9: build_node(9, 5e-324)}, defence="none")
    assert_close(run.state, run_rounds(flower.FedAvg(), usual, defence="none").state)
    assert run.result.evaluate_metrics_clientapp[1]["accuracy"] == pytest.approx(0)


@pytest.mark.parametrize("reported_weight", [1e308, 5e-324])
def test_extreme_weights_from_majority_give_average(reported_weight):
    def compute_state(weight):
        return run_rounds(
            build_strategy("FedAvg"),
            {i: build_honest_node(i, {"num-examples": weight}) for i in (2, 3, 4)},
            defence="none",
        ).state

    assert_close(compute_state(reported_weight), compute_state(1))


@pytest.mark.parametrize(("reported", "clamped"), [(1e300, 3.0), (0.0, 1 / 3)])
def test_reported_loss_cannot_dominate_qfedavg(reported, clamped):
    def compute_state(loss):
        return run_rounds(
            build_strategy("QFedAvg"), build_nodes() | {9: build_honest_node(9, {"train_loss": loss})}, defence="none"
        ).state

    assert_close(compute_state(reported), compute_state(clamped))
    assert not compute_state(clamped)[KEY].allclose(compute_state(1.0)[KEY], atol=1e-5)


@pytest.mark.parametrize("name", PRIVATE)
def test_privacy_noise_is_calibrated_to_accepted_replies(name, monkeypatch):
    deviations = []
    monkeypatch.setattr(
        np.random, "normal", lambda mean, std, size=None: deviations.append((size, std)) or np.zeros(size or ())
    )
    inner = build_strategy(name, noise=0.01)
    run_rounds(
        inner, build_nodes(2) | {ATTACKER: reply_unchanged}, defence=RejectOneNode(), waive_privacy_guarantee=True
    )
    (deviation,) = {std for size, std in deviations if size}  # adaptive clipping also draws one scalar for its count
    assert deviation == pytest.approx(inner.noise_multiplier * 0.1 / 2)
    assert inner.num_sampled_clients == 5


def build_node_with_array(array):
    def reply(message):
        content = reply_unchanged(message)
        content["arrays"][KEY] = array
        return content

    return reply


def encode_array(array):
    np.save(stream := io.BytesIO(), array, allow_pickle=True)
    return stream.getvalue()


MALFORMED = {
    "0 ArrayRecords": lambda m: RecordDict({"metrics": reply_unchanged(m)["metrics"]}),
    "2 ArrayRecords": lambda m: RecordDict({**reply_unchanged(m), "more": reply_unchanged(m)["arrays"]}),
    "2 MetricRecords": lambda m: RecordDict({**reply_unchanged(m), "more": reply_unchanged(m)["metrics"]}),
    "weight of 9": lambda m: RecordDict({"arrays": reply_unchanged(m)["arrays"]}),
    "positive number": build_honest_node(0, {"num-examples": [10]}),
    "not a positive": build_honest_node(0, {"num-examples": -46}),
    "is not a pos": build_honest_node(0, {"num-examples": math.nan}),
    "were broadcast": lambda m: build_content(read_state(m) | {"more": torch.ones(1)}),
    "lacks the key": lambda m: build_content({KEY: read_state(m)[KEY]}),
    "NaN": build_node_with_array(Array(torch.full((4,), math.nan))),
    "the shape (1,)": build_node_with_array(Array("float32", (4,), "numpy.ndarray", encode_array(np.ones(1, "f")))),
    "not a tensor": build_node_with_array(Array(np.array(list("abcd")))),
    "cannot be read (ValueError": build_node_with_array(
        Array("float32", (4,), "numpy.ndarray", encode_array(np.array([{}] * 4)))
    ),
    "cannot be read (EOFError": build_node_with_array(Array("float32", (4,), "numpy.ndarray", b"")),
    "cannot be read (TypeError": build_node_with_array(Array("float32", (4,), "other", b"")),
}


@pytest.mark.parametrize("reason", MALFORMED)
def test_malformed_reply_is_rejected(reason, tmp_path):
    guarded = run_rounds(
        build_strategy("FedAvg"), build_nodes() | {9: MALFORMED[reason]}, defence="none", log=tmp_path / "log"
    )
    assert_same_state(guarded.state, run_rounds(build_strategy("FedAvg"), build_nodes(), defence="none").state)
    last = json.loads((tmp_path / "log").read_text().splitlines()[-1])
    assert (last["client"], last["accepted"]) == (9, False)
    assert reason in last["reason"]


@pytest.mark.parametrize(
    ("name", "metrics"),
    [
        ("QFedAvg", {"train_loss": -1.0}),
        ("QFedAvg", {"train_loss": [1.0]}),
        ("DifferentialPrivacyClientSideAdaptiveClipping", {"norm_bit": 7}),
    ],
)
def test_reply_without_required_metric_is_rejected(name, metrics):
    guarded = run_rounds(
        build_strategy(name),
        build_nodes() | {9: build_honest_node(9, metrics)},
        defence="none",
        waive_privacy_guarantee=True,
    )
    assert (guarded.metrics["fedward-rejected-nodes"], guarded.metrics["fedward-updated"]) == ([9], 1)


@pytest.mark.parametrize("name", ["FedAvgM", "Krum"])
def test_record_names_key_order_and_extra_metrics_are_normalised(name):
    def reply_in_other_form(message):
        state = {
            f"module.{key}": value.double() for key, value in reversed(read_state(honest_message(message)).items())
        }
        metrics = MetricRecord({"num-examples": 12, "train_loss": math.nan, "own": 1, "fedward-rejected": 5})
        return RecordDict({"metrics": ArrayRecord(state), "m": metrics, "arrays": ConfigRecord({"note": "hi"})})

    def honest_message(message):
        return SimpleNamespace(content=build_honest_node(2)(message))

    guarded = run_rounds(build_strategy(name), build_nodes() | {2: reply_in_other_form}, defence="none")
    assert_same_state(guarded.state, run_rounds(build_strategy(name), build_nodes(), defence="none").state)
    assert (guarded.metrics["train_loss"], guarded.metrics["fedward-rejected"]) == (pytest.approx(1), 0)
    assert "own" not in guarded.metrics


numbers = st.floats() | st.integers(-(2**63), 2**64 - 1)
values = numbers | st.lists(st.floats(), max_size=2) | st.lists(st.integers(0, 2**64 - 1), max_size=2)


@given(st.lists(st.dictionaries(st.sampled_from("abn"), values), min_size=1, max_size=5))
def test_flower_aggregates_any_aligned_metrics(reported_metrics):
    records = align_metrics([MetricRecord(metrics) for metrics in reported_metrics], [1.0] * len(reported_metrics))
    contents = [RecordDict({"m": MetricRecord(record | {"n": 1.0})}) for record in records]
    flower.strategy_utils.validate_message_reply_consistency(contents, "n", check_arrayrecord=False)
    assert not any(np.isnan(v).any() for v in flower.strategy_utils.aggregate_metricrecords(contents, "n").values())


def test_missing_metric_is_replaced_by_weighted_mean():
    records = align_metrics([MetricRecord({"a": 1}), MetricRecord({"a": 5}), MetricRecord()], [3, 1, 9])
    assert records == [{"a": 1}, {"a": 5}, {"a": 2}]


@pytest.mark.parametrize("clients", [{ATTACKER: build_honest_node(0)}, {2: reply_with_error}, {2: MALFORMED["NaN"]}])
@pytest.mark.slow
def test_round_without_accepted_reply_keeps_model(clients):
    guarded = run_rounds(
        build_strategy("FedAdam"), clients, 2, defence=[RejectOneNode(), Indicator(passes=1, ood_size=32)]
    )
    assert_same_state(guarded.state, build_toy_model().state_dict())
    assert (guarded.metrics["fedward-accepted"], guarded.metrics["fedward-updated"]) == (0, 0)


def test_empty_strategy_result_keeps_model(caplog):
    guarded = run_rounds(
        build_strategy("Bulyan"), build_nodes(2) | {ATTACKER: reply_unchanged}, defence=RejectOneNode()
    )
    assert_same_state(guarded.state, build_toy_model().state_dict())
    assert "the strategy gave no result" in caplog.text


def test_verdicts_are_in_metrics_and_log(caplog):
    with caplog.at_level(logging.INFO, "flwr"):
        guarded = run_rounds(
            build_strategy("FedAvg"),
            build_nodes() | {ATTACKER: reply_unchanged, 7: reply_with_error},
            defence=RejectOneNode(evict=True),
        )
    assert {key.removeprefix("fedward-"): value for key, value in guarded.metrics.items() if "fedward" in key} == {
        **{"accepted": 4, "rejected": 1, "errors": 1, "evicted": 1, "updated": 1},
        **{"rejected-nodes": [ATTACKER], "targets": [3], "scored-nodes": [ATTACKER], "scores": [9.0]},
        **{"clipped-nodes": [], "clip-factors": []},
    }
    assert MetricRecord.inflate(guarded.metrics.deflate()) == guarded.metrics
    assert f"rejected node {ATTACKER}: it is banned" in caplog.text
    assert "out of memory\\nINFO" in caplog.text


def test_observe_only_matches_unguarded_run(caplog):
    clients = build_nodes() | {ATTACKER: build_honest_node(9)}
    guarded = run_rounds(
        build_strategy("FedAvgM"), clients, 2, defence=RejectOneNode(evict=True, shift=1.0), observe_only=True
    )
    assert_close(guarded.state, run_rounds(build_strategy("FedAvgM"), clients, 2).state)
    assert f"would reject node {ATTACKER}" in caplog.text


def test_evaluation_skips_invalid_replies_and_rejected_nodes():
    def build_node(metrics):
        evaluated = RecordDict({"metrics": MetricRecord(metrics)}) if metrics else RecordDict()
        return lambda message: reply_unchanged(message) if message.metadata.message_type == "train" else evaluated

    clients = {
        2: build_node({"num-examples": 1, "accuracy": 0.2}),
        3: build_node({"num-examples": 3, "accuracy": 0.6, "own": [1]}),
        4: build_node({"num-examples": 2, "accuracy": math.inf}),
        5: build_node({"num-examples": -6, "accuracy": 1.0}),
        6: build_node(None),
        7: reply_with_error,
        ATTACKER: build_node({"num-examples": 100, "accuracy": 1.0}),
    }
    result = run_rounds(flower.FedAvg(), clients, defence=RejectOneNode()).result
    assert dict(result.evaluate_metrics_clientapp[1]) == {"accuracy": pytest.approx(0.5)}
    assert (
        run_rounds(
            flower.FedAvg(), {6: build_node(None), 7: reply_with_error}, defence="none"
        ).result.evaluate_metrics_clientapp
        == {}
    )


def test_array_list_matches_named_arrays():
    start = ArrayRecord([value.numpy() for value in build_toy_model().state_dict().values()])
    listed = run_rounds(build_strategy("FedAvg"), build_nodes(), start=start, defence="norm-clip").state
    named = run_rounds(build_strategy("FedAvg"), build_nodes(), defence="norm-clip").state
    assert_same_state(listed, {str(index): value for index, value in enumerate(named.values())})


@pytest.mark.parametrize("defence", sorted(DEFENCES.entries.keys() - {"indicator", "deepsight"}))
@pytest.mark.slow
def test_fedavg_result_matches_standalone_guard(defence):
    model, options = build_toy_model(), {"probes": make_toy_probes(), "defence": defence, "seed": 0}
    result = GuardedStrategy(build_strategy("FedProx"), model, **options).start(
        LocalGrid(build_nodes(7)), ArrayRecord(model.state_dict()), 1
    )
    guard = Guard(model, **options)
    sent = guard.broadcast(model.state_dict())
    review = guard.review({i: add_noise(sent, i) for i in build_nodes(7)}, weights={i: 10 + i for i in build_nodes(7)})
    assert_close(result.arrays.to_torch_state_dict(), review.state)
    assert result.train_metrics_clientapp[1]["train_loss"] == pytest.approx(1)


def test_restart_restores_evictions(tmp_path):
    options = {"state_file": tmp_path / "guard.safetensors"}
    run_rounds(
        build_strategy("FedAvg"),
        build_nodes() | {ATTACKER: reply_unchanged},
        2,
        defence=RejectOneNode(evict=True),
        **options,
    )
    restarted = run_rounds(
        build_strategy("FedAvg"),
        build_nodes() | {ATTACKER: reply_unchanged},
        defence=RejectOneNode(since=99),
        **options,
    )
    assert restarted.strategy.guard.round == 3
    assert "is evicted" in restarted.strategy.verdicts[ATTACKER].reason


def test_unrelated_state_file_is_not_overwritten(tmp_path):
    (file := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FedwardError, match=r"notes\.txt"):
        run_rounds(build_strategy("FedAvg"), build_nodes(), defence="none", state_file=file)
    assert file.read_text() == "mine"


def test_state_file_is_owner_only(tmp_path):
    run_rounds(build_strategy("FedAvg"), build_nodes(), defence="none", state_file=tmp_path / "state")
    assert stat.S_IMODE((tmp_path / "state").stat().st_mode) == 0o600


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", "DifferentialPrivacyServerSideFixedClipping"])
def test_retry_of_failed_round_equals_one_successful_round(name, error_type, tmp_path, monkeypatch):
    def run_two_rounds(directory, failure_count):
        model, grid = build_toy_model(), LocalGrid(build_nodes() | {ATTACKER: build_honest_node(9)})
        options = {"state_file": directory / "state", "log": directory / "log", "waive_privacy_guarantee": True}
        defence = RejectOneNode(since=2, evict=True)
        strategy = GuardedStrategy(build_strategy(name), model, input_shape=SHAPE, defence=defence, seed=0, **options)
        arrays = ArrayRecord(model.state_dict())
        for round in (1, 2):
            replies = grid.pull_messages(
                grid.push_messages(strategy.configure_train(round, arrays, ConfigRecord(), grid))
            )
            for _ in range(failure_count):
                with monkeypatch.context() as patch:
                    patch.setattr(Guard, "save", Mock(side_effect=error_type))
                    with pytest.raises(error_type):
                        strategy.aggregate_train(round, replies)
                assert (strategy.guard.round, strategy.guard.evicted) == (round - 1, {})
            arrays, _ = strategy.aggregate_train(round, replies)
        assert len((directory / "log").read_text().splitlines()) == 10
        return arrays.to_torch_state_dict()

    assert_same_state(run_two_rounds(tmp_path / "retried", 2), run_two_rounds(tmp_path / "direct", 0))


@pytest.mark.parametrize("name", ["FedAvg", "FedAdam", "FedMedian"])
def test_deltas_give_same_result_as_states_and_are_rejected_as_states(name):
    def build_delta_node(node):
        def reply_with_delta(message):
            content, broadcast = node(message), read_state(message)
            state = content["arrays"].to_torch_state_dict()
            return build_content({key: state[key] - broadcast[key] for key in state}, dict(content["metrics"]))

        return reply_with_delta

    clients = {node_id: build_delta_node(node) for node_id, node in build_nodes().items()}
    expected = run_rounds(build_strategy(name), build_nodes(), 2, defence="none").state
    assert_close(run_rounds(build_strategy(name), clients, 2, defence="none", reply_format="delta").state, expected)
    mistaken = run_rounds(build_strategy(name), clients, defence="none")
    assert_same_state(mistaken.state, build_toy_model().state_dict())
    assert "reply_format='delta'" in mistaken.strategy.verdicts[2].reason


def test_clipping_is_reported_in_metrics_and_log(caplog):
    def reply_with_norm_two(message):
        return build_content(read_state(message) | {KEY: read_state(message)[KEY] + 1})

    with caplog.at_level(logging.INFO, "flwr"):
        clients = {2: reply_unchanged, 3: reply_with_norm_two}
        metrics = run_rounds(build_strategy("FedAvg"), clients, defence=NormClip(bound=0.5)).metrics
    assert (metrics["fedward-clipped-nodes"], metrics["fedward-clip-factors"]) == ([3], [pytest.approx(0.25)])
    assert re.search("clipped node 3: .*0.25", caplog.text)


def test_inflated_weight_cannot_dominate_evaluation():
    def build_node(weight, accuracy):
        evaluation = RecordDict({"metrics": MetricRecord({"num-examples": weight, "accuracy": accuracy})})
        return lambda message: reply_unchanged(message) if message.metadata.message_type == "train" else evaluation

    clients = {node: build_node(10, 0.0) for node in range(2, 9)} | {9: build_node(10**9, 1.0)}
    result = run_rounds(flower.FedAvg(), clients, defence="none").result
    assert result.evaluate_metrics_clientapp[1]["accuracy"] == pytest.approx(0.3)


@pytest.mark.slow
def test_wrapper_does_not_copy_all_replies_into_memory():
    """Flower's arrays are bytes and NumPy buffers, both of which tracemalloc counts."""
    model, grid = nn.Linear(2**15, 4), LocalGrid(dict.fromkeys(range(2, 42)))
    strategy = GuardedStrategy(build_strategy("FedAvg"), model, input_shape=(2**15,), defence="none")
    messages = strategy.configure_train(1, ArrayRecord(model.state_dict()), ConfigRecord(), grid)
    replies = [Message(reply_unchanged(message), reply_to=message) for message in messages]
    tracemalloc.start()
    try:
        _, metrics = strategy.aggregate_train(1, replies)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert metrics["fedward-accepted"] == 40
    assert peak_bytes < 10 * model.weight.nbytes


def test_custom_strategy_can_read_serialised_bytes_of_replies():
    spy = Spy(**TRAIN_ONLY)
    run_rounds(spy, {2: reply_unchanged}, defence="none")
    assert spy.seen[2].content["arrays"][KEY].data == Array(build_toy_model().state_dict()[KEY]).data


class PersonalisedFedAvg(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return super().configure_train(server_round, ArrayRecord(build_toy_model(1).state_dict()), config, grid)


def build_strategy_with_accountant():
    private = build_strategy("DifferentialPrivacyServerSideFixedClipping")
    private.accountant = object()
    return private


def build_legacy_strategy():
    from flwr.server.strategy import FedAvg

    return FedAvg()


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        *((getattr(flower, name), {}, "trains trees") for name in TREES),
        *((lambda name=name: build_strategy(name), {}, "waive_privacy_guarantee") for name in PRIVATE),
        (build_strategy_with_accountant, {"waive_privacy_guarantee": True}, "epsilon"),
        (build_legacy_strategy, {}, "older flwr.server.strategy"),
        (lambda: flower.FedAvg, {}, r"such as FedAvg\(\)"),
        (flower.FedAdam, {"defence": "norm-clip+median"}, "own aggregation rule"),
        (flower.FedMedian, {"defence": "foolsgold"}, "ignores weights"),
        (flower.FedAvg, {"server_rate": 0.5}, "server_learning_rate"),
        (lambda: GuardedStrategy(flower.FedAvg(), build_toy_model(), defence="none"), {}, "guarded already"),
        (PersonalisedFedAvg, {}, "only ArrayRecord"),
    ],
)
def test_unsupported_configuration_raises(strategy, options, message):
    with pytest.raises(FedwardError, match=message):
        run_rounds(strategy(), build_nodes(), **{"defence": "none", **options})


GUIDE = (Path(__file__).parents[2] / "docs/flower.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_documented_app_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with seed_global_rng("guide"):
        exec(re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1], names := {})
    names["app"](LocalGrid(build_nodes() | {9: MALFORMED["2 ArrayRecords"]}), Context(1, 1, {}, RecordDict(), {}))
    assert re.search(r"rejected: \[.*9\]", capsys.readouterr().out)
    names["model"].load_state_dict(torch.load("model.pt"))


def test_docs_name_every_argument_and_metric():
    metrics = run_rounds(build_strategy("FedAvg"), build_nodes(), defence="none").metrics
    names = {*inspect.signature(GuardedStrategy).parameters, *metrics} - {"options", "train_loss", "norm_bit"}
    assert [name for name in names if f"`{name}`" not in GUIDE] == []
