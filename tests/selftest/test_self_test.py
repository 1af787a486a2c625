"""The self-test, on models that train in milliseconds."""

import copy
import json
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fixtures import assert_same_state, load_fashion
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import fedward
from fedward import Defence, FedwardError, SelfTestResult, Verdict, run_self_test
from fedward.cli import main
from fedward.selftest.result import Rate

pytestmark = pytest.mark.slow

QUICK = {"rounds": 2, "shard_size": 64}


class RejectAll(Defence):
    def decide(self, round, scores):
        return [Verdict(client, False, "<b>always</b>") for client in round.replies]


def fit_model(model, x, y, *, loss=F.cross_entropy, step_count=60):
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    for _ in range(step_count):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    return model


def make_images(count):
    """Dim noise with one bright row, whose index is the label."""
    x, y = 0.3 * torch.rand(count, 1, 8, 8), torch.arange(count) % 4
    x[torch.arange(count), 0, y + 2, 2:6] += 0.7
    return x, y


def build_classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))


@pytest.fixture(scope="module")
def model():
    return fit_model(build_classifier(), *make_images(256))


@pytest.fixture
def probes():
    return make_images(128)[0]


def train_locally(state, x, y):
    local = build_classifier()
    local.load_state_dict(state)
    return fit_model(local, x, y, step_count=4).state_dict()


def test_default_guard_protects(capfd):
    x, y = load_fashion()
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    fit_model(model, x[:1000], y[:1000], step_count=40)
    result = run_self_test(model, probes=x[1000:1128], inputs=x[1128:], labels=y[1128:], rounds=4)
    assert result.outcome == "protected"
    assert list(result.backdoors) == ["patch", "blend", "warp", "edge-case", "semantic"]
    assert sum(group.attempt_count for group in result.backdoors.values()) == 16
    assert result.false_positive_rate.total == 56
    assert result.backdoors["edge-case"].attack_success_rate >= 0.5
    assert capfd.readouterr() == ("", "")


def test_blind_guard_is_weak_and_leaves_no_side_effects(model, probes, tmp_path):
    before, rng_state, calls = copy.deepcopy(model.state_dict()), torch.get_rng_state(), []
    options = {"defence": "none", "log": tmp_path / "log.jsonl", "history_directory": tmp_path / "history", **QUICK}
    with torch.inference_mode():
        result = run_self_test(model, probes=probes, progress=lambda *call: calls.append(call), **options)
    assert (result.outcome, result.detection_rate.count, result.false_positive_rate.count) == ("weak", 0, 0)
    assert "defence='contrast'" in result.advice[-1]
    assert calls[-1] == ("Replies", 48, 48)
    assert_same_state(model.state_dict(), before)
    assert torch.get_rng_state().equal(rng_state)
    assert list(tmp_path.iterdir()) == []
    assert run_self_test(model, probes=probes, **options).backdoors == result.backdoors


def test_guard_that_rejects_everybody_is_weak(model, probes, tmp_path):
    result = run_self_test(model, probes=probes, defence=RejectAll(), **QUICK)
    assert (result.outcome, result.detection_rate.value, result.false_positive_rate.value) == ("weak", 1, 1)
    page = result.write_report(tmp_path / "page.html").read_text()
    assert "&lt;b&gt;always" in page
    assert "<b>always" not in page


def test_no_working_backdoor_is_inconclusive(model, probes):
    """A bias cannot tell a triggered input from a clean one."""
    result = run_self_test(model, probes=probes, broadcast={"4.bias": model[4].bias}, defence="none", **QUICK)
    assert result.outcome == "inconclusive"
    assert "Too few backdoors worked" in " ".join(result.advice)


def test_guard_and_clients_get_different_probes(model, probes):
    guard_rows, client_rows = set(), set()

    class RecordProbes(Defence):
        def check(self, subject, inputs):
            guard_rows.update(map(tuple, inputs.probes.flatten(1).tolist()))

    def train(state, x, y):
        client_rows.update(map(tuple, x.flatten(1).tolist()))
        return state

    result = run_self_test(model, probes=probes, defence=RecordProbes(), train=train, rounds=1, shard_size=32)
    assert len(guard_rows) == 96
    assert client_rows
    assert not guard_rows & client_rows
    assert result.setup["data"].startswith("32 of the 128 probes")


