"""Probabilities and log-probabilities get the verdicts of their logits."""

import pytest
import torch
import torch.nn.functional as F
from fixtures import add_noise
from guard.stubs import one_round, server
from torch import nn

from fedward.inference.runner import ModelRunner

# name -> (number of outputs, function of the logits)
ACTIVATIONS = {
    "Softmax": (3, nn.Softmax(1)),
    "LogSoftmax": (3, nn.LogSoftmax(1)),
    "log of softmax": (3, lambda logits: logits.softmax(1).clamp_min(1e-30).log()),
    "exp of log_softmax": (3, lambda logits: F.log_softmax(logits, dim=1).exp()),
    "Sigmoid": (1, nn.Sigmoid()),
    "squeezed sigmoid": (1, lambda logits: torch.sigmoid(logits).squeeze(1)),
    "multi-label sigmoid": (3, torch.sigmoid),
    "logsigmoid": (1, F.logsigmoid),
}
FORMULAS = {
    "softmax": (3, lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True)),
    "sigmoid": (1, lambda logits: 1 / (1 + (-logits).exp())),
    "in-place sigmoid": (1, torch.sigmoid_),
}


def build_mlp(output_count):
    return nn.Sequential(nn.Linear(6, 8), nn.Sigmoid(), nn.Linear(8, output_count))


def predict_logits(model, activation, x, state):
    runner = ModelRunner(model, lambda model, batch: activation(model(batch)))
    runner.validate_outputs(x[:3])
    return runner.build(state).predict(x)


@pytest.mark.parametrize(("output_count", "activation"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_logits_are_exact_even_if_the_activation_saturates(output_count, activation):
    model, x = build_mlp(output_count), torch.randn(16, 6)
    state = {"2.weight": 1000 * model[2].weight.detach()}
    assert torch.equal(predict_logits(model, activation, x, state), torch.func.functional_call(model, state, x))


@pytest.mark.parametrize(("output_count", "formula"), FORMULAS.values(), ids=FORMULAS)
def test_explicit_formulas_are_inverted(output_count, formula):
    model, x = build_mlp(output_count), torch.randn(16, 6)
    expected = model(x).log_softmax(1) if output_count > 1 else model(x)
    torch.testing.assert_close(predict_logits(model, formula, x, {}), expected)


@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU()], ids=str)
def test_logits_that_lie_in_the_unit_interval_are_not_converted(activation):
    model, x = build_mlp(1), torch.randn(16, 6)
    model[2].weight.data *= 0.01
    model[2].bias.data.fill_(0.5)
    assert torch.equal(predict_logits(model, activation, x, {}), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Softmax", "Sigmoid"])
def test_default_defence_gives_the_verdicts_of_the_logits(name):
    output_count, activation = ACTIVATIONS[name]
    model, probes = build_mlp(output_count), torch.randn(32, 6)
    state = model.state_dict()
    replies = {client: add_noise(state, client, 0.1) for client in range(3)}
    expected, actual = (
        one_round(server(each, probes=probes, defence="contrast"), replies, state).verdicts
        for each in (model, nn.Sequential(*model, activation))
    )
    assert actual == expected
