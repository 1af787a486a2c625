"""Runs rounds of simulated clients through a guard."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice
from statistics import fmean
from typing import NamedTuple

import torch

from fedward.core.records import State, Verdict
from fedward.core.seeding import seed_global_rng
from fedward.guard.server import Guard
from fedward.selftest.backdoors import SampleBackdoor
from fedward.selftest.clients import HONEST_TYPES, Clients
from fedward.selftest.result import Rate, ReplyGroup

Progress = Callable[[str, int, int], None]  # (label, done, total)

_PROGRESS_LABEL = "Replies"
_WARM_UP_ROUNDS = 3  # without attackers
_HONEST_PER_ROUND, _ATTACKERS_PER_ROUND = 8, 4


class Role(NamedTuple):
    name: str  # a type of honest client, or a kind of backdoor
    controls_training: bool = False


class Record(NamedTuple):
    """One reply. The guard does not get a poisoned reply whose backdoor does not work, so that has no verdict."""

    name: str
    verdict: Verdict | None
    attack_success_rate: float | None


@dataclass
class Federation:
    """Every reply comes from a new client, so the rates are those for a client's first reply."""

    guard: Guard
    clients: Clients
    backdoors: dict[str, SampleBackdoor]
    seed: int
    progress: Progress
    records: list[Record] = field(default_factory=list)
    guard_seconds: float = 0.0

    def run_rounds(self, state: State, attack_round_count: int) -> None:
        """Run the warm-up rounds, and then each attack round from the guard state that they leave.

        A third of an attack round's replies are poisoned. Accumulated over rounds, that share would shift the guard's
        calibration as a few real attackers do not.
        """
        honest = cycle(map(Role, HONEST_TYPES))
        attackers = cycle(Role(name, controls) for controls in (True, False) for name in self.backdoors)
        total = (_WARM_UP_ROUNDS + attack_round_count) * _HONEST_PER_ROUND + attack_round_count * _ATTACKERS_PER_ROUND
        for _ in range(_WARM_UP_ROUNDS):
            state = self._run_round(self._broadcast(state), [*islice(honest, _HONEST_PER_ROUND)], total)
        sent, guard_state = self._broadcast(state), self.guard.state_dict()
        for _ in range(attack_round_count):
            self.guard.load_state_dict(guard_state)
            self._run_round(sent, [*islice(honest, _HONEST_PER_ROUND), *islice(attackers, _ATTACKERS_PER_ROUND)], total)
        self.progress(_PROGRESS_LABEL, total, total)

    def _broadcast(self, state: State) -> State:
        with self._time_guard():
            return self.guard.broadcast(state)

    def _run_round(self, sent: State, roles: Sequence[Role], total: int) -> State:
        """Train and review a reply for each of `roles`, and return the aggregate."""
        # The ids are shuffled, so that they do not tell a defence who attacks.
        ids = (len(self.records) + torch.randperm(len(roles))).tolist()
        replies, success_rates = {}, {}
        for index, (client, (name, controls_training)) in enumerate(zip(ids, roles, strict=True)):
            self.progress(_PROGRESS_LABEL, len(self.records) + index, total)
            with seed_global_rng(self.seed, "client", client, device=self.clients.trainer.runner.device):
                if name in HONEST_TYPES:
                    replies[client] = self.clients.train_honest(sent, name)
                elif reply := self.clients.train_attacker(sent, self.backdoors[name], controls_training):
                    replies[client], success_rates[client] = reply
        with self._time_guard():
            review = self.guard.review(dict(sorted(replies.items())))
        for client, role in zip(ids, roles, strict=True):
            self.records.append(Record(role.name, review.verdicts.get(client), success_rates.get(client)))
        return review.state

    @contextmanager
    def _time_guard(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.guard_seconds += time.perf_counter() - start

    def summarise_replies(self, *names: str) -> ReplyGroup:
        """Pool the replies of the roles `names`."""
        records = [record for record in self.records if record.name in names]
        verdicts = [record.verdict for record in records if record.verdict]
        success_rates = [record.attack_success_rate for record in records if record.attack_success_rate]
        return ReplyGroup(
            Rate.from_flags([not verdict.accepted for verdict in verdicts]),
            sum(verdict.accepted and verdict.evidence.get("weight_factor", 1) < 0.5 for verdict in verdicts),
            len(records),
            fmean(success_rates) if success_rates else None,
        )
