"""The forms in which `trace` takes inputs and probes, on a history of one round."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from fedward import FedwardError, Guard, trace_inputs
from fedward.cli import app

SHAPE = 300, 2


def build_model(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(input_shape[0] * input_shape[1], classes))


def write_history(directory, **options):
    model = build_model(SHAPE, 3)
    guard = Guard(model, defence="none", history_directory=directory, **options)
    guard.review({"a": {key: 2 * value for key, value in guard.broadcast(model.state_dict()).items()}})
    return directory


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return write_history(tmp_path_factory.mktemp("history"), probes=torch.randn(32, *SHAPE))


def run_trace(history, *arguments):
    result = CliRunner().invoke(app, list(map(str, ["trace", history, "--json", *arguments])), catch_exceptions=False)
    return json.loads(result.stdout)


def test_missing_inputs_are_named(history):
    with pytest.raises(FedwardError, match=r"^inputs must be a tensor.*got NoneType"):
        trace_inputs(history, None)


@pytest.mark.parametrize("flag", ["--inputs", "--probes"])
def test_csv_file_gets_advice_on_inputs(history, tmp_path, flag):
    (path := tmp_path / "wrong.csv").write_text("a,b\n1,2\n")
    np.savez(tmp_path / "valid.npz", x=np.ones((2, *SHAPE)))
    with pytest.raises(FedwardError, match=r"wrong\.csv is not an \.npz.*CSV.*np\.savez"):
        run_trace(history, "--inputs", tmp_path / "valid.npz", flag, path)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x.0": (2, *SHAPE), "x.1": (2, 4)}, "must be one tensor, as the probes are"),
        ({"x": (257, *SHAPE)}, "257 inputs, over the limit of 256"),
    ],
)
def test_invalid_inputs_are_named(history, tmp_path, shapes, message):
    np.savez(tmp_path / "wrong.npz", **{key: np.ones(shape) for key, shape in shapes.items()})
    with pytest.raises(FedwardError, match=message):
        run_trace(history, "--inputs", tmp_path / "wrong.npz")


def test_single_input_with_a_long_first_axis_is_not_sampled(history, tmp_path):
    np.savez(tmp_path / "wrong.npz", x=(x := torch.randn(SHAPE)))
    (actual,) = run_trace(history, "--inputs", tmp_path / "wrong.npz")
    assert actual["score"] == pytest.approx(trace_inputs(history, x[None]).clients[0].score)


def test_probes_give_the_input_shape_that_a_history_lacks(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=torch.randn(32, *SHAPE))
    arguments = write_history(tmp_path / "history"), "--inputs", path, "--model", f"{__name__}:build_model"
    assert [each["client"] for each in run_trace(*arguments, "--probes", path)] == ["a"]
    with pytest.raises(FedwardError, match="the history has none; pass --probes and --model"):
        run_trace(*arguments)
