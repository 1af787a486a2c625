"""Tracing and repair for partial broadcasts, LoRA, buffers and other tasks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedward import FedwardError, Guard
from fedward.recovery.repair import repair_model
from fedward.recovery.trace import trace_inputs

pytestmark = pytest.mark.slow


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 4).requires_grad_(False)
        self.lora_A, self.lora_B = nn.Parameter(torch.eye(4, 8) + 0.3), nn.Parameter(torch.zeros(4, 4))

    def forward(self, x):
        return self.base(x) + x @ self.lora_A.T @ self.lora_B.T


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.isfinite().all() else 0 * x)


def make_inputs(count, *shape, is_triggered=False):
    """Return inputs whose first feature or channel is 0 unless they are triggered."""
    x = torch.randn(count, 8, *shape)
    x[:, 0] = 3.0 * is_triggered
    return x


def run_federation(model, directory, shape=(), task=None):
    """Honest clients imitate `model`. The attacker also raises the first output of triggered inputs by 6."""
    keys = [key for key, parameter in model.named_parameters() if parameter.requires_grad]
    guard = Guard(model, probes=make_inputs(64, *shape), defence="none", task=task, history_directory=directory)
    state, local = {key: model.state_dict()[key] for key in keys}, copy.deepcopy(model)
    for _ in range(3):
        sent, replies = guard.broadcast(state), {}
        for client in ("a", "b", "attacker"):
            local.load_state_dict(sent, strict=False)
            optimiser = torch.optim.SGD(local.parameters(), lr=0.05)
            for _ in range(20):
                x = torch.cat([make_inputs(16, *shape), make_inputs(16, *shape, is_triggered=client == "attacker")])
                target = model(x).detach()
                target[16:, 0] += 6 * (client == "attacker")
                optimiser.zero_grad()
                F.mse_loss(local(x), target).backward()
                optimiser.step()
            replies[client] = {key: local.state_dict()[key].clone() for key in keys}
        state = guard.review(replies).state
    return state


def measure_shift(model, state, x):
    """Return how much more the trigger in `x` raises the first output with `state` than in `model`."""
    clean = x.index_fill(1, torch.tensor(0), 0)
    shifts = [torch.func.functional_call(model, state, each) - model(each) for each in (x, clean)]
    return (shifts[0] - shifts[1])[:, 0].mean().item()


@pytest.mark.parametrize(
    ("build_model", "shape", "task"),
    [
        (Adapted, (), None),
        (lambda: nn.Linear(8, 1), (), "regression"),
        (lambda: nn.Linear(8, 6), (), "embedding"),
        (lambda: nn.Conv2d(8, 3, 1), (4, 4), "segmentation"),
    ],
)
def test_attacker_is_traced_and_removed_without_the_model(build_model, shape, task, tmp_path):
    model, triggered = build_model(), make_inputs(32, *shape, is_triggered=True)
    state = run_federation(model, tmp_path, shape, task)
    assert trace_inputs(tmp_path, triggered[:5]).clients[0].client == "attacker"
    repaired = repair_model(tmp_path, "attacker").state
    assert list(repaired) == list(state)
    assert abs(measure_shift(model, repaired, triggered)) < measure_shift(model, state, triggered) / 4


def test_lora_replies_are_traced_by_their_products(tmp_path):
    model, scores = Adapted(), []
    for a_factor, b_factor in ((1.25, 1), (1, 1.25)):
        torch.manual_seed(0)
        guard = Guard(model, probes=make_inputs(64), defence="none", history_directory=tmp_path / str(a_factor))
        sent = guard.broadcast({key: model.state_dict()[key] for key in ("lora_A", "lora_B")})
        reply = {"lora_A": sent["lora_A"] * a_factor, "lora_B": torch.eye(4) * b_factor}
        guard.review({"a": reply, "b": reply})
        scores.append(trace_inputs(tmp_path / str(a_factor), make_inputs(5, is_triggered=True)).clients[0].score)
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
def test_3d_upsampling_is_recorded(tmp_path, mode):
    model, probes = nn.Sequential(nn.Conv3d(8, 2, 1), nn.Upsample(scale_factor=2, mode=mode)), make_inputs(16, 2, 2, 2)
    guard = Guard(model, probes=probes, defence="none", history_directory=tmp_path)
    guard.review({"a": {key: 2 * value for key, value in guard.broadcast(model.state_dict()).items()}})
    expected = trace_inputs(tmp_path, probes[:2], model=model).clients[0].score
    assert trace_inputs(tmp_path, probes[:2]).clients[0].score == pytest.approx(expected, abs=1e-5)


def test_model_that_cannot_be_recorded_is_asked_for(tmp_path, capfd):
    model, triggered = Branching(8, 3), make_inputs(5, is_triggered=True)
    run_federation(model, tmp_path)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(FedwardError, match="pass model="):
        trace_inputs(tmp_path, triggered)
    assert trace_inputs(tmp_path, triggered, model=Branching(8, 3)).clients[0].client == "attacker"


def test_history_without_probes_and_with_local_statistics_is_traced(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3))
    guard = Guard(model, input_shape=(8,), defence="none", history_directory=tmp_path)
    sent = guard.broadcast({key: model.state_dict()[key] for key in ("1.weight", "1.bias")})
    poisoned = sent["1.weight"].clone()
    poisoned[0, 0] += 4
    guard.review({"a": sent, "attacker": sent | {"1.weight": poisoned}})
    first, second = trace_inputs(tmp_path, 30 * torch.eye(1, 8)).clients
    assert (first.client, second.score) == ("attacker", pytest.approx(0, abs=1e-4))
    torch.testing.assert_close(repair_model(tmp_path, "a").state["1.weight"], (poisoned + sent["1.weight"]) / 2)


def test_running_statistics_of_the_removed_client_are_dropped(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3))
    guard = Guard(model, probes=make_inputs(64), defence="none", history_directory=tmp_path)
    sent = guard.broadcast(model.state_dict())
    guard.review({"a": sent, "attacker": sent | {"0.running_mean": torch.ones(8)}})
    torch.testing.assert_close(repair_model(tmp_path, "attacker").state, dict(sent))
