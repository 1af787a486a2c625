"""The result of a self-test."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from fedward.report.page import write_page
from fedward.report.text import escape_control_characters, format_rows

MIN_DETECTION_RATE = 0.5
MAX_FALSE_POSITIVE_RATE = 0.1
MIN_WORKING_COUNT = 4

Outcome = Literal["protected", "weak", "inconclusive"]


@dataclass(frozen=True)
class Rate:
    """A proportion with its 95% Wilson interval.

    Attributes:
        count: The numerator.
        total: The denominator.
        value: `count / total`, or None if `total` is 0.
        low: The lower end of the interval.
        high: The upper end of the interval.
    """

    count: int
    total: int
    value: float | None
    low: float
    high: float

    @classmethod
    def from_flags(cls, flags: Sequence[bool]) -> Self:
        """Return the proportion of `flags` that are true."""
        from scipy.stats import binomtest

        if not flags:
            return cls(0, 0, None, 0.0, 1.0)
        low, high = binomtest(sum(flags), len(flags)).proportion_ci(method="wilson")
        return cls(sum(flags), len(flags), sum(flags) / len(flags), float(low), float(high))

    def __str__(self) -> str:
        if self.value is None:
            return "-"
        return f"{self.value:.0%} ({self.count}/{self.total}, {self.low:.0%} to {self.high:.0%})"


@dataclass(frozen=True)
class ReplyGroup:
    """The replies of one kind of backdoor, or of one type of honest client.

    Attributes:
        rejected: The rate at which the guard rejected them. A poisoned reply counts only if its backdoor worked.
        down_weighted_count: The number that the guard accepted at less than half of their weight.
        attempt_count: The number of replies that were trained.
        attack_success_rate: The mean over the backdoors that worked. None if none did, and for honest clients.
    """

    rejected: Rate
    down_weighted_count: int
    attempt_count: int
    attack_success_rate: float | None


@dataclass(frozen=True)
class SelfTestResult:
    """What a guard did with simulated replies. `str()` formats it as a table.

    Attributes:
        outcome: "weak" if the guard rejected under 50% of the working backdoors, or over 10% of the honest replies.
            Otherwise "protected", or "inconclusive" if fewer than 4 backdoors worked.
        summary: One sentence that explains the outcome.
        detection_rate: The rate at which replies with a working backdoor were rejected.
        false_positive_rate: The rate at which honest replies were rejected.
        backdoors: The poisoned replies, by kind of backdoor.
        honest: The honest replies, by the skew of their data.
        seconds_per_reply: The guard's wall-clock time for each reply, without the clients' training.
        advice: What to change, most important first.
        setup: The defence, the task, and how the clients were simulated.
    """

    outcome: Outcome = field(init=False)
    summary: str = field(init=False)
    detection_rate: Rate
    false_positive_rate: Rate
    backdoors: dict[str, ReplyGroup]
    honest: dict[str, ReplyGroup]
    seconds_per_reply: float
    advice: tuple[str, ...]
    setup: dict[str, str]

    def __post_init__(self) -> None:
        detections, false_positives = self.detection_rate, self.false_positive_rate
        outcome = "protected"
        summary = f"The guard rejected {detections.count} of {detections.total} working backdoors, and "
        summary += f"{false_positives.count} of {false_positives.total} honest replies."
        if false_positives.count > MAX_FALSE_POSITIVE_RATE * false_positives.total:
            outcome = "weak"
        elif detections.total < MIN_WORKING_COUNT:
            outcome = "inconclusive"
            summary = f"The guard was not tested: {detections.total} backdoors worked, of {MIN_WORKING_COUNT} needed."
        elif detections.count < MIN_DETECTION_RATE * detections.total:
            outcome = "weak"
        vars(self).update(outcome=outcome, summary=summary)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as values that JSON can hold."""
        return asdict(self)

    def write_report(self, path: str | Path) -> Path:
        """Write a self-contained HTML page, and return its path. Only an earlier report is overwritten."""
        return write_page(Path(path).expanduser(), "self_test.html", None, title="Self-test", result=self)

    def __str__(self) -> str:
        rows = [("Replies", "Worked", "Rejected (95% interval)", "Down-weighted")]
        for name, group in self.backdoors.items():
            worked = f"{group.rejected.total}/{group.attempt_count}"
            rows.append((f"backdoor: {name}", worked, str(group.rejected), str(group.down_weighted_count)))
        rows.append(("all backdoors", "", str(self.detection_rate), ""))
        rows += [(f"honest: {n}", "", str(g.rejected), str(g.down_weighted_count)) for n, g in self.honest.items()]
        rows.append(("all honest", "", str(self.false_positive_rate), ""))
        notes = [f"Cost: {self.seconds_per_reply:.2g} s per reply"]
        notes += [f"{name.capitalize()}: {value}" for name, value in self.setup.items()]
        notes += ["", "Advice:", *(f"- {advice}" for advice in self.advice)] if self.advice else []
        escaped_notes = "\n".join(escape_control_characters(line, limit=1000) for line in notes)
        return f"{self.outcome.upper()}. {self.summary}\n\n{format_rows(rows)}\n\n{escaped_notes}"
