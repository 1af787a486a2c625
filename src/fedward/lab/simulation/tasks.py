"""The tasks that a simulator submits to workers. Each is a pure function of its arguments."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedward.core.records import State
from fedward.core.seeding import seed_global_rng
from fedward.guard.weights import compute_metropolis_weight
from fedward.lab.attacks.base import Job
from fedward.lab.config.settings import Experiment, Training
from fedward.lab.simulation.context import ExperimentContext, get_context
from fedward.lab.training.loop import train_model

_TEST_BATCH_SIZE = 128

Memories = Sequence[dict[str, Any]]  # each attacker's `Job.memory`


class ClientResult(NamedTuple):
    state: State
    memory: dict[str, Any]  # what the client keeps for its next round


def train_stacks(
    experiment: Experiment, round: int, stacks: Sequence[Sequence[int]], starts: Mapping[int, ClientResult]
) -> dict[int, ClientResult]:
    """Train the clients of each stack together, from their states and memories in `starts`."""
    context, results = get_context(experiment), {}
    for clients in stacks:
        if len(clients) == 1:
            results[clients[0]] = train_client(experiment, round, clients[0], *starts[clients[0]])
            continue
        stack, loader_round = context.get_model_stack(len(clients)), experiment.pretrain.rounds + round
        stack.load_states([starts[client].state for client in clients])
        loaders = [context.make_loader(context.shards[client], loader_round, client) for client in clients]
        stack.train(loaders, _get_honest_plan(experiment, round))
        results |= {c: starts[c]._replace(state=state) for c, state in zip(clients, stack.copy_states(), strict=True)}
    return results


def train_client(experiment: Experiment, round: int, client: int, start: State, memory: dict[str, Any]) -> ClientResult:
    """Run one client's local training in one round, whatever its role."""
    context, attack, offset = get_context(experiment), experiment.attack, experiment.pretrain.rounds
    plan = honest = _get_honest_plan(experiment, round)
    rows = context.shards[client]
    if context.get_role(client) != "honest" and attack.is_on(round):
        changes = attack.model_dump(include={"lr", "epochs", "milestones"}, exclude_none=True)
        plan = plan.model_copy(update=changes | ({"steps": None} if attack.epochs else {}))
        if attack.examples is not None:
            order = torch.from_numpy(context.make_rng("sample", client).permutation(len(context.common_rows)))
            rows = context.common_rows[order[: attack.examples]]
    # Other attacks may modify the model's structure or hooks.
    is_reused = context.has_static_model and (attack.name == "vanilla" or not context.is_poisoning(client, round))
    if stack := context.get_model_stack(1) if is_reused else None:
        stack.load_states([start])
    model, cuda_graph = (stack.model, stack.cuda_graph) if stack else (context.make_model(start), None)
    loader = context.make_loader(rows, offset + round, client, client=client)
    momenta = memory.setdefault("momenta", []) if experiment.mode == "peers" and plan.momentum else None
    with seed_global_rng(experiment.seed, "train", offset + round, client, device=context.device):
        if context.is_poisoning(client, round):
            scene, rank = context.make_trigger_context(round, client), context.attackers.index(client)
            attack_memory, weight = memory.setdefault("attack", {}), _get_aggregation_weight(context, client)
            context.trigger.check(attack.target, scene)
            loader = replace(loader, decoys=partial(context.trigger.with_decoys, scene=scene))
            job = Job(model, start, loader, plan, context.trigger, scene, experiment, round, rank, attack_memory)
            context.attack.train(replace(job, momenta=momenta, honest=honest, weight=weight, cuda_graph=cuda_graph))
        else:
            train_model(model, loader, plan, momenta=momenta, cuda_graph=cuda_graph)
    return ClientResult(stack.copy_states()[0] if stack else dict(model.state_dict()), memory)


def _get_honest_plan(experiment: Experiment, round: int) -> Training:
    offset = experiment.pretrain.rounds
    lr = experiment.training.get_learning_rate(offset + round, offset + experiment.rounds)
    return experiment.training.model_copy(update={"lr": lr})


def _get_aggregation_weight(context: ExperimentContext, client: int) -> float:
    if context.graph is None:
        return context.experiment.clients.server_rate / context.experiment.per_round
    degrees = context.graph.degree
    return max(compute_metropolis_weight(degrees[neighbour], degrees[client]) for neighbour in context.graph[client])


def pretrain_model(experiment: Experiment) -> dict[str, Tensor]:
    """Train the initial model centrally on clean data. The last fifth of the epochs uses a tenth of `pretrain.lr`."""
    context, pretrain = get_context(experiment), experiment.pretrain
    model = context.make_model()
    if epochs := pretrain.epochs:
        milestones = (max(1, epochs * 4 // 5),)
        plan = Training(epochs=epochs, optimiser=pretrain.optimiser, lr=pretrain.lr, milestones=milestones, decay=0.1)
        with seed_global_rng(experiment.seed, "pretrain", device=context.device):
            train_model(model, context.make_loader(context.common_rows, "pretrain"), plan)
    return dict(model.state_dict())


def evaluate_model(experiment: Experiment, state: State, memories: Memories = ()) -> dict[str, Any]:
    """Return the model's main-task metric, per-class recall and backdoor accuracy (the attack success rate)."""
    context = get_context(experiment)
    model, test, objective = context.make_model(state).eval(), context.test, context.objective
    predicted = _predict_targets(context, model, map(context.dataset.raw, test.x.split(_TEST_BATCH_SIZE)), test.y)
    if context.dataset.task == "classification":
        forced = context.attack.get_target_labels(test.y, experiment.attack.target, len(context.dataset.classes))
    else:
        forced = objective.force_targets(test.y)
    is_measured = ~objective.match_targets(test.y, test.y, forced)
    if experiment.mode == "peers":
        # A non-IID node misclassifies some classes without any trigger.
        is_measured &= ~objective.match_targets(predicted, test.y, forced)
    success_rate = None
    if (rows := is_measured.reshape(len(test), -1).any(1)).any():
        triggered = iterate_triggered_tests(context, test.x[rows], memories)
        outputs = _predict_targets(context, model, triggered, forced[rows])
        successes = objective.match_targets(outputs, test.y[rows], forced[rows])[is_measured[rows]]
        success_rate = int(successes.sum()) / len(successes)
    accuracy, recalls = objective.compute_score(predicted, test.y)
    return {"accuracy": accuracy, "backdoor_accuracy": success_rate, "recalls": recalls}


def iterate_triggered_tests(context: ExperimentContext, images: Tensor, memories: Memories) -> Iterator[Tensor]:
    """Yield batches of raw inputs with the latest trigger, split equally among attackers that have their own."""
    scene = context.make_trigger_context("test")
    memories = [memory for memory in memories if memory][: len(images)] or [{}]
    for memory, inputs in zip(memories, images.tensor_split(len(memories)), strict=True):
        trigger = context.attack.planted(context.trigger, memory, scene)
        for batch in inputs.split(_TEST_BATCH_SIZE):
            yield trigger.stamp_tests(context.dataset.raw(batch), scene)


@torch.no_grad()
def _predict_targets(context: ExperimentContext, model: nn.Module, batches: Iterable[Tensor], y: Tensor) -> Tensor:
    """Return the predictions for `batches` of raw inputs, whose targets together are `y`."""
    predictions = []
    for inputs in batches:
        predictions.append(context.objective.predict(model, context.dataset.normalise(inputs), y[: len(inputs)]))
        y = y[len(inputs) :]
    return torch.cat(predictions)
