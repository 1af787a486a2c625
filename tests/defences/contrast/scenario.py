"""A small MLP on downscaled Fashion-MNIST, with honest and poisoned replies that depend only on their arguments."""

from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from fixtures import load_fashion
from torch import nn

from fedward import Guard
from fedward.core.seeding import make_generator, seed_global_rng
from fedward.defences.contrast.detectors.base import Detector, NullPrior
from fedward.defences.contrast.peer import PeerContrast
from fedward.defences.contrast.server import Contrast
from fedward.defences.contrast.triggers import Detection

TARGET_LABEL = 2


class ConstantDetector(Detector):
    """Never fires, so that tests of the other stages run no trigger inversion."""

    name = "constant"
    prior = NullPrior(median=1, min_median=1, min_scale=0.3)

    def detect(self, inspection):
        return Detection(1.0, 0)


def build_defence(detectors=Contrast.detectors, base=Contrast, **changes):
    """Return `base` with other detectors, and with `changes` to its config."""
    attributes = {"__module__": __name__, "detectors": tuple(detectors), "config": replace(base.config, **changes)}
    return type(base)("Variant", (base,), attributes)()


def build_undetecting_defence(*, peers=False, **changes):
    return build_defence([ConstantDetector()], PeerContrast if peers else Contrast, **changes)


@cache
def load_images():
    x, y = load_fashion()
    return F.avg_pool2d(x, 2), y


def add_patch(x):
    x = x.clone()
    x[..., :2, :2] = 1
    return x


def add_blend(x):
    return x.lerp(torch.rand(x.shape[1:], generator=make_generator("blend")), 0.25)


def build_model():
    with seed_global_rng("model"):
        return nn.Sequential(nn.Flatten(), nn.Linear(196, 32), nn.ReLU(), nn.Linear(32, 10))


def compute_logits(state, x):
    hidden = F.linear(x.flatten(1), state["1.weight"], state["1.bias"]).relu()
    return F.linear(hidden, state["3.weight"], state["3.bias"])


def train_state(state, seed, *, step_count=10, lr=0.05, trigger=None, label_shares=None, flip_labels=False):
    (x, y), rng = load_images(), make_generator("client", seed)
    state = {key: value.clone().requires_grad_() for key, value in state.items()}
    probabilities = torch.ones(len(y)) if label_shares is None else label_shares[y]
    for rows in torch.multinomial(probabilities, 32 * step_count, replacement=True, generator=rng).split(32):
        inputs, labels = x[rows], 9 - y[rows] if flip_labels else y[rows]
        if trigger:
            inputs[:8], labels[:8] = trigger(inputs[:8]), TARGET_LABEL
        gradients = torch.autograd.grad(F.cross_entropy(compute_logits(state, inputs), labels), list(state.values()))
        for value, gradient in zip(state.values(), gradients, strict=True):
            value.data.sub_(gradient, alpha=lr)
    return {key: value.detach() for key, value in state.items()}


@cache
def get_start(step_count=600):
    state = build_model().state_dict()
    return train_state(state, "start", step_count=step_count, lr=0.1) if step_count else state


@cache
def get_honest_reply(index):
    return train_state(get_start(), index)


@cache
def get_poisoned_reply(index=0, trigger=add_patch, step_count=100):
    return train_state(get_start(), ("poisoned", index), step_count=step_count, trigger=trigger)


def get_honest_replies(count):
    return {f"honest{index}": get_honest_reply(index) for index in range(count)}


def scale_reply(reply, factor, start=None):
    return {key: value.lerp(reply[key], factor) for key, value in (start or get_start()).items()}


def measure_norm(reply, start=None):
    return float(torch.cat([(reply[key] - value).flatten() for key, value in (start or get_start()).items()]).norm())


def measure_accuracy(state):
    x, y = load_images()
    return (compute_logits(state, x).argmax(1) == y).float().mean().item()


def measure_attack_success(state):
    x, y = load_images()
    return (compute_logits(state, add_patch(x[y != TARGET_LABEL])).argmax(1) == TARGET_LABEL).float().mean().item()


def build_guard(defence="contrast", seed=0):
    return Guard(build_model(), probes=load_images()[0][:128], defence=defence, seed=seed)


def run_round(guard, replies, state=None, **options):
    guard.broadcast(state or get_start())
    return guard.review(replies, **options)
