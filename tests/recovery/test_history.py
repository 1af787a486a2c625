"""The history directory: its size, its files, and which rounds led to the latest model."""

import stat

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from recovery.federation import build_guard, get_round, replay_rounds

import fedward.recovery.description
from fedward import FedwardError
from fedward.recovery.history import Entry, History, HistoryWriter, StoredReply


@pytest.fixture(autouse=True)
def skip_graph(monkeypatch):
    monkeypatch.setattr(fedward.recovery.description, "record_graph", lambda *arguments: ([], {}))


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def list_rounds(directory):
    return [entry.round for entry in History(directory).read_entries()]


def test_oldest_rounds_are_deleted_and_no_other_file_is(tmp_path):
    limit = 700_000  # the probes take 100 kB, and a round 160 kB
    replay_rounds(build_guard(history_directory=tmp_path, history_limit=limit), [1])
    others = [tmp_path / "model.safetensors", tmp_path / "round-000001" / "notes.txt"]
    for path in others:
        path.write_text("mine")
    guard = build_guard(history_directory=tmp_path, history_limit=limit)
    replay_rounds(guard, range(2, 8))
    assert sum(path.stat().st_size for path in list_files(tmp_path)) <= limit
    assert list_rounds(tmp_path) == [4, 5, 6]
    assert [path.read_text() for path in others] == ["mine", "mine"]
    with pytest.warns(UserWarning, match="before round 4 from the model: the history begins at round 4"):
        guard.evict("attacker")


def test_files_are_private_and_not_named_after_clients(tmp_path):
    ids = ["../escape", "/etc/x", "a\0b", "\ud800", "x" * 5000, 3, "3"]
    guard, (start, replies) = build_guard(history_directory=tmp_path / "history"), get_round(1)
    guard.broadcast(start)
    with guard.start_review() as round_review:
        for client in ids:
            round_review.add_reply(client, replies["a"])
        round_review.finish()
    assert {reply.client for reply in History(tmp_path / "history").read_entries()[0].replies} == set(ids)
    assert len(list_files(tmp_path)) == len(list_files(tmp_path / "history")) == len(ids) + 4
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_failed_review_and_rollback_leave_the_lineage(tmp_path):
    guard = build_guard(history_directory=tmp_path / "history", log=(log := tmp_path / "log"))
    first = replay_rounds(guard, [1]).state
    guard.broadcast(first)
    log.unlink()
    log.mkdir()
    with pytest.raises(FedwardError, match="cannot write the log"):
        guard.review(get_round(2)[1])
    log.rmdir()
    guard.review(get_round(2)[1])
    assert list_rounds(tmp_path / "history") == [1, 2]
    guard.broadcast(first)
    guard.review({"a": get_round(2)[1]["a"]})
    assert list_rounds(tmp_path / "history") == [1, 3]


def test_another_run_in_the_same_directory_is_not_an_ancestor(tmp_path):
    replay_rounds(build_guard(history_directory=tmp_path), [1, 2])
    replay_rounds(build_guard(history_directory=tmp_path), [5])
    assert list_rounds(tmp_path) == [1]
    assert len(list(tmp_path.glob("round-*/round.json"))) == 3


def test_unusable_directory_or_limit_is_refused(tmp_path):
    (tmp_path / "round-000001").mkdir()
    with pytest.raises(FedwardError, match="holds round-000001 but is not a history"):
        build_guard(history_directory=tmp_path)
    with pytest.raises(FedwardError, match="history_limit must be"):
        build_guard(history_limit="1GB")
    with pytest.raises(FedwardError, match="history_limit is 1,000 bytes"):
        replay_rounds(build_guard(history_directory=tmp_path / "new", history_limit=1000), [1])


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=5), st.integers(2000, 9000))
def test_directory_never_exceeds_its_limit(tmp_path_factory, reply_counts, limit):
    directory, state = tmp_path_factory.mktemp("history"), {"weight": torch.zeros(100)}
    writer = HistoryWriter(directory, limit)
    for number, count in enumerate(reply_counts, 1):
        replies = [StoredReply(client=index, share=1.0, first_round=1) for index in range(count)]
        entry = Entry(round=number, start=str(number), result=str(number + 1), replies=replies)
        assert writer.append_entry(entry, state, state, [state] * count) == (number in list_rounds(directory))
        assert sum(path.stat().st_size for path in list_files(directory)) <= limit
