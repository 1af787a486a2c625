"""`fedward peer` in this process, and the examples of its page."""

import inspect
import json
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from network.helpers import TopRowClassifier, run_concurrently, write_examples

from fedward import FedwardError
from fedward.cli import app, peers
from fedward.core.serialization import read_tensors
from fedward.lab.peer_training import build_peer_model, read_examples
from fedward.network import Node
from fedward.network.roster import Member, Roster, read_roster

PAGE = (Path(__file__).parents[2] / "docs" / "network.md").read_text(encoding="utf-8")
RUN = "peer run --roster roster.toml --key ann.key --data ann.npz --defence argus"
RUN += " --model network.helpers:TopRowClassifier"


def run_command(command):
    return app(shlex.split(command, comments=True), standalone_mode=False)


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def isolated_member(capsys):
    run_command("peer init . ann,bob --deadline 0.1")
    write_examples("ann.npz")
    capsys.readouterr()


@pytest.mark.slow
def test_documented_commands_run(capsys, monkeypatch):
    local, *founding, run = re.findall("^fedward (peer .*)", PAGE, re.MULTILINE)
    assert local.startswith("peer local")  # which the tests with processes run
    for command in founding:
        run_command(command)
    assert "bob at 192.0.2.7:7400: ann" in capsys.readouterr().out
    names = list(read_roster("group/roster.toml").members)
    for name in names:
        np.savez(
            f"{name}.npz",
            x=np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8),
            y=np.arange(20) % 10,
        )
    monkeypatch.setattr(sys, "stdout", sys.stdout)  # threads redirect it, and put it back in any order
    run_concurrently(*(partial(run_command, run.replace("ann.", f"{name}.")) for name in names))
    assert len(list(Path("group").glob("*/*/model.safetensors"))) == 3
    assert [len(log.read_text().splitlines()) for log in Path("group").glob("*/*/verdicts.jsonl")] == [4] * 3


@pytest.mark.slow
def test_documented_python_example_runs():
    (example,) = re.findall("```python\n(.*?)```", PAGE, re.DOTALL)
    with torch.random.fork_rng():
        exec(compile(example, "network.md", "exec"), {})


def test_docs_describe_every_option_argument_and_key():
    options = [
        f"--{name.replace('_', '-')}".replace("as-", "") for name in inspect.signature(peers.run_node).parameters
    ]
    names = [*inspect.signature(Node).parameters, *Member.model_fields, *Roster.model_fields]
    assert [word for word in options if word not in PAGE] == []
    assert [word for word in names if not re.search(rf"`\[*{word}\]*`", PAGE)] == []


@pytest.mark.slow
def test_run_resumes_and_readmits(isolated_member, capsys):
    run_command(f"{RUN} --rounds 1 --lr 1 --test ann.npz")
    assert re.fullmatch(r"round 1: accuracy \S+; accepted none; no model from bob \(.*\)\n", capsys.readouterr().out)
    (saved,) = Path().glob("*/ann/model.safetensors")
    first = read_tensors(saved)
    probes = torch.zeros(2, 1, 8, 8)
    with Node(TopRowClassifier(), roster="roster.toml", key="ann.key", probes=probes, defence="argus") as node:
        node.guard.evict("bob")
        node.save()
    for extra, round, evicted in (("", 2, ["bob"]), ("--readmit Bob", 3, [])):
        run_command(f"{RUN} --rounds {round} --lr 1e-9 --json {extra}")
        out, err = capsys.readouterr()
        assert (json.loads(out)["round"], json.loads(out)["evicted"]) == (round, evicted)
        assert f"resumes after round {round - 1}" in err
    torch.testing.assert_close(read_tensors(saved), first)


def test_members_start_from_the_same_weights():
    def get_initial_weight(group, start=None):
        return build_peer_model("network.helpers:TopRowClassifier", (1, 8, 8), None, start, group).head.weight

    torch.save({"state_dict": (given := TopRowClassifier()).state_dict()}, "start.pt")
    assert get_initial_weight("a").equal(get_initial_weight("a"))
    assert not get_initial_weight("a").equal(get_initial_weight("b"))
    assert get_initial_weight("a", Path("start.pt")).equal(given.head.weight)


def test_labels_keep_their_values_when_classes_are_absent():
    write_examples("few.npz", labels=(3, 1))
    assert read_examples(Path("few.npz")).y[:2].tolist() == [3, 1]


@pytest.mark.parametrize(
    ("arrays", "expected_message"),
    [
        ({"y": None}, "no array 'y'"),
        ({"y": [0, 1]}, "a label each"),
        ({"y": [0, 1, -1]}, "whole class numbers"),
        ({"y": [0, 1, 0.5]}, "whole class numbers"),
        ({"y": [0, 1, 4]}, "has the label 4"),
        ({"x": np.full((3, 1, 8, 8), np.nan)}, "NaN"),
        ({"x": np.zeros((3, 1, 9, 9))}, r"cannot take the inputs of ann.npz, each \(1, 9, 9\)"),
    ],
)
def test_invalid_data_raises_clear_error(isolated_member, arrays, expected_message):
    arrays = {"x": np.zeros((3, 1, 8, 8)), "y": [0, 1, 2]} | arrays
    np.savez("ann.npz", **{key: value for key, value in arrays.items() if value is not None})
    with pytest.raises(FedwardError, match=expected_message):
        run_command(RUN)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        (f"{RUN} --model cnn", "pass --classes"),
        (f"{RUN} --model builtins:dict", "torch.nn.Module"),
        (f"{RUN} --lr 0", "lr"),
        (f"{RUN} --defence argos", "did you mean 'argus'"),
        (f"{RUN} --readmit cy", "not a neighbour"),
        (f"{RUN} --key roster.toml", r"not a \.key file"),
        ("peer init . cy di", "exists already"),
        ("peer init other ann ann", "two members"),
        ("peer init other ann", "2 to"),
        ("peer keygen ../up 127.0.0.1:1", "a name is"),
        ("peer roster ann.key --out other.toml", "private key"),
        ("peer local tiny", "has a server"),
        ("peer local --set clients.count=34", "limit of 32"),
        ("peer local --set graph.loss=0.1", "only in the simulator"),
        ("peer local --set attack.lies=true", "only in the simulator"),
        ("peer local --set defence.name=oracle", "only in the simulator"),
        ("peer local --out .", "not empty"),
    ],
)
def test_invalid_command_raises_clear_error(isolated_member, command, expected_message):
    with pytest.raises(FedwardError, match=expected_message):
        run_command(command)


@pytest.mark.slow
def test_provisioning_does_not_import_torch_and_reports_missing_extra():
    code = """
import sys
from fedward.cli import app, main
app(["peer", "init", "group", "ann", "bob"], standalone_mode=False)
assert "torch" not in sys.modules
del sys.modules["fedward.network"], sys.modules["fedward.network.founding"]
sys.modules["aiohttp"], sys.argv = None, ["fedward", "peer", "keygen", "cy", "127.0.0.1:1"]
main()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (result.returncode, "fedward[peer]" in result.stderr) == (2, True)
