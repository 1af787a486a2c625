import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from fedward.inference.copying import copy_module


class SharedStateModel(nn.Module):
    """Shares a layer, a weight and an empty table, and hooks a method of its own."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.again, self.last.weight = self.first, self.first.weight
        self.seen = self.last.seen = {}
        self.last.register_forward_hook(self.record_output)

    def record_output(self, layer, inputs, output):
        layer.seen["output"] = output.detach()

    def forward(self, x):
        return self.last(self.again(self.first(x)))


def test_copy_preserves_internal_sharing_and_is_independent():
    clone = copy_module(model := SharedStateModel())
    assert clone.again is clone.first is not model.first
    assert clone.last.weight is clone.first.weight is not model.first.weight
    clone(torch.ones(4))
    assert (list(clone.seen), model.seen) == (["output"], {})
    clone.first.register_forward_pre_hook(lambda layer, inputs: 1 / 0)
    model(torch.ones(4))


@pytest.mark.parametrize(
    "build_model",
    [
        SharedStateModel,
        lambda: nn.TransformerEncoderLayer(4, 2, 8),
        lambda: nn.Sequential(spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4)),
        lambda: nn.GRU(4, 4),
    ],
)
def test_copy_matches_deepcopy(build_model):
    model, x = build_model().eval(), torch.randn(3, 4)
    clone, expected = copy_module(model), copy.deepcopy(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert torch.equal(clone(x)[0], expected(x)[0])
