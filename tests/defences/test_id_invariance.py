"""No defence's verdicts or aggregate depend on client ids. Contrast has its own test."""

import pytest
import torch
from fixtures import add_noise, build_toy_model, make_toy_probes
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fedward import Guard, PeerGuard
from fedward.defences import DEFENCES, PEER_DEFENCES

pytestmark = pytest.mark.slow

SETTINGS = {
    "argus": {"steps": 1, "test_size": 8, "threshold": 0.1},
    "argus-local": {"steps": 1, "test_size": 8, "threshold": 0.1},
    "deepsight": {"samples": 8, "seeds": 1, "min_cluster_size": 2},
    "foolsgold": {"max_clients": 4},
    "indicator": {"ood_size": 16, "passes": 1},
    "mars": {"threshold": 0},
    "rflbat": {"max_clusters": 3},
}
CASES = [
    pytest.param(registry, name, id=f"{mode}-{name}")
    for mode, registry in (("server", DEFENCES), ("peer", PEER_DEFENCES))
    for name in registry.entries
    if name != "contrast"
]
MAX_CLIENTS = 9


def make_reply(state, variant):
    """Return one of several distinct replies. Variants 2k and 2k + 1 have the same norm in different coordinates."""
    if variant < 6:
        bias = state["9.bias"].clone()
        bias[variant % 2] += 2.0 ** (variant // 2) * (variant > 1)
        return state | {"9.bias": bias}
    return add_noise(state, variant, 0.002 * variant)


def run_rounds(registry, name, ids, rounds):
    """Return each round's verdicts, in the order of `ids`, and aggregate."""
    model = build_toy_model()
    model[9].bias.data.zero_()
    arguments = {"probes": make_toy_probes(24), "defence": registry.load(name)(**SETTINGS.get(name, {})), "seed": 0}
    if registry is DEFENCES:
        guard = Guard(model, **arguments)
    else:
        guard = PeerGuard(model, node="reviewer", neighbours={client: ["reviewer"] for client in ids}, **arguments)
    results = []
    for variants in rounds:
        sent = guard.broadcast(model.state_dict())
        replies = {client: make_reply(sent, variant) for client, variant in zip(ids, variants, strict=False)}
        if registry is DEFENCES:
            review = guard.review(replies)
        else:
            guard.inspect(sent, replies)
            review = guard.review()
        verdicts = [review.verdicts[client] for client in replies]
        results.append(([(v.accepted, v.evict, v.target, v.score) for v in verdicts], review.state))
    return results


@pytest.mark.parametrize(("registry", "name"), CASES)
@settings(max_examples=12, phases=[Phase.generate])  # shrinking a failure would take minutes
@given(
    ids=st.lists(st.integers() | st.text(max_size=3), min_size=MAX_CLIENTS, max_size=MAX_CLIENTS, unique=True),
    rounds=st.lists(st.lists(st.integers(0, 14), min_size=2, max_size=MAX_CLIENTS), min_size=2, max_size=2),
)
def test_results_do_not_depend_on_ids_and_equal_replies_get_equal_verdicts(registry, name, ids, rounds):
    expected = run_rounds(registry, name, range(MAX_CLIENTS), rounds)
    for (verdicts, state), (expected_verdicts, expected_state) in zip(
        run_rounds(registry, name, ids, rounds), expected, strict=True
    ):
        # An aggregate's rounding depends on the order of summation, and p2pcd scores against the last aggregate.
        torch.testing.assert_close(verdicts, expected_verdicts, rtol=1e-5, atol=0)
        torch.testing.assert_close(state, expected_state)
    # In later rounds, the senders of equal replies may have different histories.
    assert len(set(zip(rounds[0], expected[0][0], strict=True))) == len(set(rounds[0]))
