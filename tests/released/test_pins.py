"""On stored replies, each defence decides as release 0.1.0 did. All but contrast also give its scores and aggregate."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from released import scenario
from released.scenario import CASES, FIRST_POISONED_ROUND, ROUND_COUNT, TARGET_LABEL

from fedward.defences import Contrast
from fedward.defences.contrast import history
from fedward.defences.contrast.detectors import DETECTORS
from fedward.defences.contrast.detectors.base import TriggerDetector
from fedward.defences.contrast.peer import PeerContrast

PINS = scenario.read_pins()
CONTRAST_CASES = ["server-contrast", "peer-contrast"]
OTHER_CASES = [case for case in CASES if case not in CONTRAST_CASES]

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4  # allows for another processor's rounding


@cache
def compute_reviews(case):
    guards = scenario.build_guards(case)
    return [scenario.run_round(case, guards, round_number) for round_number in range(1, ROUND_COUNT + 1)]


def assert_scores_match(reviews, expected_scores, tolerance):
    for review, expected in zip(reviews, expected_scores, strict=True):
        # A score that the release did not give is free to appear.
        scores = {key: score for key, score in expected.items() if score is not None}
        actual = scenario.get_scores(review)
        assert {key: actual[key] for key in scores} == pytest.approx(scores, rel=tolerance, abs=tolerance)


def assert_aggregate_matches(review, case, tolerance):
    expected = scenario.read_tensors("aggregates")[case]
    torch.testing.assert_close(scenario.flatten_state(review.state), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", OTHER_CASES)
def test_decisions_match_release(case):
    assert list(map(scenario.get_decisions, compute_reviews(case))) == PINS[case]["decisions"]


@pytest.mark.parametrize("case", [case for case in OTHER_CASES if any(PINS[case]["scores"][0].values())])
def test_scores_match_release(case):
    assert_scores_match(compute_reviews(case), PINS[case]["scores"], TOLERANCE)


@pytest.mark.parametrize("case", OTHER_CASES)
def test_aggregate_matches_release(case):
    assert_aggregate_matches(compute_reviews(case)[-1], case, TOLERANCE / 10)


@pytest.mark.parametrize("case", CONTRAST_CASES)
def test_contrast_rejections_and_targets_match_release(case):
    evicted = set()
    for review, expected in zip(compute_reviews(case), PINS[case]["decisions"], strict=True):
        poisoned = [client for client in review.verdicts if review.round >= FIRST_POISONED_ROUND.get(client, 99)]
        assert review.rejected == expected["rejected"] == poisoned
        assert {review.verdicts[client].target for client in poisoned if client not in evicted} <= {TARGET_LABEL}
        evicted |= {client for client, verdict in review.verdicts.items() if verdict.evict}
    assert evicted == {client for expected in PINS[case]["decisions"] for client in expected["evict"]}


@pytest.mark.parametrize("case", CONTRAST_CASES)
def test_trigger_inversion_alone_decides_as_release(case, monkeypatch):
    """This covers the round of each eviction. The search has changed since, so its scores are not pinned."""
    # The release had no label energy, eviction margin or lowered weights, and removed a contribution only on eviction.
    for defence in (Contrast, PeerContrast):
        monkeypatch.setattr(defence, "config", replace(defence.config, certainty_margin=0))
    monkeypatch.setattr(Contrast, "detectors", [each for each in DETECTORS if isinstance(each, TriggerDetector)])
    monkeypatch.setattr(history, "reduce_weight", lambda verdict, *_: verdict)
    monkeypatch.setattr(history.DetectionHistory, "list_suspects", lambda *_: [])
    reviews = compute_reviews.__wrapped__(case)
    assert list(map(scenario.get_decisions, reviews)) == PINS[case]["decisions"]
    if case.startswith("server"):
        assert reviews[-1].removals == ("the replies of 'trudy' since round 1 are removed",)
