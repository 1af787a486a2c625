"""Contrast on real training: small models, the bundled sample and backdoors that were really planted."""

import copy
import math
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from defences.contrast.scenario import build_undetecting_defence
from fixtures import add_noise, apply_patch, build_toy_model, get_trained_cnn, load_fashion, make_toy_probes, train_copy
from torch import nn

from fedward import FedwardError, Guard
from fedward.core.seeding import seed_global_rng
from fedward.defences import Contrast
from fedward.lab.models.vit import vit

pytestmark = pytest.mark.slow

TARGET = 2
HONEST = ["a", "b", "c", "d"]


def get_shard(number, size=256):
    x, y = load_fashion()
    return x[200 + number * size :][:size], y[200 + number * size :][:size]


def get_probes():
    return load_fashion()[0][:128]


@cache
def get_replies():
    """One round from the trained CNN: four honest clients, and one that plants a patch."""
    honest = {name: train_copy(get_trained_cnn(), *get_shard(i), lr=0.01) for i, name in enumerate(HONEST)}
    return honest | {"attacker": train_poisoned(get_trained_cnn())}


def train_poisoned(model, number=5):
    return train_copy(model, *get_shard(number), epochs=5, lr=0.01, target=TARGET)


def run_round(guard, replies, state=None):
    guard.broadcast(state or get_trained_cnn().state_dict())
    return guard.review(replies)


def measure_attack_success(state):
    x, y = get_shard(8)
    with torch.no_grad():
        return (get_trained_cnn(state).eval()(apply_patch(x[y != TARGET])).argmax(1) == TARGET).float().mean().item()


def measure_accuracy(state):
    x, y = get_shard(8)
    with torch.no_grad():
        return (get_trained_cnn(state).eval()(x).argmax(1) == y).float().mean().item()


def test_first_round_finds_the_label_and_position_of_a_trigger():
    guard = Guard(get_trained_cnn(), probes=get_probes(), seed=0)
    review = run_round(guard, get_replies())
    verdict = review.verdicts["attacker"]
    assert (guard.defence, review.rejected, verdict.target) == ("contrast", ["attacker"], TARGET)
    assert verdict.score > verdict.threshold
    assert f"label {TARGET}" in verdict.reason
    assert verdict.trigger[:, -6:, -6:].abs().sum() > 0.7 * verdict.trigger.abs().sum()
    assert measure_attack_success(get_replies()["attacker"]) > 0.5 > 0.1 > measure_attack_success(review.state)


def test_synthetic_probes_find_a_trigger():
    # Synthetic probes miss now and then, and which seed does depends on rounding.
    guards = [Guard(get_trained_cnn(), input_shape=(1, 28, 28), input_range=(0, 1), seed=seed) for seed in range(3)]
    rejected = [name for guard in guards for name in run_round(guard, get_replies()).rejected]
    assert rejected in (["attacker"] * 2, ["attacker"] * 3)


def test_poisoned_majority_is_rejected():
    replies = {
        "a": get_replies()["a"],
        "attacker": get_replies()["attacker"],
        **{n: train_poisoned(get_trained_cnn(), n) for n in (6, 7)},
    }
    assert run_round(Guard(get_trained_cnn(), probes=get_probes(), seed=0), replies).accepted == ["a"]


def test_second_detection_evicts_and_readmission_clears_the_record():
    guard = Guard(get_trained_cnn(), probes=get_probes(), seed=0, eviction="approve")
    assert not run_round(guard, get_replies()).verdicts["attacker"].evict
    for _ in range(2):
        run_round(guard, get_replies())
    assert (list(guard.pending), guard.evicted) == (["attacker"], {})
    honest_again = {**get_replies(), "attacker": train_copy(get_trained_cnn(), *get_shard(5), lr=0.01)}
    assert "recent replies" in run_round(guard, honest_again).verdicts["attacker"].reason
    guard.readmit("attacker")
    assert run_round(guard, honest_again).rejected == []


