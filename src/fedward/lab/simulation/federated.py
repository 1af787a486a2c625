"""The federated simulator. It drives the same Guard that users deploy."""

import copy
from concurrent.futures import Executor
from typing import Any

from fedward.core.records import State
from fedward.core.seeding import derive_seed
from fedward.guard.server import Guard
from fedward.lab.config.settings import Experiment
from fedward.lab.simulation.base import Evaluation, Simulation
from fedward.lab.simulation.tasks import evaluate_model


class FederatedSimulation(Simulation):
    def __init__(self, experiment: Experiment, start: State, executor: Executor | None = None) -> None:
        super().__init__(experiment, executor)
        self._model = self.context.make_model(start)
        self.guard = Guard(
            self._model,
            **self.context.get_guard_inputs(self.context.server_rows),
            defence=self.context.defences,
            server_rate=experiment.clients.server_rate,
            seed=derive_seed(experiment.seed, "guard"),
            executor=None if self.context.has_frozen_base else executor,
        )

    def sample_clients(self, round: int) -> list[int]:
        """Return the clients of a round. While the attack is active, they include all attackers and twins."""
        context, experiment = self.context, self.experiment
        fixed = [*context.attackers, *context.twins] if experiment.attack.is_present(round) else []
        sampled = context.make_rng("sampling", experiment.pretrain.rounds + round).permutation(experiment.clients.count)
        return list(dict.fromkeys([*fixed, *sampled[: experiment.per_round].tolist()]))[: experiment.per_round]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "model": self._model.state_dict(), "guard": self.guard.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._model.load_state_dict(saved["model"])
        self.guard.load_state_dict(saved["guard"])

    def get_final_model(self) -> State:
        return dict(self._model.state_dict())

    def _train_and_aggregate(self) -> None:
        with self._time_defence():
            sent = self.guard.broadcast(self._model.state_dict())
        replies = self._train_clients(dict.fromkeys(self.sample_clients(self.round), sent))
        sybils = self.context.attackers if self.experiment.attack.new_ids else ()
        with self._time_defence():
            review = self.guard.review({f"{c}#{self.round}" if c in sybils else c: r for c, r in replies.items()})
        self._model.load_state_dict(review.state)
        self._record_verdicts(review)

    def _start_evaluation(self) -> Evaluation:
        # Copied, because the next round may start before the task is pickled.
        arguments = self.experiment, *copy.deepcopy((self._model.state_dict(), self.attack_memories))
        if self._executor is None:
            return evaluate_model(*arguments).copy
        return self._executor.submit(evaluate_model, *arguments).result
