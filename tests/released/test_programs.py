"""The programs in the documentation of release 0.1.0 run unchanged."""

import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from released import scenario
from typer.testing import CliRunner

from fedward.cli import app
from fedward.lab.models.cnn import cnn

PROGRAMS = scenario.DATA_DIRECTORY / "programs"
ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_program(name):
    return (PROGRAMS / f"{name}.txt").read_text("utf-8")


def run_program(name, **variables):
    exec(compile(read_program(name), name, "exec"), variables)
    return variables


def skip_if_page_is_unchanged(name):
    """The page's own test runs its current program, so a slow one that is unchanged need not run twice."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{name}.md").read_text("utf-8"), re.DOTALL)
    if "\n".join(blocks).startswith(read_program(name)):
        pytest.skip(f"the test of docs/{name}.md runs the same program")


@pytest.mark.parametrize("name", ["baselines", "contrast", "indicator", "modalities"])
def test_quick_program_runs(name):
    assert run_program(name)["guard"].round == (name == "modalities")


@pytest.mark.parametrize("name", ["experiments", "guard", "network", "peer-guard"])
def test_slow_program_passes_its_assertions(name):
    skip_if_page_is_unchanged(name)
    run_program(name)


def test_readme_program_runs(capsys):
    model, states = scenario.build_model(), scenario.read_states("server-none", 1)
    clients = [SimpleNamespace(id="ann", train=dict), SimpleNamespace(id="broken", train=lambda sent: {})]
    model.load_state_dict(states["start"])
    run_program("README", model=model, x=scenario.read_tensors("probes")["x"], rounds=1, clients=clients)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["broken"]


def test_reports_program_runs():
    directory = shutil.copytree(scenario.DATA_DIRECTORY / "finished-study", Path("runs/my-study"))
    run_program("reports", review=scenario.run_round("server-contrast", scenario.build_guards("server-contrast"), 1))
    assert {"report.html", "results.csv", "results.tex"} <= {path.name for path in directory.iterdir()}
    assert "data:image/png" in Path("round.html").read_text("utf-8")


def test_scan_program_runs():
    skip_if_page_is_unchanged("scan")
    reference = cnn((1, 28, 28), 10).state_dict()
    a, b, c, d = (
        {key: (value * (1 + index / 1000)).to(value) for key, value in reference.items()} for index in range(1, 5)
    )
    Path("updates").mkdir()
    safetensors.torch.save_file(reference, "global.safetensors")
    torch.save(a, "updates/a.pt")
    np.savez("updates/b.npz", **{key: value.numpy() for key, value in b.items()})
    torch.save({"state_dict": c}, "updates/c.ckpt")
    safetensors.torch.save_file(d, "updates/d.safetensors")
    np.savez("probes.npz", x=torch.rand(32, 1, 28, 28).numpy())
    assert run_program("scan")["verdict"].client == "updates/d.safetensors"


def test_flower_program_runs(monkeypatch, capsys):
    skip_if_page_is_unchanged("flower")
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    from flwr.app import Context, Message, MetricRecord, RecordDict
    from flwr.supercore.task_identity import TaskIdentity

    replies = []

    def push_messages(messages):
        """Answer each message with the arrays that it holds."""
        for index, message in enumerate(messages):
            vars(message.metadata)["_message_id"] = f"message-{index}"
            content = RecordDict({"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 10})})
            replies.append(Message(content, reply_to=message))
        return [reply.metadata.reply_to_message_id for reply in replies]

    def pull_messages(message_ids):
        return [replies.pop() for _ in message_ids]

    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    grid = SimpleNamespace(get_node_ids=lambda: [2, 3, 4], push_messages=push_messages, pull_messages=pull_messages)
    variables = run_program("flower")
    variables["app"](grid, Context(1, 1, {}, RecordDict(), {}))
    assert "rejected: []" in capsys.readouterr().out
    variables["model"].load_state_dict(torch.load("model.pt"))


@pytest.mark.parametrize("path", sorted(PROGRAMS.glob("extending/*.py")), ids=lambda path: path.stem)
def test_plugin_runs_with_command_in_its_docstring(path, monkeypatch):
    source, current = path.read_text("utf-8"), ROOT / "examples/extending" / path.name
    if current.exists() and current.read_text("utf-8") == source:
        pytest.skip("test_examples.py runs the same plug-in")
    # Under another module name, since a process may have imported the current example already.
    Path(f"released_{path.name}").write_text(source, "utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    command = shlex.split(source.splitlines()[0].strip('"').replace(f"{path.stem}:", f"released_{path.stem}:"))
    settings = ["rounds=3", "data.train_size=600", "data.test_size=100", "defence.name=none", "model.name=mlp"]
    options = [f"--set={setting}" for setting in settings]
    result = CliRunner().invoke(app, [*command[1:3], *options, *command[3:], "--out=run", "--json"])
    assert result.exit_code == 0, result.exception
    assert json.loads(result.stdout)[0]["rounds"] == 3
    assert f"released_{path.stem}:" in Path("run/run.json").read_text("utf-8")
