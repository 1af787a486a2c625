"""The verdict logs and run directories that release 0.1.0 wrote can be read, extended and resumed."""

import json
import shutil

import pytest
from released import scenario
from released.scenario import CLIENTS, DATA_DIRECTORY, EXPERIMENTS, ROUND_COUNT, SAVED_ROUND
from typer.testing import CliRunner

from fedward.cli import app

pytestmark = pytest.mark.slow


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_in_directory(command, name, output_directory):
    preset, settings = EXPERIMENTS[name]
    options = [f"--set={setting}" for setting in settings]
    return json.loads(run_command(*command, preset, *options, "--out", output_directory, "--json"))


def copy_directory(name, tmp_path):
    return shutil.copytree(DATA_DIRECTORY / name, tmp_path / name)


def read_result(run_directory):
    return json.loads((run_directory / "result.json").read_bytes())["result"]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_finished_run_is_printed_again_without_training(name, tmp_path):
    directory = copy_directory(f"finished-{name}", tmp_path)
    expected = read_result(directory)
    (actual,) = run_in_directory(["run"], name, directory)
    assert {key: actual[key] for key in expected} == expected  # even its "seconds"


def test_finished_study_is_printed_again_without_training(tmp_path):
    directory = copy_directory("finished-study", tmp_path)
    expected = sorted(read_result(run)["seconds"] for run in (directory / "runs").iterdir())
    results = run_in_directory(["compare", "--defences=contrast", "--seeds=1"], "federated", directory)
    assert sorted(result["seconds"] for result in results) == expected


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_interrupted_run_resumes(name, tmp_path):
    directory, uninterrupted = copy_directory(f"interrupted-{name}", tmp_path), DATA_DIRECTORY / f"finished-{name}"
    stored_rounds = read_lines(directory / "rounds.jsonl")
    (result,) = run_in_directory(["run"], name, directory)
    rounds, expected_rounds = read_lines(directory / "rounds.jsonl"), read_lines(uninterrupted / "rounds.jsonl")
    assert rounds[:SAVED_ROUND] == stored_rounds
    actual, expected = (
        [(verdict["judge"], verdict["client"], verdict["accepted"]) for verdict in records[-1]["verdicts"]]
        for records in (rounds, expected_rounds)
    )
    assert (len(rounds), actual) == (len(expected_rounds), expected)
    assert result["accuracy"] == pytest.approx(read_result(uninterrupted)["accuracy"], abs=0.011)  # one test image


@pytest.mark.parametrize("name", ["finished-peers", "interrupted-federated", "finished-study"])
def test_report_renders(name, tmp_path):
    directory = copy_directory(name, tmp_path)
    run_command("report", directory)
    page = (directory / "report.html").read_text("utf-8")
    assert "<img" in page
    assert [
        path for path in directory.rglob("result.json") if f"{read_result(path.parent)['accuracy']:.1%}" not in page
    ] == []


def test_verdict_log_can_be_extended_and_reported(tmp_path):
    log = shutil.copy(DATA_DIRECTORY / "verdicts.jsonl", tmp_path / "verdicts.jsonl")
    stored_lines = read_lines(log)
    guard, state = scenario.build_guard("server-contrast", log=log), scenario.read_states("server-contrast", 1)
    guard.broadcast(state["start"])
    guard.review({"newcomer": state["ann"]})
    assert read_lines(log)[:-1] == stored_lines
    assert len(stored_lines) == ROUND_COUNT * len(CLIENTS)
    run_command("report", log)
    (page,) = (path.read_text("utf-8") for path in tmp_path.glob("*.html"))
    assert [client for client in (*CLIENTS, "newcomer") if f">{client}<" not in page] == []
    assert "moves label 2 in this reply far more than honest training explains" in page
