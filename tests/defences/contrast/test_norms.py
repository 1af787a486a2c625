"""No group of clients sets the clipping bound for everyone, and a boosted minority is clipped."""

import pytest
from defences.contrast.scenario import (
    build_guard,
    build_undetecting_defence,
    get_honest_replies,
    get_honest_reply,
    get_start,
    measure_norm,
    run_round,
    scale_reply,
)
from fixtures import add_noise

IDLE_REPLIES = {
    "copy": lambda state, index: state,
    "float16": lambda state, index: {key: value.half() for key, value in state.items()},
    "bfloat16": lambda state, index: {key: value.bfloat16() for key, value in state.items()},
    "offset": lambda state, index: {key: value + 1e-7 for key, value in state.items()},
    "noise": lambda state, index: add_noise(state, index, 2e-4),
    "tiny learning rate": lambda state, index: scale_reply(get_honest_reply(index), 1e-3),
}


def find_clipped(review):
    return [client for client, verdict in review.verdicts.items() if "clip_factor" in verdict.evidence]


@pytest.mark.parametrize("name", IDLE_REPLIES)
@pytest.mark.parametrize("honest_count", [1, 3, 5])
def test_idle_replies_do_not_lower_the_bound(name, honest_count):
    guard, idle = build_guard(build_undetecting_defence()), range(honest_count, 10)
    replies = get_honest_replies(honest_count) | {i: IDLE_REPLIES[name](get_start(), i) for i in idle}
    for _ in range(2):
        review = run_round(guard, replies)
        assert (find_clipped(review), review.rejected) == ([], [])
    boosted = run_round(guard, replies | {"boosted": scale_reply(get_honest_reply(9), 10)})
    assert find_clipped(boosted) + boosted.rejected == ["boosted"]


@pytest.mark.parametrize("factors", [(0.01, 1), (1, 0.01)])
@pytest.mark.parametrize("boost", [10, 100])
def test_bound_follows_a_step_in_the_learning_rate_at_once(factors, boost):
    guard = build_guard(build_undetecting_defence(min_reversal_ratio=float("inf")))
    for factor in (factors[0],) * 3 + (factors[1],):
        replies = {client: scale_reply(reply, factor) for client, reply in get_honest_replies(6).items()}
        review = run_round(guard, replies | {"boosted": scale_reply(get_honest_reply(6), boost * factor)})
        assert find_clipped(review) == ["boosted"]
    assert measure_norm(review.replies["boosted"]) == pytest.approx(4 * measure_norm(replies["honest0"]), rel=0.3)


def test_lone_boosted_reply_is_clipped_by_the_history():
    guard = build_guard(build_undetecting_defence())
    run_round(guard, get_honest_replies(4))
    assert find_clipped(run_round(guard, {"boosted": scale_reply(get_honest_reply(4), 20)})) == ["boosted"]
