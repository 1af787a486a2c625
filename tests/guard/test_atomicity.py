"""Every guard call completes or changes nothing."""

import itertools
import json
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from fixtures import add_noise
from guard.stubs import Reject, one_round, peer, server
from torch import nn

import fedward.guard.base
from fedward import FedwardError
from fedward.guard.states import digest

MODEL, PROBES = nn.Linear(4, 2), torch.eye(4)
STATE = MODEL.state_dict()
REPLIES = {client: add_noise(STATE, client) for client in (1, 2)}
# The modules that change a guard's state or its log.
TRACED_FILES = {str(Path(fedward.guard.base.__file__).with_name(f"{n}.py")) for n in ("base", "server", "peer", "log")}


class Counting(Reject):
    """Changes nested memory at every stage."""

    def prepare(self, round):
        round.memory.setdefault("calls", [[]])[0].append("prepare")
        return round.reference

    def scorer(self, round):
        round.memory.setdefault("calls", [[]])[0].append("scorer")

    def repair(self, round, state):
        round.memory["calls"][0].append("repair")
        return state


def call_with_interrupt(call, line_count):
    """Raise KeyboardInterrupt after `line_count` traced lines. Return whether `call` ended before that."""
    counter = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(counter) == line_count:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename in TRACED_FILES else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(previous)
    return next(counter) <= line_count


def list_server_calls(log):
    guard = server(MODEL, probes=PROBES, defence=Counting(clients=(2,), evict=True), log=log)
    saved = guard.state_dict()
    return guard, [
        lambda: guard.broadcast(STATE),
        lambda: guard.review(REPLIES),
        lambda: guard.readmit(2),
        lambda: guard.evict(1),
        lambda: guard.load_state_dict(saved),
    ]


def list_peer_calls(log):
    guard = peer(0, {1: [0], 2: [0]}, MODEL, probes=PROBES, defence=Counting(clients=(2,), evict=True), log=log)
    return guard, [lambda: guard.broadcast(STATE), lambda: guard.inspect(STATE, REPLIES), guard.review]


def read_progress(guard, log):
    return digest(guard.state_dict()), [json.loads(line) | {"time": None} for line in log.read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("list_calls", [list_server_calls, list_peer_calls])
def test_interrupt_at_any_line_changes_nothing_and_a_retry_gives_the_same_result(list_calls, tmp_path):
    log, expected_log = tmp_path / "actual", tmp_path / "expected"
    (guard, calls), (expected_guard, expected_calls) = list_calls(log), list_calls(expected_log)
    for call, expected_call in zip(calls, expected_calls, strict=True):
        before = read_progress(guard, log)
        for line_count in itertools.count():
            if call_with_interrupt(call, line_count):
                break
            assert read_progress(guard, log) == before
        assert line_count > 1
        expected_call()
        assert read_progress(guard, log) == read_progress(expected_guard, expected_log)


def test_unwritable_log_counts_no_reply_twice(tmp_path):
    guard = server(MODEL, probes=PROBES, defence=Reject(clients=(2,), evict=True), log=(log := tmp_path / "log"))
    guard.broadcast(STATE)
    round_review = guard.start_review()
    round_review.add_reply(2, REPLIES[2])
    log.unlink()
    log.mkdir()
    with pytest.raises(FedwardError, match="cannot write the log"):
        round_review.finish()
    assert (guard.round, guard.evicted) == (0, {})
    log.rmdir()
    assert round_review.finish().verdicts[2].reason == "strike 1"


@pytest.mark.parametrize("eviction", ["automatic", "approve"])
def test_new_ids_neither_grow_a_full_eviction_table_nor_flush_it(eviction, monkeypatch):
    monkeypatch.setattr(fedward.guard.base, "MAX_EVICTIONS", 3)
    guard = server(MODEL, probes=PROBES, defence=Reject(clients=tuple(range(20)), evict=True), eviction=eviction)
    one_round(guard, {19: STATE}, STATE)
    assert one_round(guard, dict.fromkeys(range(19), STATE), STATE).accepted == []
    table = guard.evicted | guard.pending
    assert (len(table), 19 in table) == (3, True)
    guard.evict("by the operator")
    assert "by the operator" in guard.evicted
