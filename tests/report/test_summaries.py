"""The computations behind the charts and images."""

import base64
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, ImageColor
from sklearn.metrics import roc_auc_score

from fedward.core.heat_maps import MAX_HEAT_MAP_SIDE
from fedward.core.records import Verdict
from fedward.guard.log import serialize_verdict
from fedward.report.graph import compute_final_trust, compute_success_by_distance
from fedward.report.images import encode_heat_map
from fedward.report.roc import compute_roc
from fedward.report.verdict_summary import OUTCOMES, summarise_verdicts
from fedward.results.run_directory import RunDirectory

scores = st.lists(st.integers(-3, 3).map(float), min_size=1, max_size=12)


def decode_pixels(data_url):
    return np.array(Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))))


def make_record(round, accepted, client=0, judge=None, reason="", **fields):
    return {"round": round, "judge": judge, **serialize_verdict(Verdict(client, accepted, reason, **fields))}


def build_roc(poisoned, honest):
    return compute_roc([(True, score) for score in poisoned] + [(False, score) for score in honest])


@given(scores, scores)
def test_auroc_matches_scikit_learn(poisoned, honest):
    expected = roc_auc_score([1] * len(poisoned) + [0] * len(honest), poisoned + honest)
    assert build_roc(poisoned, honest).area == pytest.approx(expected)


def test_tpr_never_exceeds_requested_fpr():
    curve = build_roc([5, 3, 2, 0], [3, 1, 1, 1])
    assert [curve.get_tpr(fpr) for fpr in (0, 0.2, 0.25, 1)] == [0.25, 0.25, 0.75, 1]
    assert build_roc([], [1]) is None


@pytest.mark.filterwarnings("error")
@given(arrays(np.float32, array_shapes(min_dims=0, max_dims=4, min_side=0)))
def test_any_tensor_has_heat_map(perturbation):
    assert decode_pixels(encode_heat_map(perturbation)).shape[2] == 3


@pytest.mark.parametrize("channels_last", [False, True])
def test_single_pixel_survives_downsampling(channels_last):
    perturbation = np.zeros((3, 4 * MAX_HEAT_MAP_SIDE, 4 * MAX_HEAT_MAP_SIDE))
    perturbation[1, 1, 9], perturbation[2, -1, 0] = 0.1, -0.1
    image = decode_pixels(encode_heat_map(np.moveaxis(perturbation, 0, -1) if channels_last else perturbation))
    assert np.argwhere((image != 255).any(2)).tolist() == [[0, 2], [MAX_HEAT_MAP_SIDE - 1, 0]]
    assert (image[0, 2].argmax(), image[-1, 0].argmax()) == (0, 2)


def test_single_rejection_is_visible_among_thousands_of_rounds():
    [(*_, timeline)] = summarise_verdicts([make_record(round, round != 2500) for round in range(5000)], {})["clients"]
    is_red = (decode_pixels(timeline)[..., :3] == ImageColor.getrgb(OUTCOMES[None, False][1])).all(2)
    assert np.flatnonzero(is_red.any(0)).tolist() == [125]


def test_reasons_differing_in_numbers_and_names_are_grouped():
    reasons = ["'a' scored 0.5", "'b' scored -1e-05", "the reply lacks a key"]
    summary = summarise_verdicts([make_record(1, False, n, reason=reason) for n, reason in enumerate(reasons)], {})
    assert [len(group) for group in summary["reasons"]] == [2, 1]


def test_acceptance_by_another_reviewer_is_no_readmission():
    verdicts = [
        make_record(1, False, judge=1, evict=True),
        make_record(2, False, judge=1),
        make_record(2, True, judge=2),
    ]
    [eviction] = summarise_verdicts(verdicts, {})["evictions"]
    assert (eviction["round"], eviction["reviewer_count"], eviction["readmitted"]) == (1, 1, None)
    assert compute_final_trust(verdicts) == {(1, 0): "evicted", (2, 0): "trusted"}
    assert compute_final_trust([*verdicts, make_record(3, True, judge=1, evidence={"suspected": 1})])[1, 0].startswith(
        "suspected"
    )


def test_success_rate_by_distance_from_nearest_attacker(write_study):
    run = RunDirectory(write_study({"defence": "a"}, peers=True) / "runs/0")
    assert compute_success_by_distance(run.manifest, run.read_rounds()) == {1: 0.5, 2: 0.25, 3: 0.125}
    second_attacker = {"edges": [*run.manifest["edges"], [3, 4]], "attackers": [0, 4]}
    assert compute_success_by_distance(second_attacker, run.read_rounds()) == {1: (0.5 + 0.125) / 2, 2: 0.25}
