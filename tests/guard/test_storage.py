import math

import numpy as np
import pytest
import safetensors.torch
import torch
from fixtures import add_noise, assert_same_state, build_toy_model
from guard.stubs import Reject, make_constant_state, one_round, peer, server
from hypothesis import given
from hypothesis import strategies as st

from fedward import FedwardError
from fedward.core.serialization import pack_tree, unpack_tree
from fedward.defences import Indicator

KEYS = st.integers() | st.text() | st.tuples(st.integers(), st.text())
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@pytest.mark.slow
@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=10))
def test_tree_survives_a_round_trip(tree):
    assert unpack_tree(pack_tree(tree)) == tree


def test_ids_keep_their_type_and_tensors_are_copied():
    tensor = torch.arange(6).view(2, 3).T
    packed = pack_tree({3: tensor, "3": [np.float32(0.5), np.True_, math.inf], (1, "a"): {"tensor": "0"}})
    tensor.zero_()
    tree = unpack_tree(safetensors.torch.load(safetensors.torch.save(packed)))
    assert tree.pop(3).tolist() == [[0, 3], [1, 4], [2, 5]]
    assert tree == {"3": [0.5, True, math.inf], (1, "a"): {"tensor": "0"}}


def test_unserializable_value_is_refused():
    with pytest.raises(FedwardError, match="cannot save a set"):
        pack_tree({"seen": {1}})


@pytest.mark.parametrize("mid_round", [False, True])
def test_restored_guard_gives_the_same_results(mid_round, tmp_path):
    chain = [Reject(clients=(0, "0")), Indicator(ood_size=16, passes=2)]
    first, second, state = (
        server(defence=chain, seed=None),
        server(defence=chain, seed=None),
        build_toy_model().state_dict(),
    )
    one_round(first, {0: state})
    first.evict(1)
    if not mid_round:
        first.save(tmp_path / "guard")
    sent = first.broadcast(state)
    if mid_round:
        first.save(tmp_path / "guard")
    assert safetensors.torch.load_file(tmp_path / "guard")
    second.load(tmp_path / "guard")
    if not mid_round:
        assert_same_state(second.broadcast(state), sent)
    replies = {client: add_noise(sent, seed) for seed, client in enumerate([0, "0", 1, 2])}
    expected, actual = first.review(replies), second.review(replies)
    assert (actual.round, actual.verdicts) == (2, expected.verdicts)
    assert [actual.verdicts[client].reason for client in (0, "0")] == ["strike 2", "strike 1"]
    assert_same_state(actual.state, expected.state)


def test_node_restored_in_mid_round_inspects_again():
    first, second = (peer(0, {1: [0]}, defence=Reject(clients=(1,))) for _ in range(2))
    first.inspect(make_constant_state(0.1), {1: make_constant_state(0.2)})
    first.review()
    first.inspect(make_constant_state(0.1), {1: make_constant_state(0.2)})
    second.load_state_dict(first.state_dict())
    with pytest.raises(FedwardError, match="inspect"):
        second.review()
    second.inspect(make_constant_state(0.1), {1: make_constant_state(0.2)})
    assert second.review().verdicts == first.review().verdicts


@pytest.mark.parametrize("old_mode", [None, 0o644, 0o600])
def test_state_file_is_owner_only(old_mode, tmp_path):
    path = tmp_path / "guard"
    if old_mode is not None:
        path.touch()
        path.chmod(old_mode)
    for guard in (server(), peer(0, {})):
        guard.save(path)
        assert path.stat().st_mode & 0o777 == 0o600


def test_memory_of_format_1_is_migrated():
    class Migrating(Reject):
        def migrate_memory(self, memory, state_format):
            return {0: memory["old key"]} if state_format == 1 else memory

    guard = server(defence=Migrating(clients=(0,)))
    guard.load_state_dict(pack_tree(unpack_tree(guard.state_dict()) | {"format": 1, "memory": [{"old key": 4}]}))
    assert unpack_tree(guard.state_dict())["format"] == 3
    assert one_round(guard, {0: build_toy_model().state_dict()}).verdicts[0].reason == "strike 5"


def test_path_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    server().save("~/guard")
    server().load("~/guard")
    assert [path.name for path in tmp_path.iterdir()] == ["guard"]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: build_toy_model().state_dict(), "not a state that Fedward saved"),
        (lambda: peer(0, {}).state_dict(), "not the state of a Guard"),
        (lambda: server(defence=Reject()).state_dict(), "of the defence 'Reject'"),
        (lambda: server(build_toy_model(classes=5)).state_dict(), "number of labels"),
        (lambda: pack_tree(unpack_tree(server().state_dict()) | {"format": 99}), "upgrade"),
    ],
)
def test_incompatible_state_is_refused_and_changes_nothing(state, message):
    guard = server()
    one_round(guard, {})
    with pytest.raises(FedwardError, match=message):
        guard.load_state_dict(state())
    assert guard.round == 1


def test_node_refuses_the_state_of_another_node():
    with pytest.raises(FedwardError, match="node 1"):
        peer(0, {}).load_state_dict(peer(1, {}).state_dict())


def test_pickled_truncated_and_missing_files_are_refused(tmp_path):
    torch.save(server().state_dict(), tmp_path / "pickle")
    (tmp_path / "truncated").write_bytes(safetensors.torch.save(server().state_dict())[:-5])
    for name in ("pickle", "truncated", "missing"):
        with pytest.raises(FedwardError, match=name):
            server().load(tmp_path / name)
