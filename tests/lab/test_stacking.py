"""Stacks of clients, their assignment to workers, and the fused optimiser step."""

import copy
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lab.small import read_outputs, small
from torch import nn

from fedward.lab.config.settings import Training
from fedward.lab.simulation.assignment import assign_stacks, build_stacks
from fedward.lab.simulation.context import get_context
from fedward.lab.simulation.tasks import train_client
from fedward.lab.study import run_experiment
from fedward.lab.training.loop import cross_entropy, run_optimiser, train_model


def make_context(shard_sizes, **changes):
    """Return a context in which client 0 attacks."""
    return SimpleNamespace(
        experiment=small(model__name="mlp", training__batch_size=4, **changes),
        device=torch.device("cpu"),
        shards=list(map(range, shard_sizes)),
        get_role=lambda client: "honest" if client else "attacker",
    )


@pytest.mark.parametrize(
    "options", [{}, {"data__name": "series", "attack__trigger": "zigzag"}], ids=["labels", "forecasts"]
)
def test_stacked_clients_match_separate_ones(options):
    experiment = small(model__name="mlp", model__width=8, training__batch_size=6, **options)
    context, shards = get_context(experiment), torch.arange(30).view(3, 10)
    models = [context.make_model() for _ in shards]
    models[1].load_state_dict({key: value * 0.9 for key, value in models[1].state_dict().items()})
    stack = context.get_model_stack(len(shards))
    stack.load_states([model.state_dict() for model in models])
    stack.train([context.make_loader(rows, int(rows[0])) for rows in shards], experiment.training)
    for model, rows in zip(models, shards, strict=True):
        train_model(model, context.make_loader(rows, int(rows[0])), experiment.training)
    torch.testing.assert_close(stack.copy_states(), [dict(model.state_dict()) for model in models])


def test_only_honest_clients_with_equal_batches_are_stacked():
    sizes = [20, 20, 20, 9, 30, 9]
    assert build_stacks(make_context(sizes), range(6)) == [[0], [1, 2], [3, 5], [4]]
    assert build_stacks(make_context(sizes, training__steps=2), range(6)) == [[0], [1, 2, 4], [3, 5]]
    assert build_stacks(make_context(sizes, mode="peers"), range(3)) == [[0], [1], [2]]


@given(st.lists(st.integers(2, 6), min_size=1, max_size=40), st.integers(1, 8), st.sampled_from([1, 2**24, 2**30]))
def test_each_stack_is_assigned_once(sizes, worker_count, model_bytes):
    stacks = build_stacks(context := make_context(sizes), range(len(sizes)))
    tasks = assign_stacks(context, stacks, worker_count, model_bytes)
    assert all(tasks)
    assert len(tasks) >= min(worker_count, len(stacks))
    assert sorted(stack for task in tasks for stack in task) == sorted(stacks)
    assert sorted(client for stack in stacks for client in stack) == list(range(len(sizes)))


@pytest.mark.slow
def test_stacked_run_does_not_depend_on_the_number_of_workers(tmp_path):
    for workers in (1, 2):
        experiment = small(model__name="mlp", data__alpha="iid", clients__count=12, rounds=2, workers=workers)
        run_experiment(experiment, tmp_path / str(workers))
    assert read_outputs(tmp_path / "1") == read_outputs(tmp_path / "2")


def test_step_is_correct_for_any_memory_layout():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Conv2d(3, 4, 2), nn.Flatten())
    model[1].to(memory_format=torch.channels_last)
    expected, plan = copy.deepcopy(model), Training(lr=0.1)
    x, y = torch.randn(4, 2, 3, 3).to(memory_format=torch.channels_last), torch.arange(4)
    momenta = []
    for _ in range(3):
        run_optimiser(model, [(0, (x, y))], plan, momenta=momenta)
        momenta = [momentum.contiguous() for momentum in momenta]  # as after a resume
    optimiser = torch.optim.SGD(expected.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    for _ in range(3):
        optimiser.zero_grad()
        cross_entropy(expected, x, y).backward()
        optimiser.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_bfloat16_approximates_the_float32_update():
    updates = []
    for precision in ("float32", "bfloat16"):
        experiment = small(model__name="mlp", attack__name="none", training__steps=1, training__precision=precision)
        start = get_context(experiment).make_model().state_dict()
        updates.append(train_client(experiment, 1, 0, start, {}).state["5.weight"] - start["5.weight"])
    assert updates[1].dtype == torch.float32
    assert 0 < updates[0].dist(updates[1]) < 0.05 * updates[0].norm()


@pytest.mark.parametrize("attack", ["chameleon", "low-energy", "3dfed"])
def test_attack_with_its_own_loss_trains_in_bfloat16(attack):
    weights = []
    for precision in ("float32", "bfloat16"):
        settings = {"attack__name": attack, "attack__start": 1, "training__steps": 1, "training__precision": precision}
        context = get_context(experiment := small(model__name="mlp", **settings))
        start, attacker = context.make_model().state_dict(), min(context.attackers)
        weights.append(train_client(experiment, 1, attacker, start, {}).state["1.weight"])
    assert 0 < weights[0].dist(weights[1]) < 0.05 * weights[0].norm()
