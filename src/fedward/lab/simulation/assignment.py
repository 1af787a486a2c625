"""Groups a round's clients into stacks, which train as one model, and the stacks into tasks for workers."""

import heapq
import math
from collections.abc import Iterable, Sequence

from fedward.lab.simulation.context import ExperimentContext
from fedward.results.summary import group_pairs

_MAX_STACK_SIZE = 5
_MAX_TASK_BYTES = 2**26  # of the models in one task, unless it has a single stack

Stack = list[int]


def build_stacks(context: ExperimentContext, clients: Iterable[int]) -> list[Stack]:
    """Stack honest clients whose batches have the same sizes. The result does not depend on the number of workers."""
    experiment, plan = context.experiment, context.experiment.training
    # Only there does overhead dominate. A simulated node must give the same last digits as a networked one.
    if (experiment.model.name, experiment.mode, context.device.type) != ("mlp", "federated", "cpu"):
        return [[client] for client in sorted(clients)]
    # A shard of this size, or more, yields only full batches.
    full_size = plan.steps * plan.batch_size + 2 if plan.steps else math.inf
    sizes = {c: min(len(context.shards[c]), full_size) if context.get_role(c) == "honest" else ~c for c in clients}
    stacks = []
    for members in group_pairs((sizes[client], client) for client in sorted(sizes)).values():
        count = math.ceil(len(members) / _MAX_STACK_SIZE)
        stacks += [members[index::count] for index in range(count)]
    return stacks


def assign_stacks(
    context: ExperimentContext, stacks: Sequence[Stack], worker_count: int, model_bytes: int
) -> list[list[Stack]]:
    """Return tasks of about equal cost, costliest first. A task pickles a state that its clients share only once."""
    # The cost of an attack is unknown, so each is a task, and smaller tasks of honest clients balance the load.
    special = [stack for stack in stacks if context.get_role(stack[0]) != "honest"]
    honest = [stack for stack in stacks if context.get_role(stack[0]) == "honest"]
    tasks_per_worker = math.ceil(model_bytes * sum(map(len, honest)) / _MAX_TASK_BYTES / worker_count)
    task_count = min(len(honest), worker_count * max(tasks_per_worker, 3 if special else 1))

    def estimate_cost(stack: Stack) -> int:
        return len(stack) * (context.experiment.training.steps or len(context.shards[stack[0]]))

    tasks: list[list[Stack]] = [[] for _ in range(task_count)]
    loads = [(0, index) for index in range(task_count)]
    for stack in sorted(honest, key=estimate_cost, reverse=True):
        cost, index = loads[0]
        tasks[index].append(stack)
        heapq.heapreplace(loads, (cost + estimate_cost(stack), index))
    return [*([stack] for stack in special), *tasks]
