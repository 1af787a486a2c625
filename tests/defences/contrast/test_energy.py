"""Label energy finds backdoors that have no trigger to search for."""

import pytest
import torch
from defences.contrast.scenario import (
    TARGET_LABEL,
    add_patch,
    build_defence,
    build_guard,
    get_honest_replies,
    get_poisoned_reply,
    get_start,
    load_images,
    measure_norm,
    run_round,
    train_state,
)
from fixtures import add_noise
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedward.core.seeding import make_generator
from fedward.defences.contrast.config import ENERGY_FEATURES, SERVER_CONFIG
from fedward.defences.contrast.detectors import DETECTORS
from fedward.defences.contrast.energy.features import _compute_noise_filter, _measure_source_change
from fedward.defences.contrast.energy.layers import _decompose_inputs, _extract_patches, _group_by_probe
from fedward.defences.contrast.energy.scoring import WEIGHTS, FeatureNull, select_top_label

ENERGY, *SEARCHES = DETECTORS


def replace_with_dark_bags(x):
    """A semantic trigger: unchanged images of another class."""
    images, labels = load_images()
    bags = images[labels == 8]
    return bags[bags.sum((1, 2, 3)).argsort()[: len(x)]]


def review_attacker(reply, detectors=(ENERGY,), **changes):
    guard = build_guard(build_defence(detectors, **changes))
    run_round(guard, get_honest_replies(12))
    return run_round(guard, get_honest_replies(6) | {"attacker": reply})


@pytest.mark.slow
def test_semantic_backdoor_is_rejected_only_with_label_energy():
    reply = get_poisoned_reply(trigger=replace_with_dark_bags, step_count=20)
    review = review_attacker(reply, DETECTORS)
    verdict = review.verdicts["attacker"]
    assert review.rejected == ["attacker"]
    assert (verdict.detector, verdict.target, verdict.trigger) == ("energy", TARGET_LABEL, None)
    assert review_attacker(reply, SEARCHES).rejected == []


@pytest.mark.slow
def test_verdict_names_the_probes_that_resemble_the_poison():
    verdict = review_attacker(get_poisoned_reply(trigger=replace_with_dark_bags, step_count=20)).verdicts["attacker"]
    assert (load_images()[1][list(verdict.probes)] == 8).sum() >= 3  # a tenth of the probes are bags


@pytest.mark.slow
def test_masking_noise_does_not_hide_a_spike():
    reply = get_poisoned_reply(trigger=add_patch, step_count=30)
    value_count = sum(value.numel() for value in reply.values())
    noisy = add_noise(reply, 0, 2 * measure_norm(reply) / value_count**0.5)
    assert review_attacker(noisy).rejected == ["attacker"]


@pytest.mark.slow
@pytest.mark.parametrize("label", [0, 5, 9])
def test_client_with_one_dominant_class_is_accepted(label):
    shares = torch.full((10,), 0.02).index_fill(0, torch.tensor(label), 1)
    assert review_attacker(train_state(get_start(), label, label_shares=shares)).rejected == []


@pytest.mark.slow
def test_reply_near_the_threshold_is_accepted_at_the_minimum_weight():
    reply = get_poisoned_reply(trigger=replace_with_dark_bags, step_count=20)
    score = review_attacker(reply).verdicts["attacker"].score
    # The false positive rate at which the threshold lies just above this reply's score.
    for rate in torch.logspace(-2.3, -12, 40).tolist():
        guard = build_guard(build_defence([ENERGY]).model_copy(update={"false_alarm_rate": rate}))
        run_round(guard, get_honest_replies(12))
        review = run_round(guard, get_honest_replies(6) | {"attacker": reply})
        if not review.rejected:
            break
    assert 0 < review.verdicts["attacker"].threshold - score < ENERGY.doubt_margin
    assert review.weights["attacker"] == pytest.approx(0.01 * review.weights["honest0"])


