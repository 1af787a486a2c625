import copy
from dataclasses import replace

import pytest
import torch
from fixtures import SHAPE, assert_same_state, build_toy_model
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedward.core.seeding import make_generator
from fedward.data.dataset import Dataset, Examples
from fedward.lab.config.settings import Data, Training
from fedward.lab.training.loop import BatchLoader, cross_entropy, iterate_batches, train_model


def make_loader(size, classes=4, **settings):
    x = torch.randint(256, (size, *SHAPE), generator=make_generator("images"), dtype=torch.uint8)
    examples = Examples(x, torch.arange(size) % classes)
    return BatchLoader(
        examples, Dataset(examples, examples, ("a", "b"), (0.5,), (0.25,)), Data(**settings), make_generator("feed")
    )


@given(size=st.integers(2, 70), batch_size=st.integers(2, 64))
def test_epoch_has_each_example_once_and_no_batch_of_one(size, batch_size):
    labels = [y for _, y in make_loader(size, classes=size).iterate_inputs(batch_size)]
    assert sorted(torch.cat(labels).tolist()) == list(range(size))
    assert min(map(len, labels)) > 1


def test_steps_continue_across_epochs():
    assert [epoch for epoch, _ in iterate_batches(make_loader(8), Training(steps=5, epochs=1, batch_size=4))] == [
        0,
        0,
        1,
        1,
        2,
    ]


def test_transform_runs_between_augmentation_and_normalisation():
    loader = replace(
        make_loader(16, crop=3, flip=True), transform=lambda x, y: (x.index_fill(3, torch.tensor(0), 1), y)
    )
    ((x, _),) = loader.iterate_inputs(16)
    assert (x[..., 0] == 2).all()


def test_loop_matches_pytorch_sgd_and_scheduler():
    model, plan = build_toy_model(), Training(epochs=3, batch_size=8, lr=0.1, milestones=(1, 2))
    expected, loader = copy.deepcopy(model), make_loader(20)
    train_model(model, make_loader(20), plan)
    optimiser = torch.optim.SGD(expected.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimiser, [1, 2], 0.3)
    for _ in range(3):
        for x, y in loader.iterate_inputs(8):
            optimiser.zero_grad()
            cross_entropy(expected, x, y).backward()
            optimiser.step()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_momentum_persists_across_calls():
    continuous, resumed, loader, momenta = build_toy_model(), build_toy_model(), make_loader(20), []
    train_model(continuous, make_loader(20), Training(epochs=2))
    for _ in range(2):
        train_model(resumed, loader, Training(epochs=1), momenta=momenta)
    assert_same_state(continuous.state_dict(), resumed.state_dict())


@pytest.mark.parametrize("size", [5, 65])
def test_only_selected_parameters_train(size):
    model, before = build_toy_model(), build_toy_model()
    model.unused = nn.Parameter(torch.zeros(1))
    train_model(model, make_loader(size), Training(), parameters=[model[-1].bias, model.unused])
    changed = [key for key, weight in before.named_parameters() if not weight.equal(model.get_parameter(key))]
    assert changed == ["9.bias"]
