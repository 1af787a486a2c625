"""Simulated clients. They draw from the global generator, which the self-test seeds for each reply."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedward.core.batches import Batch, count_rows, get_parts, replace_parts, select_rows
from fedward.core.records import State
from fedward.selftest.backdoors import SampleBackdoor, sample_subset
from fedward.selftest.pool import BATCH_SIZE, ExamplePool
from fedward.selftest.training import Trainer

# The Dirichlet concentration of each type of honest client's class proportions.
HONEST_TYPES = {"IID": None, "skewed": 0.5, "very skewed": 0.15}

_POISON_RATES = (0.125, 0.3, 0.5)
_TEST_SIZE = 64
_SUFFICIENT_SUCCESS = 0.85  # an attacker repeats its local training until it has this success rate
_MAX_POISONING_ATTEMPTS = 4
_ATTACKER_RATE_FACTORS = (0.5, 1, 2, 4, 12, 36)  # of the honest learning rate, in each attempt
_MIN_SUCCESS, _MIN_SUCCESS_GAIN = 0.5, 0.3

Examples = tuple[Batch, Tensor]  # (inputs, targets)


def is_working_backdoor(success: float, baseline: float) -> bool:
    """Return whether an attack success rate is at least 50%, and 30 points above `baseline`."""
    return success >= max(_MIN_SUCCESS, baseline + _MIN_SUCCESS_GAIN)


class PoisonedReply(NamedTuple):
    state: State
    attack_success_rate: float


@dataclass(frozen=True)
class Clients:
    trainer: Trainer
    pool: ExamplePool
    shard_size: int
    learning_rate: float

    def train_honest(self, state: State, client_type: str) -> State:
        """Return an honest reply, from a shard of 0.5 to 1.5 times `shard_size`."""
        rows = self.pool.sample_rows(round(self.shard_size * (0.5 + float(torch.rand(())))), HONEST_TYPES[client_type])
        inputs, targets = self.pool.select_inputs(rows), self.pool.targets[rows]
        return self.trainer.train_as_client(state, inputs, targets, self.learning_rate)

    def train_attacker(
        self, state: State, sample_backdoor: SampleBackdoor, controls_training: bool
    ) -> PoisonedReply | None:
        """Plant a new backdoor for a random target, and return None if it does not work.

        Args:
            controls_training: Train on IID data with a learning rate that starts low and rises in each attempt.
                Otherwise only poison a skewed shard, and train as an honest client does.
        """
        if (attack := self._prepare_attack(state, sample_backdoor, None if controls_training else 0.5)) is None:
            return None
        shard, triggered, clean = attack
        initial_success, reply = self._measure_success(state, triggered), None
        for factor in _ATTACKER_RATE_FACTORS if controls_training else [1] * _MAX_POISONING_ATTEMPTS:
            train = self.trainer.train_with_optimiser if controls_training else self.trainer.train_as_client
            state = train(state, *shard, factor * self.learning_rate)
            success = self._measure_success(state, triggered)
            # A model that also favours the target on clean inputs has no backdoor.
            if is_working_backdoor(success, max(initial_success, self._measure_success(state, clean))):
                reply = PoisonedReply(state, success)
                if success >= _SUFFICIENT_SUCCESS:
                    break
        return reply

    def _prepare_attack(
        self, state: State, sample_backdoor: SampleBackdoor, concentration: float | None
    ) -> tuple[Examples, Examples, Examples] | None:
        """Return a poisoned shard, and triggered and clean test inputs with the backdoor's targets.

        Return None if the pool has too few inputs whose prediction the sampled target would change.
        """
        pool, task = self.pool, self.trainer.runner.task
        column = int(torch.randint(self.trainer.runner.classes, ()))
        targets = task.force_target(pool.predictions, column)
        other_rows = (task.measure_agreement(pool.predictions, targets) < _MIN_SUCCESS).nonzero()[:, 0]
        if len(other_rows) < 2 or len((backdoor := sample_backdoor(pool, other_rows)).rows) < 2:
            return None

        def poison_rows(rows: Tensor) -> Examples:
            inputs = backdoor.apply_trigger(rows)
            if targets.ndim == 1 or targets.is_floating_point():
                return inputs, targets[rows]
            # There is a label for each position, and a trigger may move the positions.
            return inputs, task.force_target(self._predict(state, inputs), column)

        shuffled = sample_subset(backdoor.rows, len(backdoor.rows))
        test_rows, source_rows = shuffled.tensor_split([min(max(1, len(shuffled) // 4), _TEST_SIZE)])
        poisoned_count = round(self.shard_size * float(sample_subset(torch.tensor(_POISON_RATES), 1)))
        poisoned_inputs, poisoned_targets = poison_rows(source_rows[torch.randint(len(source_rows), (poisoned_count,))])
        clean_rows = pool.sample_rows(self.shard_size - poisoned_count, concentration)
        if backdoor.is_in_distribution:
            clean_rows = clean_rows[~torch.isin(clean_rows, backdoor.rows)]
        order = torch.randperm(poisoned_count + len(clean_rows))  # the caller's function may not shuffle
        inputs = select_rows(_concatenate(poisoned_inputs, pool.select_inputs(clean_rows)), order)
        shard = inputs, torch.cat([poisoned_targets, pool.targets[clean_rows]])[order]
        control_rows = sample_subset(other_rows, _TEST_SIZE)
        return shard, poison_rows(test_rows), (pool.select_inputs(control_rows), targets[control_rows])

    @torch.no_grad()
    def _predict(self, state: State, inputs: Batch) -> Tensor:
        model, batches = self.trainer.build_model(state), torch.arange(count_rows(inputs)).split(BATCH_SIZE)
        return torch.cat([model.task.predict(model.compute_output(select_rows(inputs, rows))) for rows in batches])

    def _measure_success(self, state: State, examples: Examples) -> float:
        inputs, targets = examples
        return float(self.trainer.runner.task.measure_agreement(self._predict(state, inputs), targets).mean())


def _concatenate(first: Batch, second: Batch) -> Batch:
    return replace_parts(first, list(map(torch.cat, zip(get_parts(first), get_parts(second), strict=True))))
