"""Every tensor that reaches the aggregate is inspected or bounded, whatever its name and the number of replies."""

import copy

import pytest
import torch
from defences.contrast.scenario import build_undetecting_defence
from torch import nn

from fedward import Guard, PeerGuard
from fedward.core.seeding import make_generator, seed_global_rng


class RunningStandardiser(nn.Module):
    """BatchNorm under other names."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))
        self.register_buffer("spread", torch.ones(8))

    def forward(self, x):
        return nn.functional.batch_norm(x, self.centre, self.spread, training=self.training)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.full((6,), 0.3))
        self.frozen = nn.Linear(6, 8).requires_grad_(False)
        self.norm, self.hidden, self.renamed = nn.BatchNorm1d(8), nn.Linear(8, 8), RunningStandardiser()
        self.head, self.unused = nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.renamed(self.hidden(self.norm(self.frozen(x - self.mean)).relu())))


def sample_inputs(seed):
    return 3 * torch.randn(64, 6, generator=make_generator(seed)) + 2


def train_state(model, seed):
    model = copy.deepcopy(model).train()
    optimiser = torch.optim.SGD(model.parameters(), 0.02)
    for step in range(8):
        x = sample_inputs((seed, step))
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        optimiser.step()
    return model.state_dict()


@pytest.fixture(scope="module")
def model():
    with seed_global_rng("buffers"):
        return Model()


@pytest.fixture(scope="module")
def honest(model):
    return [train_state(model, seed) for seed in range(6)]


def review_replies(model, replies, *, peers=False):
    replies, defence = dict(enumerate(replies)), build_undetecting_defence(peers=peers)
    options = {"probes": sample_inputs("probes"), "defence": defence, "seed": 0}
    if peers:
        guard = PeerGuard(model, node="node", neighbours=dict.fromkeys(replies, ("node",)), **options)
        guard.inspect(model.state_dict(), replies)
        return guard.review()
    guard = Guard(model, **options)
    guard.broadcast(model.state_dict())
    return guard.review(replies)


def forge_replies(honest, key, offset, attacker_count, reply_count):
    return [r | {key: r[key] + offset} if i < attacker_count else r for i, r in enumerate(honest[:reply_count])]


@pytest.mark.parametrize("peers", [False, True])
@pytest.mark.parametrize(
    ("key", "attacker_count", "reply_count"),
    [
        ("mean", 1, 1),
        ("mean", 2, 2),
        ("mean", 4, 5),
        ("frozen.bias", 1, 2),
        ("unused.bias", 1, 2),
        ("unused.bias", 2, 5),
    ],
)
def test_tensor_that_training_leaves_alone_cannot_be_moved(model, honest, peers, key, attacker_count, reply_count):
    review = review_replies(model, forge_replies(honest, key, 0.05, attacker_count, reply_count), peers=peers)
    assert review.rejected == []
    assert torch.equal(review.state[key], model.state_dict()[key])


def test_buffer_that_every_client_sets_is_averaged(model, honest):
    review = review_replies(model, forge_replies(honest, "mean", 0.05, 3, 3))
    torch.testing.assert_close(review.state["mean"], model.mean + 0.05)


def test_lone_reply_cannot_move_an_unused_parameter_far(model, honest):
    review = review_replies(model, forge_replies(honest, "unused.bias", 100, 1, 1))
    assert (review.state["unused.bias"] - model.unused.bias).norm() < 2


@pytest.mark.parametrize("peers", [False, True])
@pytest.mark.parametrize("key", ["norm.running_mean", "norm.running_var", "renamed.centre", "renamed.spread"])
@pytest.mark.parametrize(("attacker_count", "reply_count"), [(1, 1), (1, 2), (3, 5), (3, 3)])
def test_forged_running_statistics_are_bounded(model, honest, peers, key, attacker_count, reply_count):
    expected = review_replies(model, honest[:reply_count], peers=peers).state[key]
    actual = review_replies(model, forge_replies(honest, key, 500, attacker_count, reply_count), peers=peers).state[key]
    assert (actual - expected).abs().max() < (0.2 if attacker_count < reply_count else 2) * max(expected.abs().max(), 1)


@pytest.mark.parametrize("reply_count", [1, 2, 5])
def test_honest_running_statistics_are_averaged(model, honest, reply_count):
    state = review_replies(model, honest[:reply_count]).state
    for key, _ in model.named_buffers():
        if state[key].is_floating_point():
            torch.testing.assert_close(state[key], torch.stack([reply[key] for reply in honest[:reply_count]]).mean(0))
