"""A reply that was not trained from the broadcast never reaches the model, and honest training always passes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fixtures import add_noise, assert_same_state
from guard.stubs import Reject, one_round, peer, server
from torch import nn


def build_mlp():
    return nn.Sequential(nn.Linear(20, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))


def map_state(function, *states):
    return {
        key: function(*(state[key] for state in states)) if value.is_floating_point() else value
        for key, value in states[0].items()
    }


def train_state(model, step_count=10, optimizer_type=torch.optim.SGD, **options):
    model = copy.deepcopy(model)
    optimizer = optimizer_type(model.parameters(), **{"lr": 0.05} | options)
    for x in torch.randn(step_count, 32, 20):
        optimizer.zero_grad()
        F.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
        optimizer.step()
    return model.state_dict()


def review_reply(model, reply, **settings):
    guard = server(model, probes=torch.randn(8, 20), **{"defence": Reject()} | settings)
    return one_round(guard, {"a": reply, "b": reply}, model.state_dict())


# name -> (function of the trained and the broadcast state, part of the reason)
FOREIGN_STATES = {
    "delta": (lambda trained, sent: map_state(torch.sub, trained, sent), "reply_format='delta'"),
    "negated delta": (lambda trained, sent: map_state(torch.sub, sent, trained), "reply_format='delta'"),
    "zeros": (lambda trained, sent: map_state(torch.zeros_like, sent), "reply_format='delta'"),
    "another initialisation": (lambda trained, sent: build_mlp().state_dict(), "load_state_dict"),
    "another run": (lambda trained, sent: train_state(build_mlp()), "another checkpoint"),
    "weighted by share": (lambda trained, sent: map_state(lambda value: value / 10, trained), "without weighting"),
    "weighted by count": (lambda trained, sent: map_state(lambda value: value * 50, trained), "without weighting"),
    "negated": (lambda trained, sent: map_state(torch.neg, trained), "broadcast times -"),
}


@pytest.mark.parametrize(("make_reply", "cause"), FOREIGN_STATES.values(), ids=FOREIGN_STATES)
def test_foreign_state_is_rejected_even_if_every_reply_is_one(make_reply, cause):
    model = build_mlp()
    review = review_reply(model, make_reply(train_state(model), model.state_dict()), observe_only=True)
    assert review.accepted == []
    assert cause in review.verdicts["a"].reason
    assert_same_state(review.state, model.state_dict())


def test_wrong_reply_format_is_rejected_even_without_a_defence():
    trained = train_state(model := build_mlp())
    delta = map_state(torch.sub, trained, model.state_dict())
    assert "reply_format='delta'" in review_reply(model, delta, defence="none").verdicts["a"].reason
    review = review_reply(model, trained, defence="none", reply_format="delta")
    assert "reply_format='state'" in review.verdicts["a"].reason


def build_zero_initialized(model):
    nn.init.zeros_(model[-1].weight)
    return model


HONEST_TRAINING = {
    "high learning rate": (build_mlp, {"step_count": 40, "optimizer_type": torch.optim.Adam, "lr": 0.1}),
    "weight decay": (build_mlp, {"step_count": 40, "lr": 0.1, "weight_decay": 0.3}),
    "zero-initialised head": (lambda: build_zero_initialized(build_mlp()), {}),
    "converged linear model": (lambda: nn.Linear(20, 4), {"step_count": 60, "lr": 1, "weight_decay": 0.03}),
    "zero-initialised linear model": (lambda: build_zero_initialized(nn.Sequential(nn.Linear(20, 4))), {}),
}


@pytest.mark.parametrize("reply_format", ["state", "delta"])
@pytest.mark.parametrize(("build_model", "options"), HONEST_TRAINING.values(), ids=HONEST_TRAINING)
def test_training_from_scratch_passes(build_model, options, reply_format):
    model = build_model()
    guard = server(model, probes=torch.randn(8, 20), defence=Reject(), reply_format=reply_format)
    for _ in range(3):
        sent, trained = guard.broadcast(model.state_dict()), train_state(model, **options)
        review = guard.review({"a": map_state(torch.sub, trained, sent) if reply_format == "delta" else trained})
        assert review.accepted == ["a"], review.verdicts["a"].reason
        model.load_state_dict(review.state)


def test_pruned_reply_passes():
    model = build_mlp()
    pruned = map_state(lambda value: value * (torch.rand_like(value) < 0.1), train_state(model))
    assert review_reply(model, pruned).rejected == []


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_normalized_embeddings_pass(max_norm):
    model = nn.Sequential(nn.Embedding(8, 128, max_norm=max_norm), nn.Flatten(), nn.Linear(256, 4))
    state = model.state_dict()
    reply = add_noise(state, 0, 0.1 if max_norm else 0.002) | {"0.weight": F.normalize(state["0.weight"])}
    guard = server(model, probes=torch.arange(8).view(4, 2), defence=Reject())
    assert one_round(guard, {"a": reply}, state).rejected == []


def test_peer_accepts_another_initialisation_but_no_delta():
    own = (model := build_mlp()).state_dict()
    received = {"other": build_mlp().state_dict(), "delta": map_state(torch.sub, add_noise(own, 0), own)}
    node = peer(0, {sender: [0] for sender in received}, model, probes=torch.randn(8, 20), defence=Reject())
    node.inspect(own, received)
    review = node.review()
    assert review.accepted == ["other"]
    assert "delta" in review.verdicts["delta"].reason.removeprefix("the reply of 'delta'")
