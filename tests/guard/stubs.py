"""Stub defences, and helpers to build and drive a guard."""

from functools import partial

import torch
from fixtures import build_toy_model, make_toy_probes

from fedward import Defence, Guard, PeerGuard, Verdict


class Reject(Defence):
    """Rejects the named clients, and counts how often."""

    clients: tuple[str | int, ...] = ()
    evict: bool = False

    def decide(self, round, scores):
        for client in scores.keys() & set(self.clients):
            round.memory[client] = round.memory.get(client, 0) + 1
            yield Verdict(client, False, f"strike {round.memory[client]}", 0.9, 0.5, 2, self.evict)

    def forget(self, memory, client):
        memory.pop(client, None)


class Slope(Defence):
    """Scores a reply by running it forwards and backwards on random inputs, as real defences do."""

    def scorer(self, round):
        x = round.inputs.scale_from_unit(torch.rand(4, *round.inputs.shape, generator=round.generator()))
        return partial(_compute_gradient_norm, round.subject, round.inputs, x)

    def decide(self, round, scores):
        return [Verdict(client, True, "scored", score) for client, score in scores.items()]


def _compute_gradient_norm(subject, inputs, x, client, reply):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(subject.build(reply)(inputs.complete(x)).square().sum(), x)[0].norm().item()


def server(model=None, **settings):
    return Guard(model or build_toy_model(), **{"probes": make_toy_probes(), "defence": "none", "seed": 0} | settings)


def peer(node, graph, model=None, **settings):
    defaults = {"probes": make_toy_probes(), "defence": "none", "seed": 0}
    return PeerGuard(model or build_toy_model(), node=node, neighbours=graph, **defaults | settings)


def one_round(guard, replies, state=None, **options):
    guard.broadcast(state or build_toy_model().state_dict())
    return guard.review(replies, **options)


def review_constants(guard, replies, **options):
    """Run a round on constant replies. The broadcast is zero, so any state could have been trained from it."""
    return one_round(guard, replies, make_constant_state(0), **options)


def make_constant_state(value):
    """Return the toy model's state with every floating-point number set to `value`."""
    state = build_toy_model().state_dict()
    return {key: torch.full_like(like, value) if like.is_floating_point() else like for key, like in state.items()}


def get_fill_value(state):
    """Return the one value that `state` is filled with."""
    (value,) = {round(v, 5) for like in state.values() if like.is_floating_point() for v in like.flatten().tolist()}
    return value


def scores(review):
    return {client: verdict.score for client, verdict in review.verdicts.items()}