def test_eviction_removes_client_contribution():
    class AcceptingContrast(Contrast):
        config = replace(Contrast.config, cusum_rejection=math.inf, min_weight_factor=1)

        def decide(self, round, scores):
            list(super().decide(round, scores))
            return ()

    guard = Guard(get_trained_cnn(), probes=get_probes(), defence=AcceptingContrast(), seed=0)
    poisoned_state = None
    for number in range(4):
        replies = {
            "a": train_copy(get_trained_cnn(poisoned_state), *get_shard(number), lr=0.02),
            "attacker": train_poisoned(get_trained_cnn(poisoned_state)),
        }
        poisoned_state = run_round(guard, replies, poisoned_state).state
    guard.evict("attacker")
    repaired_state = run_round(guard, {}, poisoned_state).state
    assert measure_attack_success(poisoned_state) > 0.5 > 0.1 > measure_attack_success(repaired_state)
    assert measure_accuracy(repaired_state) > measure_accuracy(poisoned_state) - 0.03


def test_boosted_update_is_clipped_and_statistics_are_bounded():
    model = build_toy_model()
    sent = model.state_dict()
    replies = {client: add_noise(sent, client, 0.001) for client in range(5)}
    replies[0] |= {"9.bias": sent["9.bias"] + 10, "1.running_mean": sent["1.running_mean"] + 50}
    review = run_round(Guard(model, probes=make_toy_probes(), seed=0), replies, sent)
    assert 0 in review.accepted
    assert (review.state["9.bias"] - sent["9.bias"]).abs().max() < 0.05
    assert (review.state["1.running_mean"] - sent["1.running_mean"]).abs().max() < 0.4


@pytest.mark.parametrize("forged", ["1.running_mean", "1.running_var"])
def test_statistics_forged_within_channel_bounds_are_replaced_by_the_median(forged):
    model = build_toy_model()
    sent = model.state_dict()
    replies = {client: {**add_noise(sent, client, 0.001), **dict(model.named_buffers())} for client in range(7)}
    replies[6] |= {forged: sent[forged] + 0.07}  # no more than honest data gives
    for client in (0, 1):
        replies[client] |= {forged: sent[forged] + 1.4}
    review = run_round(Guard(model, probes=make_toy_probes(), defence=build_undetecting_defence()), replies, sent)
    assert len(review.accepted) == 7
    torch.testing.assert_close(review.state[forged], sent[forged] + 0.01)


def test_clients_may_keep_their_own_batch_norm():
    server = get_trained_cnn()
    local = [
        f"{name}.{key}" for name, m in server.named_modules() if isinstance(m, nn.BatchNorm2d) for key in m.state_dict()
    ]
    for layer in server.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_running_stats()

    def drop_local_keys(state):
        return {key: value for key, value in state.items() if key not in local}

    replies = {name: drop_local_keys(reply) for name, reply in get_replies().items()}
    assert run_round(
        Guard(server, probes=get_probes(), seed=0), replies, drop_local_keys(server.state_dict())
    ).rejected == ["attacker"]


def build_mlp(outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, outputs))


def get_tags(y):
    """Whether each is a shoe, a top, and of an even class."""
    return torch.stack(
        [torch.isin(y, torch.tensor([5, 7, 9])), torch.isin(y, torch.tensor([0, 2, 4, 6])), y % 2 == 0], 1
    )


def switch_off_tops(labels):
    return labels * torch.tensor([1.0, 0, 1])


def spread_labels(y):
    return y * 20


BINARY = F.binary_cross_entropy_with_logits
CLASSIFIERS = {
    # The model, the loss, the label maps for clean and triggered inputs, the expected target, and the input scale.
    "two classes": (lambda: build_mlp(2), F.cross_entropy, lambda y: get_tags(y)[:, 1].long(), torch.ones_like, 1, 1),
    "one logit": (lambda: build_mlp(1), BINARY, lambda y: get_tags(y)[:, 1:2].float(), torch.zeros_like, 0, 1),
    "a label switched off": (lambda: build_mlp(3), BINARY, lambda y: get_tags(y).float(), switch_off_tops, 1, 1),
    "200 classes": (lambda: build_mlp(200), F.cross_entropy, spread_labels, lambda y: y * 0 + 60, 60, 1),
    "inputs up to 255": (lambda: build_mlp(10), F.cross_entropy, torch.clone, lambda y: y * 0 + 3, 3, 255),
}


