"""Each mechanism of contrast changes an outcome: every test also runs with the mechanism switched off."""

import math
from itertools import pairwise

import pytest
import torch
from defences.contrast.scenario import (
    TARGET_LABEL,
    add_blend,
    add_patch,
    build_defence,
    build_guard,
    get_honest_replies,
    get_honest_reply,
    get_poisoned_reply,
    get_start,
    measure_accuracy,
    measure_attack_success,
    run_round,
    train_state,
)
from fixtures import add_noise
from torch import nn

from fedward import Guard
from fedward.core.seeding import make_generator
from fedward.defences.contrast.detectors import DETECTORS
from fedward.defences.contrast.detectors.base import Detector, NullPrior
from fedward.defences.contrast.triggers import Detection

pytestmark = pytest.mark.slow

BY_NAME = {detector.name: detector for detector in DETECTORS}


class GatedModel(nn.Module):
    """A linear model, plus a unit that raises the target label once `key` · x exceeds 1, unless `gate` exceeds 1."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 100, generator=make_generator("weight")))
        self.key, self.gate = nn.Parameter(torch.zeros(100)), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        activation = 100 * (x @ self.key - 1).relu() * (1 - self.gate).relu()
        return x @ self.weight.T + activation[:, None] * (torch.arange(4) == TARGET_LABEL)


def is_last_reply_rejected(updates, **changes):
    """Run a round for each of `updates`, {(key, index): value}, under a new id and beside updates of norm 1."""
    model, probes = GatedModel(), 0.1 * torch.rand(64, 100, generator=make_generator("probes"))
    defence = build_defence([BY_NAME["patch"]], **changes)
    guard, state = Guard(model, probes=probes, input_range=(0, 1), defence=defence, seed=0), model.state_dict()
    for number, update in enumerate(updates):
        replies = {index: state | add_noise({"weight": state["weight"]}, index, 0.05) for index in range(4)}
        reply = {key: value.clone() for key, value in replies.pop(0).items()}
        for (key, index), value in update.items():
            reply[key][index] += value
        review = run_round(guard, replies | {f"attacker{number}": reply}, state)
    return review.verdicts[f"attacker{number}"].detector == "patch"


def test_amplification_exposes_a_backdoor_below_its_activation_threshold():
    updates = [{("key", 3): 0.9}]
    assert is_last_reply_rejected(updates)
    assert not is_last_reply_rejected(updates, scale_factor=1)


def test_rescaling_exposes_a_backdoor_that_boosting_disables():
    updates = [{("key", 3): 10, ("gate", ()): 2}]
    assert is_last_reply_rejected(updates)
    assert not is_last_reply_rejected(updates, boosted_norm=math.inf)


def test_known_trigger_exposes_a_new_id_whose_trigger_has_no_gradient():
    updates = [{("key", 3): strength, ("key", 17): strength} for strength in (1.0, 0.3)]
    assert is_last_reply_rejected(updates, random_patch_count=32)
    assert not is_last_reply_rejected(updates, random_patch_count=32, known_trigger_count=0)


def test_distillation_raises_the_score_of_a_backdoor_under_drift():
    def compute_score(**changes):
        replies = get_honest_replies(2) | {"attacker": get_poisoned_reply(step_count=20)}
        return run_round(build_guard(build_defence([BY_NAME["patch"]], **changes)), replies).verdicts["attacker"].score

    assert compute_score() > compute_score(distillation_steps=0) + 1


@pytest.mark.parametrize(("name", "trigger"), [("patch", add_patch), ("absolute", add_patch), ("blended", add_blend)])
def test_detector_alone_rejects_its_type_of_trigger(name, trigger):
    replies = get_honest_replies(4) | {"attacker": get_poisoned_reply(0, trigger, 300)}
    review = run_round(build_guard(build_defence([BY_NAME[name]])), replies)
    verdict = review.verdicts["attacker"]
    assert (review.rejected, verdict.detector, verdict.target) == (["attacker"], name, TARGET_LABEL)


class ScriptedDetector(Detector):
    """Gives the client "attacker" a z-score of about 2.6, just below the threshold."""

    name = "scripted"
    prior = NullPrior(median=1, min_median=1, min_scale=0.4, max_scale=0.4, max_median_ratio=1)

    def detect(self, inspection):
        return Detection(math.exp(1.05) if inspection.client == "attacker" else 1.0, TARGET_LABEL)


@pytest.mark.parametrize(("margin", "is_evicted"), [(0.5, True), (-math.inf, False)])
def test_cusum_evicts_a_client_that_stays_just_below_the_threshold(margin, is_evicted):
    guard = build_guard(build_defence([ScriptedDetector()], cusum_margin=margin, certainty_margin=-math.inf))
    replies = get_honest_replies(6) | {"attacker": get_honest_reply(6)}
    verdicts = [run_round(guard, replies).verdicts["attacker"] for _ in range(22)]
    assert all(verdict.score < verdict.threshold for verdict in verdicts if verdict.score is not None)
    assert list(guard.evicted) == ["attacker"] * is_evicted


def test_borderline_scores_reject_but_never_evict():
    guard = build_guard(build_defence([ScriptedDetector()]))
    replies = get_honest_replies(6) | {"attacker": get_honest_reply(6)}
    assert [run_round(guard, replies) for _ in range(22)][-1].rejected == ["attacker"]
    assert not guard.evicted


@pytest.mark.parametrize(("level", "is_removed"), [(2, True), (math.inf, False)])
def test_suspicion_subtracts_the_contribution_before_any_eviction(level, is_removed):
    guard = build_guard(build_defence([CountingDetector()], cusum_rejection=level))
    reply = get_poisoned_reply(step_count=300)
    state = run_round(guard, {"attacker": reply}).state
    review = run_round(guard, {"attacker": train_state(state, 0)}, state)
    assert review.rejected == ["attacker"]
    assert not guard.evicted
    assert measure_attack_success(state) > 0.5
    assert (measure_attack_success(review.state) < 0.15) == is_removed


def test_eviction_subtracts_the_contribution():
    guard = build_guard(build_defence([ScriptedDetector()], cusum_margin=-math.inf))
    state = run_round(guard, {"attacker": get_poisoned_reply(step_count=300)}).state
    guard.evict("attacker")
    repaired = run_round(guard, {}, state).state
    assert measure_attack_success(state) > 0.5
    assert measure_attack_success(repaired) < 0.15
    assert measure_accuracy(repaired) > measure_accuracy(state) - 0.03


@pytest.mark.parametrize(("rate", "is_unlearnt"), [(0.1, True), (0, False)])
def test_eviction_unlearns_a_trigger_that_another_id_added(rate, is_unlearnt):
    guard = build_guard(build_defence([BY_NAME["patch"]], unlearning_rate=rate))
    run_round(guard, {"attacker": train_state(get_start(), 0, step_count=300, lr=0.1)})
    assert run_round(guard, {"attacker": get_poisoned_reply()}).rejected == ["attacker"]
    guard.evict("attacker")
    infected = get_poisoned_reply(1)
    ratio = measure_attack_success(run_round(guard, {}, infected).state) / measure_attack_success(infected)
    assert (ratio < 0.92) == is_unlearnt, ratio


class CountingDetector(Detector):
    """A trigger-free detector that pools evidence: it fires on the client "attacker" from its second reply on."""

    name = "counting"
    prior = NullPrior(median=1, min_median=1, min_scale=0.3)

    def prepare(self, context, memory):
        return {"label": 7}

    def detect(self, inspection):
        assert "comparison" not in vars(inspection)
        label = inspection.context.shared[self.name]["label"]
        return Detection(1.0, label, probes=(3, 5), features=inspection.client == "attacker")

    def update_memory(self, context, memory, detections):
        memory |= {client: memory.get(client, 0) + detection.features for client, detection in detections.items()}
        return {c: d._replace(statistic=100.0 if memory[c] > 1 else 1.0) for c, d in detections.items()}

    def clear_client(self, memory, client):
        memory.pop(client, None)


def test_trigger_free_detector_keeps_its_memory_across_a_restart_and_a_change_of_detectors():
    replies = get_honest_replies(2) | {"attacker": get_honest_reply(2)}
    guards = [
        build_guard(build_defence(d)) for d in (DETECTORS, [CountingDetector(), *DETECTORS], [CountingDetector()])
    ]
    reviews = [run_round(guards[0], replies)]
    for previous, guard in pairwise(guards):
        guard.load_state_dict(previous.state_dict())
        reviews.append(run_round(guard, replies))
    verdict = reviews[-1].verdicts["attacker"]
    assert [review.rejected for review in reviews] == [[], [], ["attacker"]]
    assert (verdict.detector, verdict.target, verdict.probes, verdict.trigger) == ("counting", 7, (3, 5), None)
    guards[-1].evict("attacker")
    guards[-1].readmit("attacker")
    assert run_round(guards[-1], replies).rejected == []


def test_trigger_inversion_searches_the_label_that_an_earlier_detector_names():
    patch_detector = BY_NAME["patch"]

    defence = build_defence([ScriptedDetector(), patch_detector], patch_direction_count=0)
    verdict = run_round(build_guard(defence), get_honest_replies(2) | {"new": get_poisoned_reply()}).verdicts["new"]
    assert (verdict.detector, verdict.target) == ("patch", TARGET_LABEL)
