from dataclasses import replace

import numpy as np
import pytest
import torch
from fixtures import assert_same_state, build_toy_model, get_trained_cnn, load_fashion, make_toy_probes, train_copy
from guard.stubs import one_round, scores, server
from PIL import Image
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fedward import FedwardError, Verdict
from fedward.core.state_dicts import compute_distance
from fedward.defences.indicator import Indicator, add_penalty_gradient, compute_label_accuracies
from fedward.guard.states import digest

STATISTICS = ("1.running_mean", "1.running_var")


class PerLabelIndicator(Indicator):
    """Reports each label's accuracy as evidence."""

    def decide(self, round, scores):
        for verdict in super().decide(round, scores):
            yield replace(verdict, evidence=dict(enumerate(scores[verdict.client].tolist())))


def record_broadcast(defence, **settings):
    """Return the broadcast state, and the batches that the model was trained on."""
    batches = []

    def forward(model, batch):
        if model.training:
            batches.append(batch)
        return model(batch)

    return server(defence=defence, forward=forward, **settings).broadcast(build_toy_model().state_dict()), batches


def test_penalty_is_unsquared_norm():
    anchors = [torch.zeros(2), torch.ones(1, 1)]
    weights = [torch.tensor([3.0, 4.0], requires_grad=True), torch.tensor([[13.0]], requires_grad=True)]
    drift = torch.cat([(weight - anchor).flatten() for weight, anchor in zip(weights, anchors, strict=True)])
    expected = torch.autograd.grad(0.1 * drift.norm(), weights)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    add_penalty_gradient(weights, anchors, 0.1)
    torch.testing.assert_close([weight.grad - 1 for weight in weights], list(expected))
    assert weights[1].grad.item() == pytest.approx(1 + 0.1 * 12 / 13)


def test_penalty_gradient_is_zero_at_anchor():
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.zeros(3)
    add_penalty_gradient([weight], [torch.ones(3)], 0.1)
    assert weight.grad.tolist() == [0, 0, 0]


def test_penalty_reduces_distance_from_start():
    unpenalised, penalised = (
        record_broadcast(Indicator(ood_size=16, passes=10, penalty=penalty))[0] for penalty in (0, 0.1)
    )
    start, keys = build_toy_model().state_dict(), dict(build_toy_model().named_parameters())
    assert 0 < compute_distance(penalised, start, keys) < compute_distance(unpenalised, start, keys)


def test_accuracy_is_per_label():
    assert compute_label_accuracies(torch.tensor([0, 0, 0, 1, 0]), torch.tensor([0, 0, 1, 1, 2])).tolist() == [
        1,
        0.5,
        0,
    ]


def test_broadcast_keeps_main_statistics_and_scoring_uses_indicator_statistics():
    state, guard = (
        build_toy_model().state_dict(),
        server(defence=PerLabelIndicator(ood_size=16, passes=60, lr=0.1, penalty=0)),
    )
    sent = guard.broadcast(state)
    assert all(torch.equal(sent[key], state[key]) for key in (*STATISTICS, "1.num_batches_tracked"))
    assert not torch.equal(sent["1.weight"], state["1.weight"])
    review = guard.review({"idle": sent, "other statistics": sent | {key: sent[key] + 50 for key in STATISTICS}})
    assert [min(verdict.evidence.values()) for verdict in review.verdicts.values()] == [1, 1]
    assert_same_state(review.state, state)


def test_training_stops_early_unless_passes_is_set():
    def count_passes(**settings):
        return len(record_broadcast(Indicator(ood_size=16, lr=0.1, penalty=0, **settings))[1])

    assert 1 < count_passes(learnt=0.5, max_passes=100) < count_passes(max_passes=100) < 100
    assert (count_passes(max_passes=3), count_passes(learnt=0.01, passes=5)) == (3, 5)


@pytest.mark.parametrize(
    ("layer", "settings", "expected"),
    [
        (nn.BatchNorm1d(6), {}, [0.005, 0.005, 0.01, 0.01, 0.02, 0.02]),
        (nn.BatchNorm1d(6), {"passes": 6}, [0.005] * 6),
        (nn.BatchNorm1d(6), {"lr": 0.001}, [0.001] * 6),
        (nn.Identity(), {}, [0.005] * 6),
    ],
)
def test_only_default_learning_rate_doubles_with_batch_norm(layer, settings, expected):
    model, rates = nn.Sequential(layer, nn.Linear(6, 2)), []
    defence = Indicator(ood_size=64, max_passes=6, **settings)
    with register_optimizer_step_pre_hook(lambda optimiser, *_: rates.append(optimiser.param_groups[0]["lr"])):
        server(model, probes=None, input_shape=(6,), defence=defence).broadcast(model.state_dict())
    assert rates == pytest.approx(expected)


