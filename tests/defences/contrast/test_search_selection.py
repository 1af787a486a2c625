"""Which replies get a trigger search."""

import pytest
import torch
from defences.contrast.scenario import (
    build_defence,
    build_guard,
    get_honest_replies,
    get_poisoned_reply,
    run_round,
    scale_reply,
)

from fedward.defences.contrast import server
from fedward.defences.contrast.detectors import DETECTORS

pytestmark = pytest.mark.slow

ENERGY_AND_PATCH = [detector for detector in DETECTORS if detector.name in ("energy", "patch")]
NO_SAMPLE = {"search_flops": 0, "min_search_rate": 0}
NO_SUSPECT = {"search_scores": (99, 99), "outlier_z_score": 99}


def get_searched_clients(review):
    return {client for client, verdict in review.verdicts.items() if "patch_score" in verdict.evidence}


def build_selecting_guard(seed=0, **changes):
    return build_guard(build_defence(ENERGY_AND_PATCH, **changes), seed)


def test_small_model_is_searched_in_full_until_label_energy_has_a_history():
    guard, replies = build_selecting_guard(**NO_SAMPLE, **NO_SUSPECT), get_honest_replies(8)
    assert get_searched_clients(run_round(guard, replies)) == set(replies)
    assert get_searched_clients(run_round(guard, replies)) == set()


def test_large_model_is_searched_where_label_energy_points():
    guard = build_selecting_guard(**NO_SAMPLE, large_model_flops=1)
    review = run_round(guard, get_honest_replies(8) | {"attacker": get_poisoned_reply()})
    assert get_searched_clients(review) == {"attacker"}
    assert review.rejected == ["attacker"]


def test_replies_too_few_for_label_energy_are_searched():
    guard = build_selecting_guard(**NO_SAMPLE, large_model_flops=1)
    review = run_round(guard, get_honest_replies(1) | {"attacker": get_poisoned_reply()})
    assert get_searched_clients(review) == {"honest0", "attacker"}


def test_round_of_attackers_is_searched_although_label_energy_subtracts_their_common_rise():
    guard = build_selecting_guard(**NO_SAMPLE, large_model_flops=1, norm_shift_ratio=99, boosted_norm=99)
    run_round(guard, get_honest_replies(8))
    replies = {index: get_poisoned_reply(index) for index in range(3)}
    assert get_searched_clients(run_round(guard, replies)) == set(replies)


def test_boosted_reply_is_searched():
    guard, replies = build_selecting_guard(**NO_SAMPLE, **NO_SUSPECT, large_model_flops=1), get_honest_replies(6)
    assert get_searched_clients(run_round(guard, replies | {"boosted": scale_reply(replies["honest0"], 6)})) == {
        "boosted"
    }


def test_sample_follows_the_seed_and_not_the_ids():
    replies = get_honest_replies(12)

    def sample_clients(seed, rename):
        guard = build_selecting_guard(seed, **NO_SUSPECT, search_flops=0, min_search_rate=0.4, large_model_flops=1)
        return set(map(rename, get_searched_clients(run_round(guard, {rename(c): r for c, r in replies.items()}))))

    sample = sample_clients(0, str)
    assert set() < sample < set(replies)
    assert sample_clients(0, lambda client: client[::-1]) == sample != sample_clients(1, str)


def test_consistency_gets_the_change_that_its_own_forward_pass_would_give(monkeypatch):
    compared_clients = []

    def compare_changes(round, context, replies, known_changes):
        for client in known_changes.keys() & replies.keys():
            torch.testing.assert_close(
                known_changes[client], context.measure_change(replies[client]), atol=1e-5, rtol=0
            )
            compared_clients.append(client)
        return {}

    monkeypatch.setattr(server, "check_consistency", compare_changes)
    replies = get_honest_replies(6)
    run_round(
        build_guard(build_defence(ENERGY_AND_PATCH[:1])), replies | {"clipped": scale_reply(replies["honest0"], 6)}
    )
    assert len(compared_clients) >= 5
    assert "clipped" not in compared_clients


def test_more_replies_are_searched_once_a_trigger_is_known():
    options = NO_SAMPLE | {"large_model_flops": 1, "search_scores": (99, 99), "known_trigger_search_margin": 199}
    guard, replies = build_selecting_guard(**options), get_honest_replies(6)
    assert get_searched_clients(run_round(guard, replies)) == set()
    guard._memories[0]["triggers"] = [("patch", 0, torch.ones(1, 14, 14), torch.ones(1, 14, 14), ())]
    assert get_searched_clients(run_round(guard, replies)) == set(replies)
