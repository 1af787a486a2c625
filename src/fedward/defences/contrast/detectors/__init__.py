"""The detector registry. To add a detector, subclass `base.Detector` in a new module and list it here."""

from pkgutil import resolve_name

from fedward.core.records import ClientId, State
from fedward.defences.contrast.comparison import Comparison
from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.detectors.base import Detector, TriggerDetector, run_detectors
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.triggers import Detection

# In the order in which they run. List trigger-free detectors first, so that trigger inversion searches their labels.
_REGISTRY = (
    "energy:LabelEnergyDetector",
    "patch:PatchDetector",
    "blended:BlendedDetector",
    "absolute:AbsolutePatchDetector",
    "token:WordDetector",
    "token:PhraseDetector",
    "category:CategoryDetector",
    "joint:JointDetector",
    "forced_text:TriggeredTextDetector",
    "forced_text:DormantTextDetector",
    "forced_text:FixedAnswerDetector",
    "region:RegionDetector",
    "region:BlendedRegionDetector",
)

DETECTORS: tuple[Detector, ...] = tuple(resolve_name(f"{__name__}.{entry}")() for entry in _REGISTRY)


def invert_triggers(context: RoundContext, client: ClientId, reply: State) -> tuple[Comparison, dict[str, Detection]]:
    """Run the trigger detectors on `reply` without amplification or distillation, for other defences."""
    comparison = Comparison(
        context, context.round.subject.build(reply), context.round.subject.build(context.reference), reply
    )
    detectors = [detector for detector in DETECTORS if isinstance(detector, TriggerDetector)]
    return comparison, run_detectors(Inspection(context, client, reply, lambda: comparison), detectors)
