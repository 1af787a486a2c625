import shutil

import pytest

from fedward.core.records import Review, Verdict
from fedward.guard.log import VerdictLog, serialize_verdict
from fedward.lab.config.settings import Experiment
from fedward.results.run_directory import RunDirectory, write_json


@pytest.fixture
def write_study(tmp_path):
    """Return a function that writes a study: on the path graph 0-1-2-3, node 0 attacks in rounds 2 and 3 of 4.

    Each run is a dict of `defence`, and any of `seed`, `variant`, `error` and the arguments of `_write_run`.
    """

    def write(*runs, peers=False):
        directory, entries = tmp_path / "study", []
        for number, run in enumerate(runs):
            entries.append({"name": str(number), "variant": run.get("variant", {}), "error": run.get("error")})
            _write_run(RunDirectory(directory / "runs" / str(number)), peers, **run)
        write_json(directory / "study.json", {"format": 1, "settings": {}, "runs": entries})
        return directory

    return write


def _write_run(run, peers, defence, seed=0, backdoor=0.5, round_count=4, text="plain", attack=(), **_):
    settings = Experiment(seed=seed, rounds=4, attack={"start": 2, "stop": 3, **dict(attack)}).model_dump(mode="json")
    provenance = {"identity": "", "plugins": {text: {text: text}}, "inputs": {}, "versions": {}, "device": "cpu"}
    roles = {"attackers": [0], "twins": [], "sole_holder": None, "edges": [[0, 1], [1, 2], [2, 3]] if peers else None}
    run.ensure_manifest({"defence": defence, "settings": settings, "classes": [text] * 3, **provenance, **roles})
    for round in range(1, round_count + 1):
        verdicts = []
        for judge, client in [(1, 0), (1, 2), (2, 1), (2, 3)]:
            poisoned = client == 0 and round in (2, 3)
            # The defence catches the attacker in round 3 only. In round 2 one honest client in four outscores it.
            score = {(0, 2): 2.5, (0, 3): 9}.get((client, round), client)
            rejected = score > 5
            verdict = Verdict(client, not rejected, text, score, 5, 2, rejected, {text: score, f"{text}_threshold": 5})
            verdicts.append({"judge": judge if peers else None, **serialize_verdict(verdict), "poisoned": poisoned})
        record = {"round": round, "accuracy": 0.9, "backdoor_accuracy": backdoor, "recalls": [], "verdicts": verdicts}
        nodes = [{"node": node, "backdoor_accuracy": 1 / 2**node} for node in (1, 2, 3)]
        run.append_rounds([{**record, "seconds": 2, "defence_seconds": 0.5, **({"nodes": nodes} if peers else {})}])
    if round_count == 4:
        run.write_result()


@pytest.fixture
def write_log(tmp_path):
    """Return a function that appends rounds of verdicts to a log, numbered from 1."""

    def write(*rounds, judge=None, enforced=True):
        path = tmp_path / "guard.jsonl"
        log = VerdictLog(path, defence="test", enforced=enforced, judge=judge)
        for number, verdicts in enumerate(rounds, 1):
            review = Review(number, {}, {verdict.client: verdict for verdict in verdicts}, {}, {})
            log.append(review, dict.fromkeys(review.verdicts, "ab" * 32))
        return path

    return write


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("install Chromium to test the page in a browser")
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--no-first-run",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=[*offline_flags, "--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def open_page(browser):
    """Return a function that opens a page, expanded and at phone width, and checks the invariants of a report."""
    # Without its policy, the page must be safe by its escaping alone.
    context = browser.new_context(viewport={"width": 390, "height": 800}, bypass_csp=True, offline=True)

    def open_page(path):
        page, requests = context.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert page.locator("script, [onerror], a, iframe").count() == 0
        assert page.evaluate("[...document.images].filter(image => !image.naturalWidth).map(image => image.alt)") == []
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        return page

    yield open_page
    context.close()
