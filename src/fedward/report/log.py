"""Reads a guard's JSON Lines log, and summarises it for the report."""

import json
import logging
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedward.core.errors import FedwardError
from fedward.core.files import read_text
from fedward.guard.log import LOG_FORMAT
from fedward.report.incidents import summarise_incidents
from fedward.report.verdict_summary import summarise_verdicts
from fedward.results.summary import Record

MAX_LOG_BYTES = 200_000_000
MAX_LISTED_RUNS = 50
MAX_DETAILED_RUNS = 6
_MAX_WARNINGS = 20
_logger = logging.getLogger(__name__)


class _LogRecord(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    defence: str
    enforced: bool
    round: Annotated[int, Field(ge=0, le=2**53)]
    client: str | int
    accepted: bool
    reason: str
    judge: str | int | None = None
    time: str = ""
    score: float | None = None
    threshold: float | None = None
    target: int | None = None
    detector: str | None = None
    evict: bool = False
    evidence: dict[str, float | None] = Field(default_factory=dict)
    sha256: str | None = None
    share: float | None = None
    trigger: dict[str, str | int] | None = None
    words: list[str] = Field(default_factory=list)
    direction: int | None = None
    forced_text: str | None = None
    nearest_probes: list[int] = Field(default_factory=list)
    removal: str | None = None


def summarise_log(path: Path) -> Record:
    """Return the variables of the template `log.html`."""
    verdicts, truncated_lines = read_log(path)
    for number in truncated_lines[:_MAX_WARNINGS]:
        _logger.warning("%s: line %d is truncated and was left out", path, number)
    runs = list(enumerate(split_runs(verdicts), 1))
    return {
        "verdict_count": len(verdicts),
        "incidents": summarise_incidents([run for _, run in runs[-MAX_LISTED_RUNS:]]),
        "truncated_lines": truncated_lines,
        "runs": runs[-MAX_LISTED_RUNS:],
        "details": [
            (number, run[0]["defence"], summarise_verdicts(run, {})) for number, run in runs[-MAX_DETAILED_RUNS:]
        ],
    }


def read_log(path: Path) -> tuple[list[Record], list[int]]:
    """Return the verdicts, and the numbers of the lines that an interrupted write truncated."""
    verdicts, truncated_lines = [], []
    for number, text in enumerate(read_text(path, MAX_LOG_BYTES).split("\n"), 1):
        # Concatenated files can have a byte order mark on any line.
        if not (line := text.lstrip("\ufeff").strip()):
            continue
        try:
            verdicts.append(_validate_record(json.loads(line)))
        except FedwardError as error:
            raise FedwardError(f"{path}, line {number}: {error}") from None
        except (ValueError, RecursionError):
            # A restarted guard appends after a truncated line, so one can be anywhere.
            if not _is_truncated(line.rstrip("\0")):  # a power failure can leave NUL bytes
                raise FedwardError(
                    f"{path}, line {number}: this is not one JSON object; fix or delete the line, "
                    "or pass the file that a guard wrote with log="
                ) from None
            truncated_lines.append(number)
    if not verdicts:
        raise FedwardError(f"{path} holds no verdicts yet; a guard adds them at each review")
    return verdicts, truncated_lines


def split_runs(verdicts: list[Record]) -> list[list[Record]]:
    """Split at each restart of a reviewer's rounds, or change of its guard. All reviewers' n-th runs are merged."""
    runs: dict[tuple[Any, ...], list[Record]] = {}
    progress: dict[tuple[Any, ...], tuple[int, int, set[Any]]] = {}
    latest_rounds: dict[Any, int] = {}  # by reviewer, with any guard
    for verdict in verdicts:
        judge, round = verdict["judge"], verdict["round"]
        guard = verdict["defence"], verdict["enforced"], judge is None
        restarts, previous_round, reviewed = progress.get((guard, judge), (0, round, set()))
        is_repeated = round < previous_round or (round == previous_round and verdict["client"] in reviewed)
        is_switched_back = previous_round < latest_rounds.get(judge, 0) < round
        restarts += is_repeated or is_switched_back
        if is_repeated or round != previous_round:
            reviewed = set()
        reviewed.add(verdict["client"])
        progress[guard, judge], latest_rounds[judge] = (restarts, round, reviewed), round
        runs.setdefault((guard, restarts), []).append(verdict)
    return list(runs.values())


def _is_truncated(line: str) -> bool:
    """Return whether `line` is the start of one JSON object, so that parsing fails only in its last token."""
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        is_at_end = error.msg.startswith("Unterminated string") or re.fullmatch(r"[\w.+-]*", line[error.pos :])
        return bool(is_at_end) and error.msg != "Extra data" and line.startswith("{") and '{"format": ' not in line[1:]
    except (ValueError, RecursionError):
        pass
    return False


def _validate_record(content: Any) -> Record:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise FedwardError("this is not a verdict; pass the file that a guard wrote with log=, or a run's directory")
    if content["format"] > LOG_FORMAT:
        raise FedwardError("a later version of Fedward wrote it; upgrade to read it")
    try:
        record = _LogRecord.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = first["loc"][0] if first["loc"] else "a key"
        raise FedwardError(f"{key} is invalid ({first['msg'].lower()}); fix or delete the line") from None
    # The page limits the number of evidence keys, and tools that rewrite JSON do not keep their order.
    return vars(record) | {"evidence": dict(sorted(record.evidence.items()))}
