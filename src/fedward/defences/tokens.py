"""Caches the token layout of the probes for a defence."""

from fedward.defences.base import Round
from fedward.modalities.tokens import Tokens


def get_tokens(round: Round) -> Tokens | None:
    if (key := f"tokens on {round.subject.device}") not in round.cache:
        round.cache[key] = Tokens.find(round.subject, round.inputs)
    return round.cache[key]
