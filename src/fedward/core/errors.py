"""The exception for invalid arguments and inputs."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_CHOICES = 40


class FedwardError(ValueError):
    """An error that the caller can correct. The message names the cause and the remedy."""


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return the end of an error message about the unknown `word`: the closest of `choices`, or a list of them."""
    known = sorted(choices)
    by_lowercase = {choice.lower(): choice for choice in known}
    if nearest := get_close_matches(word.lower(), by_lowercase, n=1):
        return f"did you mean {by_lowercase[nearest[0]]!r}?"
    if not known:
        return "there are none to choose from"
    return f"choose from {', '.join(known[:_MAX_CHOICES])}" + (", ..." if known[_MAX_CHOICES:] else "")
