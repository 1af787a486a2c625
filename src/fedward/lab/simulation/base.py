"""What the two simulators share: the record of a round, and state for a resume."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import partial
from typing import Any

from fedward.core.records import ClientId, Review, State
from fedward.guard.log import serialize_verdict
from fedward.lab.config.settings import Experiment
from fedward.lab.execution.workers import WorkerPool
from fedward.lab.simulation.assignment import assign_stacks, build_stacks
from fedward.lab.simulation.context import get_context
from fedward.lab.simulation.oracle import get_true_id
from fedward.lab.simulation.tasks import ClientResult, train_stacks
from fedward.results.summary import FINAL_ROUNDS

_MAX_TRIGGERS = 8  # of true positives, and separately of false positives

Evaluation = Callable[[], dict[str, Any]]  # returns the metrics, and blocks until they are ready


class Simulation:
    """Runs an experiment round by round."""

    def __init__(self, experiment: Experiment, executor: Executor | None) -> None:
        self.experiment = experiment
        self.context = get_context(experiment)
        self.round = 0
        self._executor = executor
        self._memories: dict[int, dict[str, Any]] = {}
        self.recovered_triggers: dict[str, dict[str, Any]] = {}
        self._verdicts: list[dict[str, Any]] = []
        self._defence_seconds = 0.0

    def run_round(self) -> dict[str, Any]:
        """Run the next round, and return its record."""
        return self.start_round()()

    def start_round(self) -> Callable[[], dict[str, Any]]:
        """Run the next round. The returned function waits for its evaluation, and returns its record."""
        start_time = time.perf_counter()
        self.round += 1
        self._verdicts, self._defence_seconds = [], 0.0
        self._train_and_aggregate()
        experiment = self.experiment
        is_due = self.round % experiment.evaluate_every == 0 or self.round > experiment.rounds - FINAL_ROUNDS
        evaluation = self._start_evaluation() if is_due or self.round == experiment.attack.stop else dict
        seconds = time.perf_counter() - start_time
        round, details = self.round, {"defence_seconds": self._defence_seconds, "verdicts": self._verdicts}

        def get_record() -> dict[str, Any]:
            wait_start, metrics = time.perf_counter(), evaluation()
            return {"round": round, **metrics, "seconds": seconds + time.perf_counter() - wait_start, **details}

        return get_record

    def state_dict(self) -> dict[str, Any]:
        return {"round": self.round, "memories": self._memories, "recovered": self.recovered_triggers}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.round, self._memories, self.recovered_triggers = saved["round"], saved["memories"], saved["recovered"]

    @property
    def attack_memories(self) -> list[dict[str, Any]]:
        """What each attacker keeps, such as a trigger that it optimises."""
        return [self._memories.get(client, {}).get("attack", {}) for client in self.context.attackers]

    def get_final_model(self) -> State:
        raise NotImplementedError

    def _train_and_aggregate(self) -> None:
        raise NotImplementedError

    def _start_evaluation(self) -> Evaluation:
        raise NotImplementedError

    def _map_tasks(self, task: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        return list(map(task, *columns) if self._executor is None else self._executor.map(task, *columns))

    def _train_clients(self, starts: Mapping[int, State]) -> dict[int, State]:
        tasks = [stacks := build_stacks(self.context, starts)]
        if isinstance(self._executor, WorkerPool) and starts:
            model_bytes = sum(tensor.nbytes for tensor in next(iter(starts.values())).values())
            tasks = assign_stacks(self.context, stacks, self._executor.get_worker_count(), model_bytes)
        inputs = [
            {client: ClientResult(starts[client], self._memories.get(client, {})) for stack in task for client in stack}
            for task in tasks
        ]
        results = self._map_tasks(partial(train_stacks, self.experiment, self.round), tasks, inputs)
        trained = {client: result for part in results for client, result in part.items()}
        self._memories |= {client: result.memory for client, result in sorted(trained.items()) if result.memory}
        return {client: trained[client].state for client in sorted(trained)}

    @contextmanager
    def _time_defence(self) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self._defence_seconds += time.perf_counter() - start_time

    def _record_verdicts(self, review: Review, judge: ClientId | None = None) -> None:
        for verdict in review.verdicts.values():
            client = get_true_id(verdict.client)
            poisoned = self.context.is_poisoning(client, self.round)
            self._verdicts.append(
                {"judge": judge, **serialize_verdict(verdict), "client": client, "poisoned": poisoned}
            )
            if verdict.trigger is None:
                continue
            key, stored = f"{judge}/{client}/{poisoned}", self.recovered_triggers
            if key in stored or sum(entry["poisoned"] == poisoned for entry in stored.values()) < _MAX_TRIGGERS:
                origin = {"judge": judge, "client": client, "round": self.round, "poisoned": poisoned}
                stored[key] = {**origin, "target": verdict.target, "trigger": verdict.trigger}
