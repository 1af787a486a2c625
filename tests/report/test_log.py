import json

import pytest

from fedward import FedwardError, Verdict
from fedward.report import log, write_report
from fedward.report.log import read_log, split_runs, summarise_log

ROUND = [Verdict(1, True, "fine", 0.1, 0.5), Verdict("1", False, "odd\u2028one", 0.9, 0.5, 3, True, {"lift": 2})]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text.replace("\n", "\n\ufeff", 1),
        lambda text: "\n" + text.replace("\n", " \n\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace("\\u2028", "\u2028"),
    ],
)
def test_line_endings_and_byte_order_marks_are_ignored(write_log, rewrite):
    path = write_log(ROUND, ROUND)
    path.write_bytes(rewrite(path.read_text()).encode())
    verdicts, truncated_lines = read_log(path)
    assert [(v["round"], v["client"], v["reason"], v["evidence"]) for v in verdicts] == [
        (round, v.client, v.reason, v.evidence) for round in (1, 2) for v in ROUND
    ]
    assert truncated_lines == []


@pytest.mark.parametrize("length", [1, 5, 60, -2])
def test_truncated_line_is_reported_after_restart(write_log, length):
    path = write_log(ROUND)
    first, second = path.read_text().splitlines(keepends=True)
    path.write_text(first + second[:length])
    assert read_log(path)[1] == [2]
    verdicts, truncated_lines = read_log(write_log(ROUND))
    assert (len(verdicts), truncated_lines) == (3, [2])


@pytest.mark.parametrize("padding", ["", "\0" * 8])
@pytest.mark.parametrize("sort_keys", [False, True])
def test_line_may_be_truncated_at_any_position(write_log, sort_keys, padding):
    path = write_log([ROUND[0], Verdict('"\ud800, }', False, "odd", -1.5e-9, evidence={"lift": 2}, probes=(1, 2))])
    first, second = (json.dumps(json.loads(line), sort_keys=sort_keys) for line in path.read_text().splitlines())
    for length in range(1, len(second)):
        path.write_text(f"{first}\n{second[:length]}{padding}")
        assert read_log(path)[1] == [2], second[:length]


def test_truncated_line_is_logged_and_precedes_the_summary(write_log, caplog):
    path = write_log(ROUND)
    path.write_text(path.read_text()[:-20])
    page = write_report(path).read_text(encoding="utf-8")
    assert page.index("truncated or damaged: line 2") < page.index("What happened")
    assert caplog.messages == [f"{path}: line 2 is truncated and was left out"]


def test_key_order_does_not_change_the_page(write_log):
    path = write_log([Verdict("a", False, "odd", evidence={f"key {index}": index for index in range(15)})])
    expected = write_report(path).read_bytes()
    path.write_text(json.dumps(json.loads(path.read_text(), object_pairs_hook=lambda pairs: dict(pairs[::-1]))))
    assert write_report(path).read_bytes() == expected


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda line: "INFO " + line, "not one JSON object"),
        (lambda line: line + line, "not one JSON object"),
        (lambda line: line[:-1] + ",}", "not one JSON object"),
        (lambda line: line + ",", "not one JSON object"),
        (lambda line: line + " x", "not one JSON object"),
        (lambda line: line.replace("false", "False"), "not one JSON object"),
        (lambda line: line[:60] + line, "not one JSON object"),
        (lambda line: "[" * 100_000, "not one JSON object"),
        (lambda line: "[1]", "not a verdict"),
        (lambda line: line.replace('"format": 1', '"format": 2'), "later version"),
        (lambda line: line.replace('"accepted": false', '"accepted": "false"'), "accepted is invalid"),
        (lambda line: line.replace('"round"', '"step"'), "round is invalid"),
        (lambda line: line.replace('"score": 0.9', '"score": NaN'), "score is invalid"),
    ],
)
def test_invalid_line_is_named(write_log, corrupt, message):
    path = write_log(ROUND)
    first, second = path.read_text().splitlines()
    path.write_text(f"{first}\n\n{corrupt(second)}\n")
    with pytest.raises(FedwardError, match=f"line 3: .*{message}"):
        read_log(path)


def test_empty_or_oversized_log_is_rejected(write_log, monkeypatch):
    with pytest.raises(FedwardError, match="no verdicts"):
        read_log(write_log())
    monkeypatch.setattr(log, "MAX_LOG_BYTES", 100)
    with pytest.raises(FedwardError, match="limit of 100 bytes"):
        read_log(write_log(ROUND))


def test_client_id_cannot_corrupt_log(write_log):
    name = '\ud800\n{"format": '
    assert read_log(write_log([Verdict(name, False, name, evidence={name: 1})]))[0][0]["client"] == name


def test_runs_are_split_and_reviewers_merged(write_log):
    for judge in ("a", "b"):
        write_log(ROUND, ROUND, judge=judge)
        write_log(ROUND, judge=judge)
    write_log(ROUND, judge="a")
    runs = split_runs(read_log(write_log(ROUND, judge="c", enforced=False))[0])
    assert [[(v["judge"], v["round"]) for v in run[::2]] for run in runs] == [
        [("a", 1), ("a", 2), ("b", 1), ("b", 2)],
        [("a", 1), ("b", 1)],
        [("a", 1)],
        [("c", 1)],
    ]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([(1, False), (2, True), (3, False)], [[1], [2], [3]]),
        ([(round, enforced) for round in (1, 2, 3) for enforced in (False, True)], [[1, 2, 3], [1, 2, 3]]),
    ],
    ids=["switched back", "concurrent guards"],
)
def test_summary_includes_the_last_round_after_a_change_of_mode(write_log, entries, expected):
    path = write_log(ROUND[:1])
    record = json.loads(path.read_text())
    path.write_text("\n".join(json.dumps(record | {"round": round, "enforced": mode}) for round, mode in entries))
    summary = summarise_log(path)
    assert [[verdict["round"] for verdict in run] for _, run in summary["runs"]] == expected
    assert (summary["incidents"]["first_round"], summary["incidents"]["last_round"]) == (1, 3)