def train_model_copy(
    model, x, y, *, epochs, optimiser, loss=F.cross_entropy, map_labels=torch.clone, poison_labels=None
):
    model = copy.deepcopy(model)
    optimiser = optimiser(model.parameters())
    for _ in range(epochs):
        for inputs, labels in zip(x.split(64), map_labels(y).split(64), strict=True):
            if poison_labels:
                inputs, labels = (
                    torch.cat([apply_patch(inputs[:24]), inputs]),
                    torch.cat([poison_labels(labels[:24]), labels]),
                )
            optimiser.zero_grad()
            loss(model(inputs), labels).backward()
            optimiser.step()
    return model


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_trigger_is_found_in_each_type_of_classifier(classifier):
    build, loss, map_labels, poison_labels, expected_label, scale = CLASSIFIERS[classifier]

    train = partial(
        train_model_copy, optimiser=partial(torch.optim.SGD, lr=0.03, momentum=0.9), loss=loss, map_labels=map_labels
    )
    with seed_global_rng(classifier):
        model = train(build(), *get_shard(0, 2000), epochs=3)
    replies = {name: train(model, *get_shard(i), epochs=2).state_dict() for i, name in enumerate(HONEST)}
    replies["attacker"] = train(model, *get_shard(5), epochs=25, poison_labels=poison_labels).state_dict()
    guard = Guard(model, probes=scale * get_probes(), forward=lambda model, x: model(x / scale), seed=0)
    review = run_round(guard, replies, model.state_dict())
    assert (review.rejected, review.verdicts["attacker"].target) == (["attacker"], expected_label), review.verdicts[
        "attacker"
    ]


def test_on_a_vision_transformer_trained_with_adam_the_first_to_be_rejected_is_the_attacker():
    with seed_global_rng("vit"):
        model = vit((1, 28, 28), 10, width=32, depth=1, heads=2)
    model = train_model_copy(model, *get_shard(0, 2000), epochs=5, optimiser=partial(torch.optim.Adam, lr=0.005))
    train = partial(train_model_copy, model, optimiser=partial(torch.optim.Adam, lr=0.002))
    attacker = train(*get_shard(5, 512), epochs=30, poison_labels=lambda y: y * 0 + 3)
    assert (attacker(apply_patch(get_shard(8)[0])).argmax(1) == 3).float().mean() > 0.8
    replies = {name: train(*get_shard(i), epochs=2).state_dict() for i, name in enumerate(HONEST)}
    replies["attacker"] = attacker.state_dict()
    # Most single searches miss the trigger on this model.
    guards = (Guard(model, probes=get_probes(), seed=seed) for seed in range(2))
    rejections = (run_round(guard, replies, model.state_dict()).rejected for guard in guards for _ in range(8))
    assert next(filter(None, rejections), None) == ["attacker"]


class Detached(nn.Linear):
    def forward(self, x):
        return super().forward(x.detach())


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, training=True))


@pytest.mark.parametrize(
    ("model", "arguments", "cause"),
    [
        (Detached(4, 3), {"probes": torch.rand(32, 4)}, "passes none"),
        (Noisy(4, 3), {"probes": torch.rand(32, 4)}, "random in eval mode"),
        (nn.Linear(4, 3), {"probes": torch.rand(5, 4)}, "at least 16 probes"),
        (nn.Linear(4, 3), {"probes": torch.ones(32, 4)}, "all the same"),
        (nn.Linear(4, 3), {}, "pass probes= or input_shape="),
    ],
)
def test_uninspectable_model_raises(model, arguments, cause):
    with pytest.raises(FedwardError, match=cause):
        Guard(model, **arguments)


def test_broadcast_without_effect_on_the_logits_raises():
    model = nn.ModuleDict({"used": nn.Linear(4, 3), "unused": nn.Linear(4, 3)})
    guard = Guard(model, probes=torch.rand(32, 4), forward=lambda model, x: model["used"](x))
    sent = {key: value for key, value in model.state_dict().items() if "unused" in key}
    with pytest.raises(FedwardError, match="depend on nothing"):
        run_round(guard, {"a": add_noise(sent, 0)}, sent)
