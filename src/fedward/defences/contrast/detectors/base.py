"""The detector interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from fedward.core.records import ClientId
from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.config import ContrastConfig
from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.probes.probe_set import ProbeSet
from fedward.defences.contrast.triggers import Detection, TriggerCandidate


class NullPrior(NamedTuple):
    """The log-normal distribution of a statistic over honest replies, and the limits of its fit to recent replies."""

    median: float  # over the models and datasets used for tuning
    min_median: float  # where most clients hardly train, one that trains for long must not become an outlier
    min_scale: float  # scales are standard deviations of the logarithm
    scale: float = 0.4
    max_scale: float = 0.65  # with `max_median_ratio`, the most that any group of clients can raise the threshold
    max_median_ratio: float = 3.0


class Detector(ABC):
    """Computes one statistic for each reply. An instance has no state: it keeps what it learns in `memory`.

    Attributes:
        name: The key of its history and memory, and the value of `Verdict.detector`.
        prior: The statistic's distribution over honest replies.
        input_types: The input types that it requires, of "dense", "text" and "categories". By default, none.
        tasks: The names of the only tasks that it supports. By default, all.
        doubt_margin: How far below the threshold its z-score already gives a reply the minimum weight.
    """

    name: ClassVar[str]
    prior: ClassVar[NullPrior]
    input_types: ClassVar[frozenset[str]] = frozenset()
    tasks: ClassVar[frozenset[str] | None] = None
    doubt_margin: ClassVar[float] = 0.0

    def supports(self, probe_set: ProbeSet) -> bool:
        """Return whether this detector runs on the inputs and the task of `probe_set`."""
        task = probe_set.task
        return (
            self.input_types <= probe_set.input_types
            and (self.tasks is None or task.name in self.tasks)
            and (task.detectors is None or self.name in task.detectors)
        )

    def prepare(self, context: RoundContext, memory: Mapping[str, Any]) -> Any:
        """Return picklable work that all replies share, which `detect` reads from `context.shared[self.name]`.

        Among peers it can run several times in a round, so only `update_memory` writes to `memory`.
        """
        return None

    @abstractmethod
    def detect(self, inspection: Inspection) -> Detection | None:
        """Return the result for one reply, or None to abstain. It is pure, and may run in another process."""

    def update_memory(
        self, context: RoundContext, memory: dict[str, Any], detections: Mapping[ClientId, Detection]
    ) -> Mapping[ClientId, Detection]:
        """Update this detector's saved `memory`, once a round, and return the detections to calibrate.

        Override it to pool a client's evidence over rounds. Replace tensors in `memory`; never change one in place.
        """
        return detections

    def clear_client(self, memory: dict[str, Any], client: ClientId) -> None:
        """Delete the evidence against a readmitted client from `memory`."""
        return

    def combine_scores(
        self, z_scores: Mapping[str, float], detections: Mapping[str, Detection], config: ContrastConfig
    ) -> float:
        """Return this detector's final z-score, given those of all detectors for the same reply."""
        return z_scores[self.name]

    def describe(self, detection: Detection, probe_set: ProbeSet) -> str:
        """Return the start of a rejection's reason."""
        cause = "the update" if detection.trigger is None else detection.trigger.describe(probe_set)
        target = detection.get_target(probe_set).description
        return f"{cause} moves {target} in this reply far more than honest training explains"


class TriggerDetector(Detector):
    """A detector that inverts a trigger. It also runs on a rescaled copy of a boosted update."""

    verified_detectors: ClassVar[frozenset[str]] = frozenset()  # the others whose reported triggers it measures too

    def measure_triggers(self, comparison: Comparison, triggers: Sequence[TriggerCandidate]) -> list[Detection]:
        """Return the statistic of each trigger as it is. Peers call it on the triggers that others report."""
        return []


def run_detectors(inspection: Inspection, detectors: Iterable[Detector]) -> dict[str, Detection]:
    """Run, in order, the `detectors` that support the inputs, and return all of the inspection's detections."""
    for detector in select_supported(detectors, inspection.context.probe_set):
        if (detection := detector.detect(inspection)) is not None:
            inspection.detections[detector.name] = detection
    return inspection.detections


def select_supported(detectors: Iterable[Detector], probe_set: ProbeSet) -> list[Detector]:
    return [detector for detector in detectors if detector.supports(probe_set)]
