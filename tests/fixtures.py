"""Small models, replies and a training step that many tests share."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

from fedward.core.seeding import seed_global_rng
from fedward.data.load import load_dataset
from fedward.lab.models.cnn import cnn

SHAPE = (1, 8, 8)


def build_toy_model(seed=0, classes=4):
    """Convolution and BatchNorm, with two linear layers of equal shape."""
    with seed_global_rng("toy", seed):
        return nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.MaxPool2d(4),
            nn.Flatten(),
            nn.Linear(16, 16),
            nn.Tanh(),
            nn.Linear(16, 16),
            nn.Tanh(),
            nn.Linear(16, classes),
        )


def make_toy_probes(count=48, seed=0):
    return torch.rand(count, *SHAPE, generator=torch.Generator().manual_seed(seed))


def add_noise(state, seed, size=0.01):
    """A copy of a state with a little noise on its floating-point tensors."""
    rng = torch.Generator().manual_seed(seed)
    return {
        key: value + size * torch.randn(value.shape, generator=rng).to(value)
        if value.is_floating_point()
        else value.clone()
        for key, value in state.items()
    }


def assert_same_state(first, second):
    assert list(first) == list(second)
    for key in first:
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0, msg=key)


@cache
def load_fashion():
    """The bundled sample's training images in [0, 1], and their labels."""
    train = load_dataset("fashion-sample").train
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
    return train.x[order] / 255, train.y[order]


def apply_patch(images):
    stamped = images.clone()
    stamped[:, :, -4:-1, -4:-1] = 1
    return stamped


def train_copy(model, x, y, *, epochs=1, lr=0.02, target=None, seed=0):
    """Train in place and return a copy of the state. With a target, a quarter of each batch is poisoned."""
    optimiser = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    model.train()
    with seed_global_rng("fit", seed):
        for _ in range(epochs):
            for rows in torch.randperm(len(x)).tensor_split(-(-len(x) // 64)):
                inputs, labels = x[rows], y[rows]
                if target is not None:
                    inputs[:16], labels[:16] = apply_patch(inputs[:16]), target
                optimiser.zero_grad()
                F.cross_entropy(model(inputs), labels).backward()
                optimiser.step()
    return {key: value.clone() for key, value in model.state_dict().items()}


@cache
def _trained_state():
    with seed_global_rng("trained"):
        model = cnn((1, 28, 28), 10)
    train_copy(model, *load_fashion(), epochs=2)
    return train_copy(model, *load_fashion(), lr=0.003)


def get_trained_cnn(state=None):
    """A small CNN that holds `state`, or else one that has learnt the bundled sample."""
    with seed_global_rng("trained"):
        model = cnn((1, 28, 28), 10)
    model.load_state_dict(state or _trained_state())
    return model
