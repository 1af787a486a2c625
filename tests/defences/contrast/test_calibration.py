"""Contrast's calibration, on statistics with a known distribution."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedward.defences.contrast.calibration import Calibrator, NullDistribution
from fedward.defences.contrast.config import PEER_CONFIG, SERVER_CONFIG
from fedward.defences.contrast.detectors.absolute import AbsolutePatchDetector
from fedward.defences.contrast.detectors.energy import LabelEnergyDetector
from fedward.defences.contrast.detectors.patch import PatchDetector
from fedward.defences.contrast.triggers import Detection, TriggerCandidate


def build_calibrator(log_statistics, rate=0.005):
    return Calibrator([PatchDetector()], [{"patch": value} for value in log_statistics], SERVER_CONFIG, rate)


def is_rejected(calibrator, log_statistic):
    return calibrator.assess_detections({"patch": Detection(math.exp(log_statistic), 0)}).score > calibrator.threshold


@pytest.mark.parametrize("rate", [0.005, 0.05])
@pytest.mark.parametrize(("location", "scale"), [(0.0, 0.4), (1.0, 0.5)])
def test_false_positive_rate_matches_the_setting(rate, location, scale):
    rng, rates = np.random.default_rng(0), []
    for _ in range(100):
        samples = rng.normal(location, scale, 150)
        null = NullDistribution.fit(PatchDetector.prior, samples, SERVER_CONFIG)
        limit = null.location + null.scale * build_calibrator(samples, rate).threshold
        rates.append((rng.normal(location, scale, 2000) > limit).mean())
    assert rate / 2 < np.mean(rates) < 2 * rate


def test_poisoned_majority_does_not_shift_the_null_distribution():
    rng = np.random.default_rng(0)
    samples = np.concatenate([rng.normal(0.5, 0.4, 40), rng.normal(3, 0.2, 80)])
    null = NullDistribution.fit(PatchDetector.prior, samples, SERVER_CONFIG)
    assert null.location == pytest.approx(0.5, abs=0.15)
    assert null.scale == pytest.approx(0.4, abs=0.1)


@given(st.lists(st.floats(-4, 20), max_size=40))
def test_no_history_hides_a_lift_of_100(log_statistics):
    assert is_rejected(build_calibrator(log_statistics, 0.005 / 3), math.log(100))


def assess_z_scores(z_scores, labels, config=SERVER_CONFIG):
    """Return the assessment, with no history, of detections that have these z-scores. `z_scores` is by detector."""
    trigger = TriggerCandidate("patch", 0, torch.ones(1), torch.ones(1))
    detections = {
        detector.name: Detection(
            detector.prior.median * math.exp(z_score * detector.prior.scale * 1.5**0.5),
            label,
            None if detector is LabelEnergyDetector else trigger,
        )
        for (detector, z_score), label in zip(z_scores.items(), labels, strict=True)
    }
    return Calibrator([detector() for detector in z_scores], [], config, 0.005).assess_detections(detections)


@pytest.mark.parametrize(("patch_score", "patch_label", "name"), [(4, 1, "patch"), (4, 2, "energy"), (2, 1, "energy")])
def test_strong_trigger_for_the_same_label_explains_the_verdict(patch_score, patch_label, name):
    assessment = assess_z_scores({LabelEnergyDetector: 6, PatchDetector: patch_score}, [1, patch_label])
    assert (assessment.score, assessment.detector.name) == (pytest.approx(6), name)


def test_absolute_score_is_scaled_only_where_label_energy_selects_the_searches():
    z_scores = {LabelEnergyDetector: 0, AbsolutePatchDetector: 4.2}
    assert assess_z_scores(z_scores, [1, 1]).score == pytest.approx(3)
    assert assess_z_scores(z_scores, [1, 1], PEER_CONFIG).score == pytest.approx(4.2)
    assert assess_z_scores({AbsolutePatchDetector: 4.2}, [1]).score == pytest.approx(4.2)
