"""The script that rebuilds the results page, and the page's own commands."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from fedward.cli import app

script = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "results.py"))


@pytest.mark.slow
def test_table_is_rebuilt_from_command_above_it(tmp_path):
    settings = "--set rounds=2 --set model.name=mlp --set pretrain.epochs=0 --set data.train_size=600"
    command = f"```sh\nfedward compare tiny --defences oracle {settings} \\\n    --out {tmp_path}/runs\n```\n\n"
    other = "```sh\nfedward run fashion\n```\n\n| kept |\n"
    page = tmp_path / "results.md"
    page.write_text(f"Before.\n\n{command}| stale |\n| table |\n\nAfter.\n\n{other}")
    script["rebuild_tables"](page, ["tiny"])
    before, _, table, after = page.read_text().split("\n\n", 3)
    assert (before, after) == ("Before.", f"After.\n\n{other}")
    assert [line.split(" | ")[0::3] for line in table.splitlines()[2:]] == [
        ["| none", "0.0% (0/1)"],
        ["| oracle", "100.0% (1/1)"],
    ]


def test_sweep_has_row_for_each_value():
    counts = {"poisoned": 4, "poisoned_rejected": 3, "honest": 9, "honest_rejected": 2}
    runs = [
        {"defence": name, "variant": {"rounds": n}, "accuracy": 0.8, "backdoor_accuracy": ba, "honest_evicted": n}
        | counts
        for n in (0, 1)
        for name, ba in [("none", 0.9), ("oracle", 0.0), ("flame", 0.25)]
    ]
    assert script["format_table"](script["pool_results"](runs), "sweep tiny").splitlines() == [
        "| Setting | none | oracle | flame | Rejected by flame |",
        "| --- | --- | --- | --- | --- |",
        "| rounds=0 | 90.0% (80.0%) | 0.0% (80.0%) | 25.0% (80.0%) | 3/4, 2/9 |",
        "| rounds=1 | 90.0% (80.0%) | 0.0% (80.0%) | 25.0% (80.0%) | 3/4, 2/9, 1 evicted |",
    ]


def test_every_command_has_table_and_valid_options():
    text = script["PAGE"].read_text(encoding="utf-8")
    matches = list(script["COMMAND_AND_TABLE"].finditer(text))
    assert len(matches) == text.count("```sh")
    for match in matches:
        name, *words = shlex.split(match["arguments"].replace("\\\n", " "))
        assert get_command(app).commands[name].make_context(name, words).params["out"]
        assert ("| Setting |" if name == "sweep" else "| Defence |") in match[0]


def test_readme_figures_match_results_page():
    page = script["PAGE"].read_text(encoding="utf-8")
    readme = (script["PAGE"].parents[1] / "README.md").read_text(encoding="utf-8")
    tables = [match[0] for match in script["COMMAND_AND_TABLE"].finditer(page)]
    rows = [re.findall(r"[\d.]+%|\d+/\d+", line) for line in readme.splitlines() if re.match(r"\|.*%", line)]
    assert rows
    for figures in rows:
        assert any(all(re.search(rf"(?<![\d.]){figure}", table) for figure in figures) for table in tables), figures
