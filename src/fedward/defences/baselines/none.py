"""No defence: only the guard's validation and weighted average."""

from fedward.defences.base import Defence


class NoDefence(Defence):
    """Accepts every valid reply."""

    name = "none"
