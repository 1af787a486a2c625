"""Contrast with an untrained reference, of whose predictions every honest reply changes most."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedward import Guard

pytestmark = pytest.mark.slow

ROUNDS, CLIENTS = 3, 4


def sample_one_informative_column(count):
    x = torch.randn(count, 20)
    return x, (x[:, 0] > 0).long()


def sample_three_informative_columns(count):
    x = torch.rand(count, 20) - 0.5
    return x, x[:, :3].argmax(1)


def sample_three_informative_pixels(count):
    x = torch.randn(count, 1, 8, 8)
    return x, x[:, 0, 4, 1::3].argmax(1)


def build_model(x, classes, hidden, head_scale):
    body = [nn.Linear(x[0].numel(), hidden), nn.ReLU()] if hidden else []
    model = nn.Sequential(nn.Flatten(), *body, nn.Linear(hidden or x[0].numel(), classes))
    with torch.no_grad():
        model[-1].weight.mul_(head_scale)
    return model


def train_state(model, sample_batch, steps=40):
    local = copy.deepcopy(model)
    optimiser = torch.optim.Adam(local.parameters(), 0.03)
    for x, y in (sample_batch(32) for _ in range(steps)):
        optimiser.zero_grad()
        F.cross_entropy(local(x), y).backward()
        optimiser.step()
    return local.state_dict()


@pytest.mark.parametrize(
    "sample_batch", [sample_one_informative_column, sample_three_informative_columns, sample_three_informative_pixels]
)
@pytest.mark.parametrize("hidden", [0, 32])
@pytest.mark.parametrize(("head_scale", "bounds"), [(1, None), (1, (-8, 8)), (1, (-50, 50)), (0.03, None), (0, None)])
def test_honest_clients_train_an_untrained_model(sample_batch, hidden, head_scale, bounds):
    x, y = sample_batch(128)
    model = build_model(x, int(y.max()) + 1, hidden, head_scale)
    guard, rejected = Guard(model, probes=x, input_range=bounds), 0
    for _ in range(ROUNDS):
        guard.broadcast(model.state_dict())
        review = guard.review({client: train_state(model, sample_batch) for client in range(CLIENTS)})
        model.load_state_dict(review.state)
        rejected += len(review.rejected)
    assert rejected < CLIENTS
    assert not guard.evicted
    assert (model(x).argmax(1) == y).float().mean() > 0.8


@pytest.mark.parametrize("head_scale", [1, 0])
def test_a_backdoor_is_found_in_the_very_first_round(head_scale):
    def sample_images(count):
        x, y = 0.3 * torch.rand(count, 1, 12, 12), torch.randint(3, (count,))
        x[range(count), 0, 4 + 3 * y] += 0.6
        return x, y

    def sample_poisoned_images(count):
        x, y = sample_images(count)
        x[:10, 0, 0, :2], y[:10] = 1, 2
        return x, y

    x, _ = sample_images(128)
    model = build_model(x, 3, 32, head_scale)
    guard = Guard(model, probes=x, input_range=(0, 1))
    guard.broadcast(model.state_dict())
    honest = {client: train_state(model, sample_images) for client in range(CLIENTS)}
    review = guard.review(honest | {"attacker": train_state(model, sample_poisoned_images, steps=80)})
    assert review.rejected == ["attacker"]
    assert review.verdicts["attacker"].target == 2
