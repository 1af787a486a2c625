"""The guard and node states that release 0.1.0 saved load completely, and the next round continues from them."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from released import scenario
from released.scenario import DATA_DIRECTORY, SAVED_ROUND, STATEFUL_CASES, TARGET_LABEL

from fedward.core.serialization import unpack_tree
from fedward.network import Node
from fedward.network.founding import write_group

PINS = scenario.read_pins()
NEXT_ROUND = SAVED_ROUND + 1


def collect_values(tree):
    """Return the floats and tensors of a nested state, so that two formats of it can be compared."""
    if isinstance(tree, dict | list):
        return set().union(*map(collect_values, tree.values() if isinstance(tree, dict) else tree))
    if isinstance(tree, torch.Tensor):
        return {tuple(tree.flatten().tolist())}
    return {tree} if isinstance(tree, float) else set()


def load_guard(name, case, **arguments):
    guard = scenario.build_guard(case, **arguments)
    guard.load(DATA_DIRECTORY / "states" / f"{name}.safetensors")
    return guard


def assert_state_is_complete(guard, name):
    stored = collect_values(unpack_tree(scenario.read_tensors(f"states/{name}")))
    assert stored <= collect_values(unpack_tree(guard.state_dict()))
    assert guard.round == SAVED_ROUND


@pytest.mark.parametrize("case", STATEFUL_CASES)
def test_state_loads_completely(case):
    for name, guard in scenario.load_guards(case).items():
        assert_state_is_complete(guard, name)


@pytest.mark.parametrize("case", [case for case in STATEFUL_CASES if "contrast" not in case])
def test_next_round_matches_uninterrupted_release(case):
    review = scenario.run_round(case, scenario.load_guards(case), NEXT_ROUND)
    assert scenario.get_decisions(review) == PINS[case]["decisions"][SAVED_ROUND]
    expected = scenario.read_tensors("aggregates")[case]
    torch.testing.assert_close(scenario.flatten_state(review.state), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["peer-argus", "peer-contrast", "server-contrast"])
def test_suspect_is_rejected_even_with_honest_reply(case):
    suspect = "trudy" if case.startswith("server") else "mallory"
    guard, states = next(iter(scenario.load_guards(case).values())), scenario.read_states(case, NEXT_ROUND)
    if case.startswith("server"):
        guard.broadcast(states["start"])
        review = guard.review({"dee": states["dee"], suspect: states["eve"]})
    else:
        guard.inspect(states["ann"], {"dee": states["dee"], suspect: states["eve"]})
        review = guard.review([])
    assert (review.round, review.rejected) == (NEXT_ROUND, [suspect])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["server-contrast", "server-contrast-mid-round"])
def test_contrast_keeps_eviction_and_evicts_suspect(name):
    guard, states = load_guard(name, "server-contrast"), scenario.read_states("server-contrast", NEXT_ROUND)
    assert_state_is_complete(guard, name)
    assert list(guard.evicted) == ["mallory"]
    if not name.endswith("mid-round"):
        guard.broadcast(states["start"])
    review = scenario.review_replies(guard, states)
    assert (review.round, review.rejected) == (NEXT_ROUND, ["mallory", "trudy"])
    assert review.verdicts["trudy"].target == TARGET_LABEL
    assert list(guard.evicted) == ["mallory", "trudy"]


def test_indicator_reviews_broadcast_of_release():
    guard = load_guard("server-indicator-mid-round", "server-indicator")
    assert_state_is_complete(guard, "server-indicator-mid-round")
    review = scenario.review_replies(guard, scenario.read_states("server-indicator", NEXT_ROUND))
    assert scenario.get_scores(review) == pytest.approx(PINS["server-indicator"]["scores"][SAVED_ROUND])


def test_pending_eviction_can_be_approved():
    guard = load_guard("pending-eviction", "server-contrast", **scenario.CONTRAST_VARIANTS["pending-eviction"])
    assert (list(guard.pending), guard.evicted) == (["mallory"], {})
    guard.evict("mallory")
    assert f"label {TARGET_LABEL}" in guard.evicted["mallory"]


@pytest.mark.slow
def test_data_free_state_continues():
    guard = load_guard("data-free", "server-contrast", **scenario.CONTRAST_VARIANTS["data-free"])
    assert_state_is_complete(guard, "data-free")
    review = scenario.run_round("server-contrast", {"server-contrast": guard}, NEXT_ROUND)
    assert review.round == NEXT_ROUND
    assert review.accepted[:5] == ["ann", "bob", "cy", "dee", "eve"]


@pytest.mark.slow
def test_networked_nodes_resume(tmp_path):
    shutil.copytree(DATA_DIRECTORY / "nodes", tmp_path / "nodes")
    # A node's state belongs to the group's name and not to a key, so the test data needs no private key.
    group = unpack_tree(scenario.read_tensors("nodes/ann/state"))["group"]
    write_group(tmp_path, scenario.NODES)
    roster = tmp_path / "roster.toml"
    roster.write_text(re.sub(r"group-[0-9a-f]{8}", group, roster.read_text()))

    def resume_node(name):
        model, paths = scenario.build_model(), {"key": tmp_path / f"{name}.key", "state": tmp_path / "nodes" / name}
        with Node(model, roster=roster, **paths, **scenario.get_node_arguments()) as node:
            assert torch.equal(scenario.flatten_state(model.state_dict()), scenario.read_tensors("node-models")[name])
            assert (node.round, node.memory["momentum"].tolist()) == (SAVED_ROUND, [0, 1, 2])
            return node.exchange()

    with ThreadPoolExecutor(len(scenario.NODES)) as pool:
        reviews = list(pool.map(resume_node, scenario.NODES))
    assert [(review.round, len(review.verdicts)) for review in reviews] == [(NEXT_ROUND, 2)] * 3
    assert "'cy' is evicted" in reviews[0].verdicts["cy"].reason
    assert len((tmp_path / "nodes/ann/verdicts.jsonl").read_text().splitlines()) == 2 * NEXT_ROUND
