import json
import shlex
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from fedward.cli import app
from fedward.lab.config.plugins import build_attack, build_defences
from fedward.lab.experiment_file import parse_factors, read_experiment

EXAMPLES = Path(__file__).parents[1] / "examples"
PLUGINS = sorted(path.name for path in (EXAMPLES / "extending").glob("*.py"))
SWEEPS = [line for line in (EXAMPLES / "sweeps/README.md").read_text("utf-8").splitlines() if line[:8] == "fedward "]


def run_command(command, out, *changes):
    settings = [word for change in changes for word in ("--set", change)]
    result = CliRunner().invoke(app, [*shlex.split(command)[1:], *settings, "--out", str(out), "--json"])
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", PLUGINS)
def test_plugin_runs_with_command_in_its_docstring(name, tmp_path, monkeypatch):
    lines = (EXAMPLES / "extending" / name).read_text("utf-8").splitlines()
    monkeypatch.syspath_prepend(EXAMPLES / "extending")
    changes = ["rounds=3", "data.train_size=1200", *([] if name == "my_defence.py" else ["defence.name=none"])]
    (result,) = run_command(lines[0].strip('"'), tmp_path, *changes)
    assert len(lines) < 40
    assert any(key.startswith(name[:-3]) for key in json.loads((tmp_path / "run.json").read_text())["inputs"])
    assert result["accuracy"] > 0.4
    if name == "my_defence.py":
        assert result["tpr"] > result["fpr"]


@pytest.mark.parametrize("command", SWEEPS)
def test_each_sweep_value_gives_distinct_valid_experiment(command):
    options = get_command(app).commands["sweep"].make_context("sweep", shlex.split(command)[2:]).params
    base = read_experiment(options["source"], options["changes"] or ())
    for defence in options["defences"].split(","):
        for key, values in parse_factors(options["vary"]).items():
            varied = [base.with_overrides({"defence.name": defence, key: value}) for value in values]
            built = {repr((e.data, e.attack, build_attack(e), build_defences(e))) for e in varied}
            assert len(built) == len(values) > 1


@pytest.mark.slow
def test_oracle_tpr_rises_with_its_recall(tmp_path):
    command = SWEEPS[-1].replace("fashion-peers", "tiny-peers")
    small = ["model.name=mlp", "model.width=8", "training.steps=1", "attack.epochs=null", "pretrain.epochs=0"]
    results = run_command(command, tmp_path, *small, "data.test_size=20")
    low, middle, high = (result["tpr"] for result in results if result["defence"] == "oracle")
    assert 0 < low < middle < high == 1