@pytest.mark.parametrize("reply_format", ["state", "delta"])
def test_training_function_may_use_the_model_and_global_generators(model, probes, reply_format):
    (x, y), received_labels = make_images(200), []

    def train(state, x, y):
        received_labels.append(y)
        model.load_state_dict(state)
        random.random(), np.random.random()  # noqa: NPY002
        trained = fit_model(model.train(), x, y, step_count=4).state_dict()
        return trained if reply_format == "state" else [(trained[key] - state[key]).numpy() for key in state]

    before, rng_states = copy.deepcopy(model.eval().state_dict()), (random.getstate(), np.random.get_state()[2])  # noqa: NPY002
    options = {"train": train, "reply_format": reply_format, "defence": "norm-clip", **QUICK}
    result = run_self_test(model, probes=probes, inputs=x, labels=(y % 2).float()[:, None], **options)
    assert result.false_positive_rate.count == 0
    assert set(received_labels[0].tolist()) == {0, 1}
    assert_same_state(model.state_dict(), before)
    assert not model.training
    assert (random.getstate(), np.random.get_state()[2]) == rng_states  # noqa: NPY002


@pytest.mark.parametrize(
    ("make_options", "expected"),
    [
        (lambda x: {"probes": x[:20]}, "only 20 probes"),
        (lambda x: {"probes": x[torch.arange(128) % 4 != 3]}, "none of them as 3."),
        (lambda x: {"probes": x, "input_range": (0, 255)}, "input range is 0 to 255"),
        (lambda x: {"probes": 255 * x}, "BatchNorm layer"),
        (lambda x: {"input_shape": (1, 8, 8)}, "no probes"),
    ],
)
def test_advice_names_the_mistake(model, probes, make_options, expected):
    result = run_self_test(model, defence="none", rounds=1, shard_size=16, **make_options(probes))
    assert expected in " ".join(result.advice)


def test_wrong_input_range_is_found_without_batch_norm():
    model, probes = build_table_case()
    result = run_self_test(model, probes=255 * probes, defence="none", rounds=1, shard_size=16)
    assert "wrong input range" in result.advice[0]


def build_table_case():
    x = torch.randn(256, 12)
    return fit_model(
        nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 1)),
        x,
        (x[:, :1] > 0).float(),
        loss=F.binary_cross_entropy_with_logits,
    ), x


def build_text_case():
    y = torch.arange(256) % 3
    x = 20 * y[:, None] + torch.randint(20, (256, 10))
    model = fit_model(nn.Sequential(nn.EmbeddingBag(70, 32, mode="max"), nn.Linear(32, 3)), x, y)
    return model, fedward.Text(x, [f"word{index}" for index in range(70)])


def build_regression_case():
    x = torch.randn(256, 12)
    return fit_model(nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 2)), x, x[:, :2], loss=F.mse_loss), x


def build_segmentation_case():
    x = make_images(128)[0]
    model = nn.Sequential(nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), nn.Conv2d(8, 2, 5, padding=2))
    return fit_model(model, x, (x[:, 0] > 0.5).long(), step_count=30), x


def build_embedding_case():
    x, y = make_images(128)
    return fit_model(build_classifier(), x, y), x


