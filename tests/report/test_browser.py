"""The pages, in a browser."""

import base64
from xml.etree import ElementTree

import pytest
import torch
from fixtures import SHAPE, add_noise, build_toy_model

from fedward import Guard, Verdict
from fedward.lab.experiment_file import read_experiment
from fedward.lab.study import run_study
from fedward.report import write_report, write_verdict_report

pytestmark = pytest.mark.slow

MALICIOUS = "_\"'><td></style><script>document.title=1</script><img src=x onerror=alert(1)>$\\nope{$ 模型"


def write_page_only(source):
    """Write the page without its chart files, which take as long again."""
    return write_report(source, source / "page.html")


def read_rows(page, table):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"{table} tbody tr:has(td)").all()]


def read_chart_text(page, title):
    data_url = page.get_by_alt_text(f"Chart: {title}").first.get_attribute("src")
    svg = ElementTree.fromstring(base64.b64decode(data_url.partition(",")[2]))
    return [text.text for text in svg.iterfind(".//{*}text")]


def test_real_decentralized_study(tmp_path, open_page):
    small = ["rounds=2", "clients.count=4", "data.train_size=400", "data.test_size=60", "pretrain.epochs=1"]
    suspicious = ["defence.threshold=0.01", "defence.steps=1", "defence.test_size=10", "defence.max_sources=2"]
    results = run_study(read_experiment("tiny-peers", small + suspicious), tmp_path, defences=["argus"])
    page = open_page(write_page_only(tmp_path))
    assert [line[:2] for line in read_rows(page, ".headline")] == [
        [r["defence"], f"{r['accuracy']:.1%}"] for r in results
    ]
    argus = page.locator(".run").first
    assert argus.get_by_alt_text("The real trigger").count() == 1
    assert argus.get_by_alt_text("Recovered trigger").count() > 0
    assert sorted(read_chart_text(argus, "Trust between peers")) == list("0123")
    assert page.get_by_alt_text("An input with the trigger").count() == 3
    assert "versions.torch" in argus.locator(".settings").inner_text()
    one_run = open_page(write_page_only(next((tmp_path / "runs").glob("argus-*"))))
    assert [line[0] for line in read_rows(one_run, ".headline")] == ["argus"]


def test_metrics_match_hand_computed_values(write_study, open_page):
    page = open_page(write_page_only(write_study({"defence": "mine"}, peers=True)))
    assert read_rows(page, ".headline") == [["mine", "90.0%", "50.0%", "50.0% (1/2)", "0.0% (0/14)", "2.0 s"]]
    # One poisoned score beats all 14 honest ones, and the other beats 10: 24 of 28 pairs.
    assert read_rows(page, ".detection") == [["mine", "0.857", "50.0%", "50.0%", "1 / 0", "0.500 s", "25.0%"]]
    assert read_rows(page, ".evictions") == [["0", "3", "plain. By node 1. Accepted again in round 4."]]
    # A path of four mixes with the second eigenvalue (1 + √2) / 3.
    assert read_rows(page, ".contraction") == [["none", "0.648"], ["0.0%, as measured", "0.648"]]
    assert "attack on" in page.locator(".chart").first.inner_text()
    assert page.get_by_alt_text("Chart: Each update's plain").count() == 1


def test_unfinished_and_failed_runs_are_marked(write_study, open_page):
    runs = [{"defence": "a"}, {"defence": "a", "seed": 1, "round_count": 2, "backdoor": 0}]
    page = open_page(write_page_only(write_study(*runs, {"defence": "b", "round_count": 0, "error": "out of memory"})))
    assert page.locator(".warning li").all_inner_texts() == [
        "a, seed 1: unfinished after 2 of 4 rounds",
        "b, seed 0: failed after 0 of 4 rounds: out of memory",
    ]
    assert [(line[2], line[-1]) for line in read_rows(page, ".headline")] == [
        ("50.0%", "1 of 2 runs unfinished"),
        ("–", "failed: out of memory"),
    ]


def test_sweep_escapes_user_text(write_study, open_page):
    variants = [{"alpha": 10}, {"alpha": 0.5}, {"$k$": "$\\nope{$ <模型>"}, {"$k$": "\x00\ud800"}]
    page = open_page(
        write_page_only(write_study(*({"defence": MALICIOUS, "variant": v, "text": MALICIOUS} for v in variants)))
    )
    assert [row[0] for row in read_rows(page, ".headline")[1:3]] == ["alpha=0.5", "$k$=$\\nope{$ <模型>"]
    assert read_rows(page, ".headline")[0][1] == MALICIOUS
    assert read_rows(page, ".evictions")[0][2].startswith(MALICIOUS)
    numbers, words = page.locator(".factor").all()
    assert read_chart_text(numbers, "Attack success rate")[:3] == ["0.5", "10", "alpha"]
    assert read_chart_text(words, "Attack success rate")[:3] == ["$\\nope{$ <模型>", "\\x00\\ud800", "$k$"]


def test_real_guard_log(tmp_path, open_page):
    model, log = build_toy_model(), tmp_path / "guard.jsonl"
    guard = Guard(model, input_shape=SHAPE, defence="none", log=log, observe_only=True)
    for round in range(3):
        sent = guard.broadcast(model.state_dict())
        guard.review({1: add_noise(sent, round), MALICIOUS: {}, "x" * 10_000: sent})
    log.write_bytes(log.read_bytes()[:-20])
    page = open_page(write_report(log))
    [line] = read_rows(page, ".headline")
    assert (line[0], *line[2:]) == ("1. none observe only", "3", "1", "3", "37.5% (3/8)", "0")
    assert page.locator(".client summary span").all_inner_texts() == [MALICIOUS, "3 of 3"]
    assert "line 9" in page.locator(".warning").inner_text()


def test_log_shows_detectors_and_clip_factors(write_log, open_page):
    clipped = [Verdict("long", True, "clipped", evidence={"clip_factor": factor}) for factor in (0.5, 0.25)]
    rejected = Verdict("bad", False, "a trigger", detector=MALICIOUS)
    page = open_page(write_report(write_log(*([verdict, rejected] for verdict in clipped))))
    assert read_rows(page, ".clipped") == [["long", "2", "0.25"]]
    assert read_rows(page, ".detectors") == [[MALICIOUS, "2"]]
    assert f"Detector: {MALICIOUS}." in page.locator("details.client").inner_text()


@pytest.mark.filterwarnings("error")
def test_extreme_scores_are_drawn(write_log, open_page):
    scores = [1.7e308, -1.7e308, 0, 1e-320, 1, 2, 3]
    page = open_page(write_report(write_log([Verdict(n, True, "", s, 1.7e308) for n, s in enumerate(scores)])))
    assert "round" in read_chart_text(page, "Each update's score")


def test_verdict_report_accepts_triggers_of_any_shape(tmp_path, open_page):
    triggers = [torch.ones(3, 8, 8, requires_grad=True), torch.ones(7, dtype=torch.bfloat16), None]
    verdicts = [Verdict(MALICIOUS, t is None, MALICIOUS, 2, 1, 4, evidence={"lift": 0.25}, trigger=t) for t in triggers]
    page = open_page(write_verdict_report(verdicts[::-1], tmp_path / "scan.html", MALICIOUS))
    assert page.locator("h1").inner_text() == MALICIOUS
    assert page.locator(".verdict .tag").all_inner_texts() == ["rejected", "rejected", "accepted"]
    assert page.get_by_alt_text("Recovered trigger").count() == 2
    assert "Suspected target: label 4. Evidence: lift 0.25." in page.locator(".verdict").first.inner_text()