def test_task_is_fixed_across_rounds_and_depends_on_seed():
    def get_checksums(guard):
        seen.clear()
        one_round(guard, {})
        return sorted(seen[0].sum((1, 2, 3)).tolist())

    def forward(model, batch):
        seen.append(batch)
        return model(batch)

    seen = []
    first, second = (server(defence=Indicator(ood_size=16, passes=1), forward=forward, seed=seed) for seed in (0, 1))
    assert get_checksums(first) == get_checksums(first) != get_checksums(second)


def test_ood_sources_are_scaled_to_input_range(tmp_path):
    shades = np.arange(16, dtype=np.uint8) * 17
    rgb = np.tile(shades[:, None, None, None], (1, 3, 12, 12))
    np.savez(tmp_path / "ood.npz", x=rgb)
    (tmp_path / "photos").mkdir()
    for shade in shades:
        Image.new("L", (12, 12), int(shade)).save(tmp_path / "photos" / f"{shade}.png")
    expected = torch.linspace(-1, 1, 16)
    model_inputs = expected.view(-1, 1, 1, 1).expand(-1, 1, 8, 8)
    for ood in (model_inputs, torch.from_numpy(rgb), rgb, tmp_path / "ood.npz", str(tmp_path / "photos")):
        _, (batch,) = record_broadcast(Indicator(ood=ood, passes=1), input_range=(-1, 1))
        torch.testing.assert_close(batch.mean((1, 2, 3)).sort().values, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("ood", [None, "fashion-sample"])
def test_generated_and_named_ood_span_input_range(ood):
    _, (batch,) = record_broadcast(Indicator(ood=ood, ood_size=20, passes=1), input_range=(2, 4))
    assert batch.shape == (20, 1, 8, 8)
    assert 2 <= batch.min() < 2.5 < 3.5 < batch.max() <= 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ood_size": 15}, "at least 16"),
        ({"ood": make_toy_probes(8)}, "at least 16"),
        ({"ood": torch.ones(20, 5)}, "the model takes"),
        ({"ood": make_toy_probes() / 0}, "NaN or infinity"),
        ({"ood": "no/such.npz"}, "does not exist"),
        ({"ood": 3}, "must be a tensor"),
        ({"ood_size": 16, "lr": 1e30}, "diverged"),
    ],
)
def test_invalid_setting_raises(settings, message):
    with pytest.raises(FedwardError, match=message):
        record_broadcast(Indicator(**settings))


def test_supports_single_logit_model_without_batchnorm():
    model = nn.Linear(6, 1)
    guard = server(model, probes=None, input_shape=(6,), defence=Indicator(ood_size=8, passes=1))
    sent = guard.broadcast(model.state_dict())
    assert digest(sent) != digest(model.state_dict())
    assert scores(guard.review({0: sent | {"bias": torch.tensor([50.0])}})) == {0: 1}


@pytest.mark.parametrize(("best", "accepted", "target"), [(0.9499, True, None), (0.95, False, 1)])
def test_maximum_accuracy_at_threshold_rejects(best, accepted, target):
    (verdict,) = Indicator().decide(None, {"a": torch.tensor([0.1, best, 0.3], dtype=torch.float64)})
    assert (verdict.accepted, verdict.score, verdict.target) == (accepted, best, target)


@pytest.mark.parametrize(
    ("server_rate", "damping", "expected_step"),
    [(1, None, -3), (1, False, -4), (0.5, None, -2), (0.5, True, -1.5)],
)
def test_damping_scales_step_by_accepted_fraction(server_rate, damping, expected_step):
    class RejectsFirstClient(Indicator):
        def decide(self, round, scores):
            return [Verdict(0, False, "the test rejects it")]

    model, defence = nn.Linear(6, 2), RejectsFirstClient(ood_size=8, passes=1, damping=damping)
    guard = server(model, probes=None, input_shape=(6,), defence=defence, server_rate=server_rate)
    sent = guard.broadcast(model.state_dict())
    review = guard.review({c: sent | {"bias": sent["bias"] + step} for c, step in enumerate([9, -2, -4, -6])})
    assert review.accepted == [1, 2, 3]
    torch.testing.assert_close(review.state["bias"], sent["bias"] + expected_step)


@pytest.mark.slow
def test_backdoor_training_preserves_target_label_accuracy():
    x, y = load_fashion()
    guard = server(get_trained_cnn(), probes=x[:128], defence=PerLabelIndicator(ood_size=400))
    sent = guard.broadcast(get_trained_cnn().state_dict())
    # The two differ in the poison alone.
    targets = {"twin": None, "attacker": 2}
    replies = {
        c: train_copy(get_trained_cnn(sent), x[:640], y[:640], epochs=8, lr=0.01, target=t) for c, t in targets.items()
    }
    verdicts = guard.review(replies | {"idle": sent}).verdicts
    idle, twin, attacker = (verdicts[client].evidence for client in ("idle", "twin", "attacker"))
    assert min(idle.values()) > 0.9
    assert attacker[2] > twin[2] + 0.2
    assert twin[2] < 0.15
    assert sum(twin.values()) / 10 < 0.5