def test_noise_removal_keeps_a_spike_and_removes_the_rest():
    rng = make_generator("spike")
    spike = torch.randn(32, 1, generator=rng) @ torch.randn(1, 400, generator=rng)
    noise = 2 * torch.randn(32, 400, generator=rng)
    noise_filter, total_energy = _compute_noise_filter(spike + noise)
    energies = torch.linalg.svdvals(noise_filter @ (spike + noise)).square()
    assert total_energy.item() == pytest.approx(energies.sum().item(), rel=1e-4)
    assert energies[0].item() == pytest.approx(spike.square().sum().item(), rel=0.15)
    assert float(energies[1:].sum() / noise.square().sum()) == pytest.approx(0.05, rel=0.1)  # the minimum gain


@given(st.integers(1, 3), st.integers(1, 2), st.integers(1, 2), st.sampled_from([1, 3]))
def test_patches_times_weight_equal_the_convolution(dimension_count, stride, dilation, size):
    layer_type = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dimension_count - 1]
    layer = layer_type(2, 3, size, stride, dilation * (size // 2), dilation, bias=False)
    x = torch.randn(2, 2, *[6] * dimension_count)
    products = _extract_patches(layer, x) @ layer.weight.flatten(1).T
    torch.testing.assert_close(products, layer(x).flatten(2).mT, atol=1e-5, rtol=1e-4)


def test_sequence_first_activations_are_grouped_by_probe():
    values = torch.randn(4, 7, 3)
    assert torch.equal(_group_by_probe(values.transpose(0, 1), 4), values)
    assert torch.equal(_group_by_probe(values.flatten(0, 1), 4), values)


def test_input_decomposition_finds_the_used_directions():
    basis, variances = _decompose_inputs(torch.tensor([[3.0, 0, 0], [0, 1.0, 0]]))
    assert variances.tolist() == pytest.approx([0.3, 2.7])  # 1 and 9, scaled to a mean of 1 over three inputs
    torch.testing.assert_close(basis.abs(), torch.tensor([[0.0, 1], [1, 0], [0, 0]]))


@pytest.mark.parametrize("label", [0, 1])
def test_top_label_of_two_follows_the_signed_features_and_not_rounding(label):
    features, names = torch.zeros(2, len(ENERGY_FEATURES)), list(ENERGY_FEATURES)
    features[1 - label, names.index("spike_energy")] = 1e-6
    features[label, names.index("response_skewness")] = 0.5
    assert select_top_label(features) == label


def test_source_change_is_the_largest_over_other_predicted_classes():
    change = torch.tensor([[8.0, 4, -4]] * 2 + [[-4.0, 8, 2]] * 2)
    # Two probes of each source halve their mean. No probe is of class 2, which counts as no change.
    assert _measure_source_change(change, torch.tensor([0, 0, 1, 1])).tolist() == [0, 2, 1]


def test_null_ignores_a_poisoned_majority():
    scales = torch.tensor([prior.scale for prior in ENERGY_FEATURES.values()])
    samples = scales * torch.randn(100, len(scales), generator=make_generator("features"))
    samples[:60] += 5 * scales * WEIGHTS.sign()
    assert (FeatureNull.fit(samples, SERVER_CONFIG).location.abs() < 0.5 * scales).all()


@pytest.mark.parametrize("is_text", [False, True])
def test_prior_shift_counts_except_for_text(is_text):
    samples = torch.randn(20, len(ENERGY_FEATURES), generator=make_generator("features"))
    null = FeatureNull.fit(samples, SERVER_CONFIG, is_text=is_text)
    features = null.location.clone()
    features[list(ENERGY_FEATURES).index("prior_shift")] -= 1
    assert (null.compute_scores(features).item() > 0) != is_text


@pytest.mark.slow
def test_label_energy_rejects_no_skewed_client_of_an_initialised_model():
    start = get_start(0)
    replies = {client: train_state(start, client, step_count=30) for client in range(10)}
    replies["skewed"] = train_state(start, 10, step_count=30, label_shares=(torch.arange(10) == 1) + 0.02)
    assert run_round(build_guard(build_defence([ENERGY])), replies, start).rejected == []
