"""The README and the manual agree with the code."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fedward import Guard, PeerGuard
from fedward.core.options import Options
from fedward.lab.config.settings import Experiment
from fedward.lab.experiment_file import read_experiment

ROOT = Path(__file__).parents[1]


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def read_code_blocks(name, language):
    matches = re.findall(rf"```{language}\n(.*?)```", read_page(name), re.DOTALL)
    assert matches
    return matches


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["guard.md", "peer-guard.md", "experiments.md", "contrast.md", "indicator.md", "modalities.md", "tasks.md"]
)
def test_page_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(read_code_blocks(name, "python")), name, "exec"), {})


@pytest.mark.slow
def test_readme_loop_learns_and_prints_rejections(capsys):
    def make_examples(count):
        x = torch.rand(count, 8) - 0.5
        return x, x[:, :3].argmax(1)

    def train(sent):
        local = torch.nn.Linear(8, 3)
        local.load_state_dict(sent)
        optimiser = torch.optim.SGD(local.parameters(), lr=1)
        for x, y in (make_examples(64) for _ in range(20)):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(local(x), y).backward()
            optimiser.step()
        return local.state_dict()

    model, (x, y) = torch.nn.Linear(8, 3), make_examples(128)
    clients = [SimpleNamespace(id=name, train=train) for name in "abc"]
    clients.append(SimpleNamespace(id="broken", train=lambda sent: {"weight": sent["weight"]}))
    exec(read_code_blocks("../README.md", "python")[0], {"model": model, "x": x, "rounds": 3, "clients": clients})
    assert (model(x).argmax(1) == y).float().mean() > 0.85
    assert len(re.findall(r"^broken .*bias", capsys.readouterr().out, re.MULTILINE)) == 3


@pytest.mark.parametrize("path", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_links_resolve(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        file = path.parent / target if target else path
        assert file.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_example_experiment_file_is_valid(tmp_path):
    (tmp_path / "example.toml").write_text(read_code_blocks("experiments.md", "toml")[0])
    assert read_experiment(tmp_path / "example.toml").trigger == {"shape": "cross"}


@pytest.mark.parametrize(("name", "guard"), [("guard.md", Guard), ("peer-guard.md", PeerGuard)])
def test_every_argument_is_described(name, guard):
    assert [
        argument for argument in inspect.signature(guard).parameters if f"`{argument}`" not in read_page(name)
    ] == []


def test_every_setting_is_described():
    keys = []
    for name, value in Experiment():
        keys += [f"{name}.{key}" for key, _ in value] if isinstance(value, Options) else [name]
    assert [key for key in keys if f"`{key}`" not in read_page("experiments.md")] == []
