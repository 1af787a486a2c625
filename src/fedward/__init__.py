"""Fedward keeps backdoors out of models trained by many parties."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedward.core.errors import FedwardError

if TYPE_CHECKING:
    from fedward.core.records import Answer, Question, Review, Verdict
    from fedward.defences.base import Defence, Round
    from fedward.guard.peer import PeerGuard
    from fedward.guard.server import Guard, RoundReview
    from fedward.inference.inputs import Text
    from fedward.recovery.removal import Removal
    from fedward.recovery.repair import Repair, repair_model
    from fedward.recovery.trace import Attribution, Trace, trace_inputs
    from fedward.selftest.result import SelfTestResult
    from fedward.selftest.run import run_self_test

__all__ = [
    "Answer",
    "Attribution",
    "Defence",
    "FedwardError",
    "Guard",
    "PeerGuard",
    "Question",
    "Removal",
    "Repair",
    "Review",
    "Round",
    "RoundReview",
    "SelfTestResult",
    "Text",
    "Trace",
    "Verdict",
    "repair_model",
    "run_self_test",
    "trace_inputs",
]

# Loaded on first use, so that the command line starts without torch.
_MODULES = {
    "Answer": "core.records",
    "Attribution": "recovery.trace",
    "Defence": "defences.base",
    "Guard": "guard.server",
    "PeerGuard": "guard.peer",
    "Question": "core.records",
    "Removal": "recovery.removal",
    "Repair": "recovery.repair",
    "Review": "core.records",
    "Round": "defences.base",
    "RoundReview": "guard.server",
    "SelfTestResult": "selftest.result",
    "Text": "inference.inputs",
    "Trace": "recovery.trace",
    "Verdict": "core.records",
    "repair_model": "recovery.repair",
    "run_self_test": "selftest.run",
    "trace_inputs": "recovery.trace",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fedward' has no attribute {name!r}")
    return getattr(import_module(f"fedward.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
