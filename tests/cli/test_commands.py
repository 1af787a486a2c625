import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from lab.small import SETTINGS

from fedward.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture
def fedward(tmp_path, monkeypatch, capsys):
    """Runs a command in a directory that holds small.toml, and gives its exit code, output and error output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("small.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in SETTINGS.items()))

    def run(command):
        monkeypatch.setattr(sys, "argv", ["fedward", *command.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def skip_report(monkeypatch):
    """Rendering the report takes longer than the study."""
    monkeypatch.setattr("fedward.report.write_report", lambda out: out)


def test_run_prints_only_json_and_reprints(fedward):
    command = "run small.toml --json --set seed=3 --set defence.name=lab.small:Printing"
    code, out, err = fedward(command)
    (result,) = json.loads(out)
    assert (code, result["defence"], result["seed"], result["tpr"], result["fpr"]) == (0, "lab.small:Printing", 3, 0, 0)
    assert all(0 <= result[key] <= 1 for key in ("accuracy", "backdoor_accuracy"))
    assert result["seconds"] > 0
    assert "3/3" in err
    assert fedward(command)[:2] == (0, out)
    assert len(list(Path("runs").iterdir())) == 1


def test_undefined_rate_is_null(fedward):
    assert json.loads(fedward("run small.toml --json --set attack.name=none")[1])[0]["tpr"] is None


EDITED = """
from fedward import Defence, Verdict

class D(Defence):
    def decide(self, round, scores):
        return [Verdict(client, {}, "") for client in scores]
"""


def test_edited_plugin_gets_new_default_directory(fedward):
    for accepts in (1, 0):
        Path("edited.py").write_text(EDITED.format(accepts))
        assert json.loads(fedward("run small.toml --json --set defence.name=edited:D")[1])[0]["fpr"] == 1 - accepts


def test_compare_prints_table_and_writes_report(fedward):
    code, out, err = fedward("compare small.toml --defences Indicator --seeds 2 --out here")
    assert code == 0
    assert [line.split()[0] for line in out.splitlines() if "%" in line] == ["none", "oracle", "indicator"]
    assert "100.0% (6/6)" in out
    assert "Report: here/report.html" in err
    assert "indicator" in Path("here/report.html").read_text()


@pytest.mark.usefixtures("skip_report")
def test_sweep_reports_each_variant(fedward):
    code, out, _ = fedward("sweep small.toml --vary rounds=1,2 --json")
    assert (code, [(run["variant"]["rounds"], run["rounds"]) for run in json.loads(out)]) == (
        0,
        [(1, 1), (1, 1), (2, 2), (2, 2)],
    )


@pytest.mark.usefixtures("skip_report")
def test_failed_run_exits_with_1_after_results(fedward):
    code, out, err = fedward("compare small.toml --defences lab.small:Failing --json")
    assert (code, [run["finished"] for run in json.loads(out)]) == (1, [True, True, False])
    assert "1 of 3 runs failed" in err


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize(("flag", "defence", "trigger_count"), [("", "indicator", 2), ("--decentralized", "argus", 1)])
def test_shortened_demo(fedward, flag, defence, trigger_count):
    changes = f"rounds=1 workers=1 pretrain.epochs=0 data.train_size=200 data.test_size=20 defence.name={defence}"
    changes += " model.name=mlp defences.indicator.ood_size=40 defences.indicator.passes=1 training.steps=1"
    code, out, err = fedward(f"demo {flag} --json --set " + " --set ".join(changes.split()))
    assert (code, [run["defence"] for run in json.loads(out)]) == (0, ["none", "oracle", defence] * trigger_count)
    assert "none (no defence)" in err


def test_version_is_the_package_version(fedward):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert fedward("--version")[:2] == (0, f"fedward {project['version']}\n")


@pytest.mark.parametrize("command", ["--help", "peer --help"])
def test_help_truncates_no_summary_at_80_columns(fedward, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    code, out, _ = fedward(command)
    summaries = out.partition("Commands:\n")[2].splitlines()
    assert (code, bool(summaries)) == (0, True)
    assert [summary for summary in summaries if summary.endswith("...")] == []


def test_list(fedward):
    assert {"tiny", "tiny-peers", "fashion"} <= json.loads(fedward("list --json")[1])["presets"].keys()
    code, out, _ = fedward("list peer-defences")
    assert (code, "argus-local" in out, "fashion" in out) == (0, True, False)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run tinny", "did you mean 'tiny'"),
        ("run small.toml --set rounds", "key=value"),
        ("run small.toml --set rounds=many", "rounds"),
        ("run small.toml --set rounds.x=1", "not a section"),
        ("run small.toml --set clients.count=1000000000", "100000"),
        ("run small.toml --set rounds=1000000000", "1000000"),
        ("run tiny-peers --set clients.count=99999", "4,096"),
        ("run small.toml --set defence.name=indicator --set defence.ood_size=1000000000", "100000"),
        ("run small.toml --set defence.name=typo:D", "NameError"),
        ("run small.toml --set data.name=images --set data.path=absent", "absent"),
        ("run small.toml --out small.toml", "is a file"),
        ("compare small.toml --defences indicater", "did you mean 'indicator'"),
        ("compare small.toml --defences ,", "is empty"),
        ("compare small.toml --seeds 0", "--seeds"),
        ("compare small.toml --seeds 1000000000", "10,000"),
        ("sweep small.toml --vary data.alpha=", "some values"),
        ("sweep small.toml --vary data.alpha=1,-1", "above 0"),
        ("report .", "holds no run"),
        ("list defenses", "did you mean 'defences'"),
        ("dance", "No such command"),
    ],
)
def test_invalid_input_exits_with_2_and_writes_nothing(fedward, command, message):
    Path("typo.py").write_text("class D(Defence): ...")
    code, out, err = fedward(command)
    assert (code, out) == (2, "")
    assert message in err
    assert not Path("runs").exists()


IMPORT_CHECK = """
import sys
from fedward.cli import main

for command in sys.argv[1:]:
    sys.argv = ["fedward", *command.split()]
    try:
        main()
    except SystemExit as stop:
        print("exit", stop.code, "torch" in sys.modules, file=sys.stderr)
"""


def test_help_list_and_invalid_settings_do_not_import_torch():
    commands = ["--help", "run --help", "list", "run tiny --set round=3", "run tiny --set clients.count=1000000000"]
    commands += ["compare tiny --defences nope", "sweep tiny --vary rounds=0", "demo --set seed=-1"]
    err = subprocess.run(
        [sys.executable, "-c", IMPORT_CHECK, *commands], capture_output=True, text=True, check=True
    ).stderr
    assert [line for line in err.splitlines() if line.startswith("exit")] == ["exit 0 False"] * 3 + ["exit 2 False"] * 5
