"""What a detector receives for one reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fedward.core.records import ClientId, State
from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.triggers import Detection, TriggerCandidate


@dataclass
class Inspection:
    """One reply, and the results of the detectors that have run on it so far.

    Attributes:
        context: The work that all replies of the round share.
        client: The sender's id.
        reply: The state as it was sent, but with the broadcast value of tensors that are bounded, not inspected.
        build_comparison: Amplifies and distils the reply. It runs on the first access to `comparison`.
        known_triggers: Triggers of earlier rejections, for the searches to start from.
        detections: Earlier detectors' results, by name.
    """

    context: RoundContext
    client: ClientId
    reply: State
    build_comparison: Callable[[], Comparison]
    known_triggers: Sequence[TriggerCandidate] = ()
    detections: dict[str, Detection] = field(default_factory=dict)
    _results: dict[Any, Any] = field(default_factory=dict, init=False)

    @cached_property
    def comparison(self) -> Comparison:
        return self.build_comparison()

    @property
    def suspected_labels(self) -> list[int]:
        """The labels that trigger-free detectors named. Trigger inversion also searches these."""
        return sorted({detection.label for detection in self.detections.values() if detection.trigger is None})

    def get_known_triggers(self, *detectors: str) -> list[TriggerCandidate]:
        return [trigger for trigger in self.known_triggers if trigger.detector in detectors]

    def compute_once[Result](self, function: Callable[["Inspection"], Result]) -> Result:
        """Return `function(self)`, cached, so that detectors can share a search."""
        if function not in self._results:
            self._results[function] = function(self)
        return self._results[function]