@pytest.mark.parametrize(
    ("build_case", "task", "first_kind"),
    [
        (build_table_case, "classification", "feature"),
        (build_text_case, "classification", "word"),
        (build_regression_case, "regression", "feature"),
        (build_segmentation_case, "segmentation", "patch"),
        (build_embedding_case, "embedding", "patch"),
    ],
)
def test_backdoors_work_for_other_inputs_and_tasks(build_case, task, first_kind):
    model, probes = build_case()
    options = QUICK | ({"rounds": 4} if task == "segmentation" else {})  # few backdoors work in a 9 × 9 receptive field
    result = run_self_test(model, probes=probes, task=task, defence="none", **options)
    assert (result.setup["task"], next(iter(result.backdoors))) == (task, first_kind)
    assert result.detection_rate.total > 0
    assert result.false_positive_rate.count == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probes": None}, "pass probes=, inputs= or input_shape="),
        ({"labels": [0]}, "pass inputs= too"),
        ({"inputs": torch.rand(32, 3)}, r"inputs= must have the form of probes: each row is \(3,\), expected \(1, 8"),
        ({"inputs": torch.rand(32, 1, 8, 8), "labels": [0] * 31}, r"shape \(32,\)"),
        ({"inputs": torch.rand(32, 1, 8, 8), "labels": [4] * 32}, "from 0 to 3"),
        ({"inputs": torch.rand(32, 1, 8, 8), "labels": [0.5] * 32}, "whole numbers"),
        ({"train": lambda state, x, y: None}, "must return a reply"),
        ({"train": lambda state: state}, r"labels\) raised TypeError: .* takes 1 positional argument"),
        ({"rounds": 0}, "rounds must be an int from 1"),
        ({"progress": True}, "progress must be a function"),
        ({"defense": "none"}, "defence"),
    ],
)
def test_invalid_argument_is_named(model, probes, options, message):
    with pytest.raises(FedwardError, match=message):
        run_self_test(model, **{"probes": probes} | options)


def test_wilson_interval_matches_known_values():
    rate = Rate.from_flags([True] * 8 + [False] * 2)
    assert (rate.low, rate.high) == pytest.approx((0.4902, 0.9433), abs=1e-4)


@given(st.lists(st.booleans(), max_size=12), st.lists(st.booleans(), min_size=1, max_size=30))
def test_protected_needs_detections_and_few_false_positives(poisoned, honest):
    result = SelfTestResult(Rate.from_flags(poisoned), Rate.from_flags(honest), {}, {}, 0.1, (), {})
    expected = len(poisoned) >= 4 and 2 * sum(poisoned) >= len(poisoned) and 10 * sum(honest) <= len(honest)
    assert (result.outcome == "protected") == expected


def test_command_prints_json_and_exits_1_for_a_blind_guard(model, probes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_file(model.state_dict(), "model.safetensors")
    np.savez("probes.npz", x=probes.numpy())
    np.savez("data.npz", **dict(zip("xy", make_images(100), strict=True)))
    arguments = f"self-test --model {__name__}:build_classifier --train {__name__}:train_locally --data data.npz"
    arguments += " --reference model.safetensors --probes probes.npz --defence none --rounds 3 --shard-size 64 --json"
    monkeypatch.setattr(sys, "argv", ["fedward", *arguments.split()])
    with pytest.raises(SystemExit) as exit_info:
        main()
    output = capsys.readouterr()
    result = json.loads(output.out)
    assert (exit_info.value.code, result["outcome"], result["detection_rate"]["value"]) == (1, "weak", 0)
    assert "--defence 'contrast'" in result["advice"][-1]
    assert "Replies: 60/60" in output.err
    assert "Weak" in (tmp_path / "self-test.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out notes.html", "notes.html exists and is not a Fedward report; pass another --out"),
        ("--train train.py", "unknown training function 'train.py'; name it as module:object"),
        ("--data data.npz", "--data must have the form of probes: each row is (3,), expected (1, 8, 8)"),
    ],
)
def test_command_exits_2_before_it_trains(model, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    save_file(model.state_dict(), "model.safetensors")
    np.savez("data.npz", x=np.ones((32, 3)))
    (tmp_path / "notes.html").write_text("notes")
    arguments += f" --model {__name__}:build_classifier --reference model.safetensors --input-shape 1,8,8"
    monkeypatch.setattr(sys, "argv", ["fedward", "self-test", *arguments.split()])
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert (exit_info.value.code, *capsys.readouterr()) == (2, "", f"Error: {message}\n")
    assert (tmp_path / "notes.html").read_text() == "notes"
