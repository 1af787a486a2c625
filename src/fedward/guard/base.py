"""The state that Guard and PeerGuard share: the chain of defences with their memory, evictions and the log."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.core.records import ClientId, Review, State
from fedward.core.seeding import seed_global_rng
from fedward.core.serialization import pack_tree, read_tensors, unpack_tree, write_tensors
from fedward.defences.base import Defence, Round, Scorer
from fedward.guard.chain import get_defence_name
from fedward.guard.log import VerdictLog
from fedward.guard.review import Aggregate, Combine, ReviewState, Weights, validate_id
from fedward.guard.transaction import atomic
from fedward.inference.inputs import Inputs
from fedward.inference.layout import Layout
from fedward.inference.runner import Forward, ModelRunner, plain_mode
from fedward.recovery.removal import Removal
from fedward.tasks import TaskChoice

STATE_FORMAT = 3
# A full table admits no new automatic entry and never drops an old one. The replies are still rejected.
MAX_EVICTIONS = 10_000
_MAX_REASON_LENGTH = 400

Eviction = Literal["automatic", "approve"]


class BaseGuard:
    """The methods that `Guard` and `PeerGuard` share. Every call completes or changes nothing."""

    _type_name: ClassVar[str]

    def __init__(
        self,
        model: nn.Module,
        defences: list[Defence],
        describe_inputs: Callable[[], Inputs],
        *,
        task: TaskChoice,
        forward: Forward | None,
        seed: int | None,
        observe_only: bool,
        eviction: Eviction,
        log: str | Path | None,
        executor: Executor | None,
        node: ClientId | None = None,
    ) -> None:
        if eviction not in ("automatic", "approve"):
            raise FedwardError(f"eviction must be 'automatic' or 'approve', got {eviction!r}")
        if seed is not None and not isinstance(seed, Integral):
            raise FedwardError(f"seed must be an int, got {seed!r}")
        self._runner = ModelRunner(model, forward, task)
        self._defences = defences
        self._memories: list[dict[Any, Any]] = [{} for _ in defences]
        self._caches: list[dict[str, Any]] = [{} for _ in defences]
        # An attacker who knows the seed can predict every random choice of the guard, so the default is secret.
        self._seed = secrets.randbits(63) if seed is None else int(seed)
        self._observe_only = observe_only
        self._eviction = eviction
        self._executor = executor
        self._rate = 1.0
        self._round = 0
        self._evicted: dict[ClientId, str] = {}
        self._pending: dict[ClientId, str] = {}
        with self._isolate("set-up"):
            self._inputs = describe_inputs().to(self._runner.device)
            if (sample := self._inputs.sample()) is not None:
                self._runner.validate_outputs(sample, self._inputs)
            if self._inputs.probes is not None:
                self._inputs = replace(self._inputs, probes=self._runner.task.prepare_probes(self._inputs.probes))
            for defence in defences:
                if defence.needs_class_logits:
                    self._runner.require_class_logits(get_defence_name(defence))
                defence.check(self._runner, self._inputs)
        self._log = None
        if log is not None:
            self._log = VerdictLog(log, defence=self.defence, enforced=not observe_only, judge=node)

    @property
    def defence(self) -> str:
        """The names of the defences, joined by `+`."""
        return "+".join(map(get_defence_name, self._defences))

    @property
    def task(self) -> str:
        """The name of the model's task, as it was passed or inferred."""
        return self._runner.task.name

    @property
    def round(self) -> int:
        """The number of the last round that was reviewed; 0 before the first."""
        return self._round

    @property
    def evicted(self) -> dict[ClientId, str]:
        """The reason for each eviction, by client id. With `observe_only`, also for each that it would make."""
        return self._evicted | (self._pending if self._previews_evictions else {})

    @property
    def pending(self) -> dict[ClientId, str]:
        """With `eviction="approve"`, the reason for each eviction that awaits `evict` or `readmit`, by client id."""
        return {} if self._previews_evictions else dict(self._pending)

    @property
    def _previews_evictions(self) -> bool:
        return self._observe_only and self._eviction == "automatic"

    @property
    def _is_evicting(self) -> bool:
        return not self._observe_only and self._eviction == "automatic"

    @atomic
    def evict(self, client: ClientId) -> Removal | None:
        """Reject all of a client's replies from now on."""
        client = validate_id(client)
        self._evicted.setdefault(client, self._pending.pop(client, "evicted by the operator"))
        return None

    @atomic
    def readmit(self, client: ClientId) -> None:
        """Undo an eviction or decline a pending one, and clear the client's history."""
        if client not in self._evicted and client not in self._pending:
            raise FedwardError(f"{client!r} is not evicted; guard.evicted and guard.pending list who is")
        self._evicted.pop(client, None)
        self._pending.pop(client, None)
        for defence, memory in zip(self._defences, self._memories, strict=True):
            defence.forget(memory, client)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the guard's state as a flat dict of tensors. It holds the secret seed: keep it from clients."""
        return pack_tree(self._export_state())

    @atomic
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore a `state_dict()` into a guard with the same arguments, but for `observe_only` and `eviction`."""
        with plain_mode(self._runner.device):
            saved = unpack_tree(state, self._runner.device)
            if not isinstance(saved, dict) or saved.get("guard") != self._type_name:
                raise FedwardError(f"this is not the state of a {self._type_name}")
            if saved["format"] > STATE_FORMAT:
                raise FedwardError("a later version of Fedward saved this state; upgrade to load it")
            if saved["defence"] != self.defence:
                raise FedwardError(f"this state is of the defence {saved['defence']!r}, not {self.defence!r}")
            self._runner = self._runner.match_saved_task(saved.get("task"), self._inputs)
            if saved["inputs"] != (expected := self._get_signature()):
                raise FedwardError(f"saved [input shape, number of labels] is {saved['inputs']}, expected {expected}")
            self._import_state(saved)

    def save(self, path: str | Path) -> None:
        """Write `state_dict()` atomically to a safetensors file that only its owner can read."""
        write_tensors(Path(path).expanduser(), self.state_dict())

    def load(self, path: str | Path) -> None:
        """Restore the state that `save` wrote."""
        self.load_state_dict(read_tensors(Path(path).expanduser()))

    def _get_signature(self) -> list[Any]:
        return [list(self._inputs.shape or ()), self._runner.labels]

    def _export_state(self) -> dict[str, Any]:
        return {
            "format": STATE_FORMAT,
            "guard": self._type_name,
            "defence": self.defence,
            "task": self.task,
            "inputs": self._get_signature(),
            "seed": self._seed,
            "round": self._round,
            "evicted": self._evicted,
            "pending": self._pending,
            "observing": self._observe_only,
            "memory": self._memories,
        }

    def _import_state(self, saved: dict[str, Any]) -> None:
        self._seed, self._round = saved["seed"], saved["round"]
        self._evicted, self._pending = saved["evicted"], saved["pending"]
        if saved.get("observing") and self._is_evicting:
            self._evicted, self._pending = self._evicted | self._pending, {}
        memories = zip(self._defences, saved["memory"], strict=True)
        self._memories = [defence.migrate_memory(memory, saved["format"]) for defence, memory in memories]
        self._caches = [{} for _ in self._defences]

    @contextmanager
    def _isolate(self, stage: str) -> Iterator[None]:
        """Separate the guard's grad mode and global random state from the caller's."""
        device = self._runner.device
        with plain_mode(device), seed_global_rng(self._seed, self._round, stage, device=device):
            yield

    def _make_round(self, index: int, number: int, layout: Layout, reference: State, **fields: Any) -> Round:
        """Return the `Round` for the defence at `index` of the chain."""
        inputs = self._inputs.to(self._runner.device)
        return Round(
            number, self._seed, self._runner, inputs, layout, reference, self._memories[index], self._caches[index],
            evicted=frozenset(self._evicted), rate=self._rate, **fields,
        )  # fmt: skip

    def _prepare_broadcast(self, layout: Layout) -> State:
        self._runner.clear_cache()
        state: State = layout.to_internal(layout.template)
        for index, defence in enumerate(self._defences):
            state = defence.prepare(self._make_round(index, self._round + 1, layout, state))
        return state

    def _score_replies(
        self, defence: Defence, round: Round, known_scores: Mapping[ClientId, Any] | None = None
    ) -> dict[ClientId, Any]:
        scores = dict(known_scores or {})
        unscored = {client: reply for client, reply in round.replies.items() if client not in scores}
        if unscored and (scorer := defence.scorer(round)) is not None:
            task = partial(_score_reply, scorer, self._runner.device)
            map_tasks = map if self._executor is None else self._executor.map
            scores.update(zip(unscored, map_tasks(task, unscored, unscored.values()), strict=True))
        return {client: scores.get(client) for client in round.replies}

    def _complete_review(
        self,
        review: ReviewState,
        number: int,
        *,
        known_scores: Mapping[int, Mapping[ClientId, Any]],
        compute_weights: Callable[[list[ClientId]], Weights],
        combine: Combine,
        **round_fields: Any,
    ) -> Review:
        """Run the chain on `review`, and log the result. `known_scores` are by the defence's index in the chain."""
        layout, reference = review.validator.layout, review.validator.reference
        stages = []
        for index, defence in enumerate(self._defences):
            self._apply_evictions(review)
            round = self._make_round(index, number, layout, reference, replies=review.accepted_replies, **round_fields)
            review.record_verdicts(defence, round, self._score_replies(defence, round, known_scores.get(index)))
            stages.append((defence, round))
        self._apply_evictions(review)
        stages = [(defence, replace(round, evicted=frozenset(self._evicted))) for defence, round in stages]
        replies = review.accepted_replies
        if self._observe_only:
            stages, replies = [], review.valid_replies
            for client in review.accepted_replies:  # a false positive has cleared itself
                if not (client in review.verdicts and review.verdicts[client].evict):
                    self._pending.pop(client, None)
        aggregate = review.aggregate_replies(stages, replies, compute_weights(list(replies)), combine)
        aggregate = self._finish_round(stages, aggregate)
        result = aggregate.to_review(number, layout)
        if self._log:
            self._log.append(result, review.digests, aggregate.removals)
        self._round = number
        return result

    def _finish_round(self, stages: list[tuple[Defence, Round]], aggregate: Aggregate) -> Aggregate:
        for defence, round in stages:
            aggregate = replace(aggregate, state=defence.repair(round, aggregate.state))
        return aggregate

    def _apply_evictions(self, review: ReviewState) -> None:
        table = self._evicted if self._is_evicting else self._pending
        requests = [verdict for verdict in review.verdicts.values() if verdict.evict and verdict.client not in table]
        requests.sort(key=lambda verdict: verdict.score or 0, reverse=True)
        for verdict in requests[: max(0, MAX_EVICTIONS - len(table))]:
            table[verdict.client] = verdict.reason[:_MAX_REASON_LENGTH]


def _score_reply(scorer: Scorer, device: torch.device, client: ClientId, reply: State) -> Any:
    with plain_mode(device):
        return scorer(client, reply)
