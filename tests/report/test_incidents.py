"""The opening section of a verdict log's report."""

import html
import re

import torch
from guard.stubs import make_constant_state, review_constants, server

from fedward import Defence, Verdict
from fedward.report import write_report


class FlagInRounds(Defence):
    rounds: dict[str, tuple[int, ...]]

    def decide(self, round, scores):
        trigger = torch.eye(8)[None]
        flagged = (client for client in scores if round.number in self.rounds.get(client, ()))
        return [Verdict(client, False, "a patch", 5.0, 3.0, 2, trigger=trigger, words=("cf",)) for client in flagged]


def read_opening(tmp_path, rounds, **options):
    guard = server(defence=FlagInRounds(rounds=rounds), log=tmp_path / "log", **options)
    for _ in range(6):
        review_constants(guard, dict.fromkeys(["honest", *rounds], make_constant_state(0.1)))
    section = write_report(tmp_path / "log").read_text().partition("<section")[2].partition("</section>")[0]
    return section, " ".join(html.unescape(re.sub("<[^>]*>", " ", section)).split())


def test_report_opens_with_the_incident_and_the_remedy(tmp_path):
    section, text = read_opening(tmp_path, {"eve": (3, 4, 5, 6), "once": (2,)}, observe_only=True)
    assert "1 client of 3 was flagged repeatedly" in text
    assert "eve Flagged since round 3, last in round 6: 4 of 6 verdicts Target label 2 Trigger cf" in text
    assert "In the model 4 updates since it was first flagged Last clean round round 2" in text
    assert "fedward repair DIR --remove=eve --out" in text
    assert section.count('alt="Recovered trigger"') == 1


def test_rejected_updates_did_not_enter_the_model(tmp_path):
    _, text = read_opening(tmp_path, {"eve": (1, 2, 3, 4, 5, 6)})
    assert "none of its updates in this log Last clean round round 6" in text


def test_clean_log_names_nobody(tmp_path):
    _, text = read_opening(tmp_path, {})
    assert "flagged none of 1 client" in text
    assert "evict" not in text


def test_ids_stay_text_in_the_page_and_in_commands(tmp_path):
    section, text = read_opening(tmp_path, {"<b>'; reboot": (1, 2), "'" * 500: (1, 2)})
    assert "<b>'" not in section
    assert """--remove=CLIENT --remove='<b>'"'"'; reboot' --out""" in text
