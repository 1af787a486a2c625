"""Replies as they arrive, as differences and as lists of arrays."""

import gc
import os
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from fixtures import add_noise, assert_same_state, build_toy_model
from guard.stubs import Slope, one_round, peer, server

from fedward import FedwardError
from fedward.defences import NormClip

STATE = build_toy_model().state_dict()
REPLIES = {client: add_noise(STATE, index, 0.01 * (1 + index)) for index, client in enumerate(["b", 3, "a"])}
WEIGHTS = {"b": 1, 3: 2, "a": 2}


class EagerSlope(Slope):
    scores_on_arrival = True


def start_review(guard, **options):
    guard.broadcast(STATE)
    return guard.start_review(**options)


def list_open_files(directory):
    return [path for path in Path("/proc/self/fd").iterdir() if os.path.realpath(path).startswith(str(directory))]


@pytest.mark.parametrize("defence", [[Slope(), NormClip()], EagerSlope(), "median", "multi-krum"], ids=str)
def test_streaming_gives_the_result_of_review(defence):
    replies = REPLIES | {"invalid": None}
    expected = one_round(server(defence=defence), replies, weights=WEIGHTS)
    round_review = start_review(server(defence=defence))
    for client, reply in reversed(replies.items()):
        reused = reply and {key: value.clone() for key, value in reply.items()}
        round_review.add_reply(client, reused, weight=WEIGHTS.get(client))
        for value in (reused or {}).values():
            value.zero_()
    actual = round_review.finish()
    assert (actual.verdicts, actual.weights) == (expected.verdicts, expected.weights)
    assert_same_state(actual.state, expected.state)
    for client, reply in expected.replies.items():
        assert_same_state(pickle.loads(pickle.dumps(actual.replies[client])), reply)


def test_a_defence_that_declares_it_scores_in_add_reply():
    scored = []

    class Recorder(EagerSlope):
        def scorer(self, round):
            return lambda client, reply: scored.append(client) or 0.5

    round_review = start_review(server(defence=Recorder()))
    round_review.add_reply("a", STATE)
    assert scored == ["a"]
    assert (round_review.finish().verdicts["a"].score, scored) == (0.5, ["a"])


def test_no_tensor_of_a_streamed_reply_is_retained():
    round_review = start_review(server(defence=NormClip(bound=0.01)))
    reply = add_noise(STATE, 0)
    storage = weakref.ref(reply["5.weight"].untyped_storage())
    round_review.add_reply("a", reply)
    del reply
    gc.collect()
    assert storage() is None
    clipped = round_review.finish().replies["a"]
    loaded = weakref.ref(clipped["5.weight"])
    assert loaded() is None


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs procfs")
@pytest.mark.parametrize("finished", [False, True])
def test_the_spool_is_private_unnamed_and_released(finished, tmp_path):
    with start_review(server(), spool_directory=tmp_path) as round_review:
        round_review.add_reply("a", STATE)
        (descriptor,) = list_open_files(tmp_path)
        assert (descriptor.stat().st_mode & 0o777, list(tmp_path.iterdir())) == (0o600, [])
        if finished:
            assert round_review.finish().accepted == ["a"]
    assert list_open_files(tmp_path) == []


def test_misuse_of_a_streamed_review_raises_and_changes_nothing(tmp_path):
    round_review = start_review(guard := server())
    with pytest.raises(FedwardError, match="spool_directory="):
        guard.start_review(spool_directory=tmp_path / "missing")
    round_review.add_reply("a", REPLIES["a"])
    with pytest.raises(FedwardError, match="already replied"):
        round_review.add_reply("a", STATE)
    with pytest.raises(FedwardError, match="aggregate="):
        round_review.finish(aggregate=lambda replies, shares: {})
    assert_same_state(round_review.finish().state, REPLIES["a"])
    stale = start_review(guard)
    guard.broadcast(STATE)
    for closed in (round_review, stale):
        with pytest.raises(FedwardError, match="start_review"):
            closed.add_reply("b", STATE)


def test_a_reply_without_a_weight_is_rejected_if_others_have_one():
    round_review = start_review(server())
    round_review.add_reply("a", STATE, weight=5)
    round_review.add_reply("b", STATE)
    assert round_review.finish().rejected == ["b"]


def test_deltas_give_the_result_of_whole_states():
    deltas = {client: {key: reply[key] - STATE[key] for key in STATE} for client, reply in REPLIES.items()}
    review = one_round(server(reply_format="delta"), deltas)
    torch.testing.assert_close(review.state, one_round(server(), REPLIES).state)
    torch.testing.assert_close(dict(review.replies["a"]), REPLIES["a"])


def test_a_list_of_arrays_is_a_reply():
    lists = {client: [value.numpy() for value in reply.values()] for client, reply in REPLIES.items()}
    lists["a"] = [value.numpy() for value in REPLIES["a"].values() if value.is_floating_point()]
    review = one_round(server(), lists | {"short": lists["b"][:3]})
    assert_same_state(review.state, one_round(server(), REPLIES).state)
    assert "list of 3 arrays, but 13 were broadcast" in review.verdicts["short"].reason
    node = peer(0, {"b": [0]})
    node.inspect(STATE, {"b": lists["b"]})
    assert_same_state(node.review().replies["b"], REPLIES["b"])


def test_a_verdict_reports_its_clipping():
    replies = {step: STATE | {"9.bias": STATE["9.bias"] + step} for step in (1, 4)}
    verdicts = one_round(server(defence=NormClip(bound=2)), replies).verdicts
    assert "clip_factor" not in verdicts[1].evidence
    assert verdicts[4].evidence["clip_factor"] == pytest.approx(0.25)
    assert "clipped by a factor of 0.25, to the norm 2" in verdicts[4].reason
