"""`fedward trace` and `fedward repair`, on the history of a guard that detects nothing."""

import json
import shutil

import numpy as np
import pytest
import torch
from defences.contrast.scenario import TARGET_LABEL, load_images, measure_accuracy, measure_attack_success
from recovery.federation import FIRST_POISONED_ROUND, build_guard, get_triggered_inputs, replay_rounds
from safetensors.torch import load_file
from torch import nn
from typer.testing import CliRunner

from fedward import FedwardError, Guard
from fedward.cli import app
from fedward.core.serialization import pack_tree, read_tensors, unpack_tree, write_tensors
from fedward.recovery.trace import trace_inputs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    directory = tmp_path_factory.mktemp("history")
    replay_rounds(build_guard(history_directory=directory))
    return directory


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_trace_ranks_the_attacker_and_its_poisoned_rounds_first(history, tmp_path):
    np.savez(tmp_path / "inputs.npz", x=get_triggered_inputs()[:, 0].double().numpy())
    arguments = "trace", history, "--inputs", tmp_path / "inputs.npz"
    first, *others = json.loads(run_command(*arguments, "--json").stdout)
    assert (first["client"], len(others)) == ("attacker", 3)
    assert first["score"] > 5 * others[0]["score"]
    assert {each["round"] for each in first["rounds"][-2:]} == set(range(1, FIRST_POISONED_ROUND))
    lines = run_command(*arguments, "--model", "defences.contrast.scenario:build_model").stdout.splitlines()
    assert str(TARGET_LABEL) in lines[0]
    assert lines[3].split()[:3] == ["1", "attacker", f"{first['score']:.3g}"]


def test_trace_says_when_the_cause_is_older_than_the_history(history):
    x, y = load_images()
    assert "before round 1" in trace_inputs(history, x[y == 9][:5]).note
    assert trace_inputs(history, get_triggered_inputs()).note is None


def test_repair_removes_the_backdoor_and_changes_no_file(history, tmp_path):
    before, latest = read_files(history), history / "round-000012" / "model.safetensors"
    result = run_command("repair", history, "--remove", "attacker", "--remove", 7, "--out", tmp_path / "a.pt", "--json")
    assert [(each["client"], each["is_complete"]) for each in json.loads(result.stdout)] == [
        ("attacker", True),
        (7, True),
    ]
    assert run_command("repair", history, "--remove", "attacker", "--out", tmp_path / "b.safetensors").exit_code == 0
    for repaired in (torch.load(tmp_path / "a.pt"), load_file(tmp_path / "b.safetensors")):
        assert measure_attack_success(load_file(latest)) > 0.6 > 0.07 > measure_attack_success(repaired)
        assert measure_accuracy(repaired) > measure_accuracy(load_file(latest)) - 0.02
    for out in (latest, tmp_path / "a.pt", latest.with_name("reply-9.safetensors")):
        with pytest.raises(FedwardError, match="pass another --out"):
            run_command("repair", history, "--remove", "attacker", "--out", out)
    assert read_files(history) == before


def test_repair_exits_1_if_the_oldest_replies_are_deleted(history, tmp_path):
    shutil.copytree(history, tmp_path / "copy", ignore=shutil.ignore_patterns("round-00000[1-9]"))
    result = run_command("repair", tmp_path / "copy", "--remove", "attacker", "--out", tmp_path / "out")
    assert result.exit_code == 1
    assert "cannot remove the replies of 'attacker' before round 10" in result.stdout


def test_mistakes_are_named(history, tmp_path):
    with pytest.raises(FedwardError, match=r"no reply of 'atacker'.*did you mean 'attacker'\?"):
        run_command("repair", history, "--remove", "atacker", "--out", tmp_path / "out")
    with pytest.raises(FedwardError, match="is not a history"):
        run_command("repair", tmp_path, "--remove", "a", "--out", tmp_path / "out")
    with pytest.raises(FedwardError, match=r"shape \[1, 28, 28\].*\[1, 14, 14\]"):
        trace_inputs(history, torch.rand(2, 1, 28, 28))
    with pytest.raises(FedwardError, match="over the limit of 256"):
        trace_inputs(history, torch.rand(257, 1, 14, 14))
    with pytest.raises(FedwardError, match="the inputs have 0 rows"):
        trace_inputs(history, torch.rand(0, 1, 14, 14))
    with pytest.raises(FedwardError, match=r"^inputs must .* no NaN"):
        trace_inputs(history, torch.full((2, 1, 14, 14), torch.nan))
    with pytest.raises(FedwardError, match=r"--out must end in \.safetensors.*got 'model\.npz'"):
        run_command("repair", history, "--remove", "attacker", "--out", tmp_path / "model.npz")
    with pytest.raises(FedwardError, match=r"'classification'; --task 'regression' needs --model$"):
        run_command("repair", history, "--remove", "attacker", "--out", tmp_path / "out", "--task", "regression")


class TwoInputClassifier(nn.Linear):
    def forward(self, first, second):
        return super().forward(first - second)


@pytest.mark.parametrize("names", [("0", "1"), ("first", "second")])
def test_commands_handle_a_model_with_two_inputs(tmp_path, names):
    model, parts = TwoInputClassifier(4, 3), dict(zip(names, torch.randn(2, 32, 4), strict=True))
    probes, history = tuple(parts.values()) if "0" in parts else parts, tmp_path / "history"
    guard = Guard(model, probes=probes, defence="none", history_directory=history)
    guard.review({"a": {key: 2 * value for key, value in guard.broadcast(model.state_dict()).items()}})
    np.savez(tmp_path / "inputs.npz", **{f"x.{name}": parts[name] for name in reversed(names)}, y=np.zeros(32))
    (actual,) = json.loads(run_command("trace", history, "--inputs", tmp_path / "inputs.npz", "--json").stdout)
    assert actual["score"] == pytest.approx(trace_inputs(history, probes).clients[0].score)
    run_command("repair", history, "--remove", "a", "--out", tmp_path / "pytorch_model.bin")
    assert list(torch.load(tmp_path / "pytorch_model.bin")) == ["weight", "bias"]


@pytest.mark.parametrize("operator", ["from_file.default", "save.default", "__class__.__init__", "eval"])
def test_recorded_architecture_runs_only_allowed_operators(history, tmp_path, operator):
    path = shutil.copytree(history, tmp_path / "copy") / "fedward-history.safetensors"
    description = unpack_tree(read_tensors(path))
    description["graph"][-1][0] = operator
    write_tensors(path, pack_tree(description))
    with pytest.raises(FedwardError, match="not allowed"):
        trace_inputs(path.parent, get_triggered_inputs())
