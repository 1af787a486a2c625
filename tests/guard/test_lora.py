"""Norms, updates and clipping of LoRA adapters are those of the product."""

import pytest
import torch
from guard.stubs import one_round, server
from torch import nn

from fedward import Defence


class Adapter(nn.Module):
    scaling = 2.0

    def __init__(self, width=12, rank=3, zero_init=False):
        super().__init__()
        self.lora_A = nn.Parameter(torch.randn(rank, width) / 4)
        self.lora_B = nn.Parameter(torch.zeros(width, rank) if zero_init else torch.randn(width, rank) / 4)

    def forward(self, x):
        return x @ compute_product(vars(self)["_parameters"]).T


class Clip(Defence):
    bound: float = 1e9

    def transform(self, round, accepted, weights):
        ROUNDS.append(round)
        return {client: round.clip_update(reply, self.bound) for client, reply in accepted.items()}, weights


ROUNDS = []


def compute_product(state):
    return Adapter.scaling * state["lora_B"] @ state["lora_A"]


def perturb_state(state):
    return {key: value + 0.05 * torch.randn_like(value) for key, value in state.items()}


def refactorize(state):
    mixing = 3 * torch.linalg.qr(torch.randn(3, 3)).Q
    return {"lora_A": mixing @ state["lora_A"], "lora_B": state["lora_B"] @ mixing.inverse()}


def review_replies(model, replies, state=None, **settings):
    guard = server(model, probes=torch.randn(8, len(model.lora_B)), defence=Clip(**settings))
    return one_round(guard, replies, state or model.state_dict()), ROUNDS.pop()


@pytest.mark.parametrize("width", [12, 300])
def test_norms_and_inner_products_are_those_of_the_products(width):
    state = (model := Adapter(width)).state_dict()
    replies = {0: perturb_state(state), 1: perturb_state(state)}
    _, round = review_replies(model, replies | {2: refactorize(replies[0])})
    expected = torch.stack([(compute_product(replies[c]) - compute_product(state)).flatten() for c in (0, 1, 0)])
    updates = round.updates()
    assert updates.shape == (3, 144 if width == 12 else 18**2)
    torch.testing.assert_close(updates @ updates.T, expected @ expected.T, rtol=1e-3, atol=1e-3)
    assert list(map(round.norm, round.replies.values())) == pytest.approx(expected.norm(dim=1).tolist(), rel=1e-4)


@pytest.mark.parametrize("factor", [0.0, 0.3, 2.0])
@pytest.mark.parametrize("zero_init", [False, True])
def test_scaling_gives_the_best_approximation_of_the_scaled_product(factor, zero_init):
    state = (model := Adapter(zero_init=zero_init)).state_dict()
    reply = perturb_state(state)
    _, round = review_replies(model, {0: reply})
    left, values, right = torch.linalg.svd(compute_product(state).lerp(compute_product(reply), factor))
    scaled = dict(round.scale_update(reply, factor))
    torch.testing.assert_close(compute_product(scaled), left[:, :3] * values[:3] @ right[:3], rtol=0, atol=1e-3)
    torch.testing.assert_close(dict(round.scale_update(refactorize(reply), factor)), scaled, rtol=0, atol=1e-3)


def test_a_factor_that_is_not_broadcast_is_read_from_the_model():
    state = {"lora_B": (model := Adapter()).lora_B.detach()}
    reply = perturb_state(state)
    norm = 2 * ((reply["lora_B"] - state["lora_B"]) @ model.lora_A).norm().item()
    review, _ = review_replies(model, {0: reply}, state, bound=norm / 4)
    assert review.verdicts[0].evidence["clip_factor"] == pytest.approx(0.25, rel=1e-3)


def test_a_large_factor_with_a_zero_product_does_not_reach_the_average():
    state = (model := Adapter(zero_init=True)).state_dict()
    honest = state | {"lora_B": 0.05 * torch.randn(12, 3)}
    attacker = state | {"lora_A": 50 * state["lora_A"].sign()}
    review, _ = review_replies(model, {"honest": honest, "attacker": attacker})
    assert review.accepted == ["attacker", "honest"]
    assert torch.equal(review.replies["honest"]["lora_A"], honest["lora_A"])
    torch.testing.assert_close(compute_product(review.state), compute_product(honest) / 2)
