"""The control that knows who attacks. It is in the laboratory, where no defence can import it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from pydantic import Field

from fedward.core.records import ClientId, Verdict
from fedward.defences.base import Defence, Round
from fedward.lab.config.settings import Attack


def get_true_id(client: ClientId) -> int:
    """Return the client index for an id that a guard saw. A Sybil identity is `index#round`."""
    return int(str(client).partition("#")[0])


class Oracle(Defence):
    """Rejects exactly the attackers while they attack."""

    name = "oracle"

    recall: float = Field(default=1, ge=0, le=1)  # the fraction of poisoned models that it rejects
    _attackers: frozenset[ClientId] = frozenset()
    _attack: Attack = Attack()

    def with_attackers(self, attackers: frozenset[ClientId], attack: Attack) -> "Oracle":
        oracle = self.model_copy()
        oracle._attackers, oracle._attack = attackers, attack
        return oracle

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterator[Verdict]:
        for client in scores:
            poisoned = get_true_id(client) in self._attackers and self._attack.is_on(round.number)
            if poisoned and torch.rand((), generator=round.generator("leak", client)) < self.recall:
                yield Verdict(client, False, "the oracle knows that this is an attacker")
