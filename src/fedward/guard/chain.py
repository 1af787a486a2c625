"""Resolves the `defence` argument into a chain of defences."""

from collections.abc import Sequence

from fedward.core.errors import FedwardError
from fedward.core.registry import Registry
from fedward.defences.base import Defence

DefenceChoice = str | Defence | Sequence[str | Defence]


def resolve_defences(choice: DefenceChoice, registry: Registry) -> list[Defence]:
    """Return the defences for an object, a name, names joined by `+`, or a list of these."""
    if isinstance(choice, Defence):
        return [choice]
    if isinstance(choice, str):
        loaded = [registry.load(name.strip()) for name in choice.split("+")]
        return resolve_defences([item() if isinstance(item, type) else item for item in loaded], registry)
    if isinstance(choice, list | tuple) and choice:
        return [defence for item in choice for defence in resolve_defences(item, registry)]
    raise FedwardError(f"defence must be a name, a Defence object or a list of them; got {choice!r}")


def get_defence_name(defence: Defence) -> str:
    return defence.name or type(defence).__name__
