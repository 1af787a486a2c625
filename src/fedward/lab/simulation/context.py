"""What an experiment fixes before its first round: data, shards, roles, graph and initial model."""

from functools import cached_property, lru_cache, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fedward.core.plugin_code import unload_edited_plugins
from fedward.core.records import State
from fedward.core.seeding import derive_seed, make_generator, seed_global_rng
from fedward.data.dataset import Examples
from fedward.data.kinds import TextDataset
from fedward.data.prompts import PromptDataset
from fedward.defences.base import Defence
from fedward.inference.copying import copy_module
from fedward.inference.inputs import Text
from fedward.lab.config import plugins
from fedward.lab.config.compatibility import adapt_trigger, check_compatibility
from fedward.lab.config.devices import select_device
from fedward.lab.config.settings import Experiment
from fedward.lab.models import IMAGE_MODELS
from fedward.lab.models.adapters import AdapterModel
from fedward.lab.models.causal_lm import load_frozen_base
from fedward.lab.objectives import build_objective
from fedward.lab.simulation.datasets import load_subset
from fedward.lab.simulation.graphs import build_graph, place_attackers
from fedward.lab.simulation.habits import apply_habit
from fedward.lab.simulation.oracle import Oracle
from fedward.lab.simulation.partition import partition_examples
from fedward.lab.training.loop import BatchLoader, Loss, compute_bfloat16_loss
from fedward.lab.training.stacking import ModelStack
from fedward.lab.triggers.base import TriggerContext

_STANDARDISED_RANGE = (-3.0, 3.0)  # standard deviations


class ExperimentContext:
    """A pure function of the settings, so that every process builds the same one."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, data, client_count = experiment, experiment.data, experiment.clients.count
        self.device = select_device(experiment.device)
        self.attack, trigger = plugins.build_attack(experiment), plugins.build_trigger(experiment)
        self._defences = plugins.build_defences(experiment)
        plugins.check_model_options(experiment.model)
        self.graph = (
            build_graph(experiment.graph, client_count, experiment.seed) if experiment.mode == "peers" else None
        )

        options = data.model_dump(include={"label", "columns", "decimal", "length", "output_length"}, exclude_none=True)
        options["pretrained"] = plugins.get_tokenizer_source(experiment.model)
        self.dataset = load_subset(data.name, data.path, data.classes, self.device, **options)
        check_compatibility(experiment, self.dataset)
        self.objective = build_objective(self.dataset, experiment.attack)
        self.backdoor_description = self.objective.describe_backdoor()
        self._loss: Loss = self.objective.compute_loss
        if experiment.training.precision == "bfloat16":
            self._loss = partial(compute_bfloat16_loss, self._loss)
        self._model_stacks: dict[int, ModelStack] = {}
        self.trigger = adapt_trigger(trigger, experiment, self.dataset)
        self._trigger_cache: dict[str, Any] = {}

        order = self.make_rng("roles").permutation(client_count).tolist()
        order = order if self.graph is None else place_attackers(self.graph, order, experiment.attack.placement)
        attacker_count = experiment.attack.attackers
        self.attackers: list[int] = order[:attacker_count]
        self.twins: list[int] = order[attacker_count : attacker_count + experiment.clients.twins]
        self.sole_holder: int | None = None if data.new_class is None else order[-1]
        habit_count = len(experiment.clients.phrases) + experiment.clients.upper_case
        self.habit_holders: list[int] = order[::-1][:habit_count]

        self.test = self.dataset.test
        if data.test_size is not None:
            self.test = self.test[torch.from_numpy(self.make_rng("test").permutation(len(self.test))[: data.test_size])]
        self.excluded_rows = self.trigger.withheld(self.make_trigger_context("withheld"))
        self.server_rows, self.common_rows, self.shards = partition_examples(
            experiment, self.dataset.train, self.excluded_rows, self.sole_holder, self.make_rng
        )
        with seed_global_rng(experiment.seed, "model"):
            self._model = plugins.build_initial_model(experiment.model, self.objective)
        # An invalid phrase or trigger raises here, before any training.
        for client in self.habit_holders:
            self._apply_habit(self.test[:2], client)
        self.trigger.stamp(self.dataset.raw(self.test.x[:2]), self.make_trigger_context("trial"))

    @cached_property
    def defences(self) -> list[Defence]:
        attackers, attack = frozenset(self.attackers), self.experiment.attack
        return [d.with_attackers(attackers, attack) if isinstance(d, Oracle) else d for d in self._defences]

    @property
    def has_static_model(self) -> bool:
        """Whether the model is a built-in one, which has no hidden state and no data-dependent control flow."""
        return self.experiment.model.name in IMAGE_MODELS

    @property
    def has_frozen_base(self) -> bool:
        """Whether a pickled guard would carry weights that no client sends."""
        return isinstance(self._model, AdapterModel)

    def get_role(self, client: int) -> Literal["honest", "twin", "attacker"]:
        return "attacker" if client in self.attackers else "twin" if client in self.twins else "honest"

    def is_poisoning(self, client: int, round: int) -> bool:
        return client in self.attackers and self.experiment.attack.is_on(round)

    def make_rng(self, *key: object) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.experiment.seed, *key))

    def make_trigger_context(self, *key: object) -> TriggerContext:
        seed = self.experiment.seed
        return TriggerContext(self.dataset, seed, make_generator(seed, "scene", *key), self._trigger_cache)

    def make_loader(self, rows: Tensor, *key: object, client: int | None = None) -> BatchLoader:
        examples = self._apply_habit(self.dataset.train[rows.to(self.device, non_blocking=True)], client)
        rng = make_generator(self.experiment.seed, "feed", *key)
        return BatchLoader(examples, self.dataset, self.experiment.data, rng, loss=self._loss)

    def make_model(self, state: State | None = None) -> nn.Module:
        """Return a new model that holds `state`, by default the run's initial weights."""
        model = copy_module(self._model)
        if state is not None:
            model.load_state_dict(state)
        return model

    def get_model_stack(self, count: int) -> ModelStack:
        """Return this process's reusable model for `count` clients. It requires `has_static_model`."""
        if count not in self._model_stacks:
            self._model_stacks[count] = ModelStack(self.make_model(), count, self._loss)
        return self._model_stacks[count]

    def get_guard_inputs(self, rows: Tensor) -> dict[str, Any]:
        """Return a guard's `task`, and its description of the inputs: some of `rows` as probes, or their shape."""
        dataset = self.dataset
        options: dict[str, Any] = {"task": dataset.task}
        if self.experiment.probes:
            probes = dataset.normalise(dataset.raw(dataset.train.x[rows[: self.experiment.probes]]))
            if isinstance(dataset, PromptDataset):
                probes = Text(probes, dataset.vocabulary.tokenizer)
            elif isinstance(dataset, TextDataset):
                probes, options["forward"] = Text(probes, dataset.vocabulary.tokens), nn.Module.__call__
            return {**options, "probes": probes}
        input_range = _STANDARDISED_RANGE
        if dataset.kind == "images":
            bounds = dataset.normalise(torch.tensor([0.0, 1.0]).view(2, 1, 1, 1))
            input_range = bounds.min().item(), bounds.max().item()
        return {**options, "input_shape": dataset.input_shape, "input_range": input_range}

    def get_peer_guard_options(self, node: int) -> dict[str, Any]:
        """Return the arguments that a simulated and a networked node's guard share. An attacker's rejects nothing."""
        rows, probe_count = self.shards[node], self.experiment.probes
        has_labels = probe_count and self.dataset.task == "classification"
        return {
            **self.get_guard_inputs(rows),
            "labels": self.dataset.train.y[rows[:probe_count]] if has_labels else None,
            "observe_only": node in self.attackers,
            "seed": derive_seed(self.experiment.seed, "guard", node),
        }

    def _apply_habit(self, examples: Examples, client: int | None) -> Examples:
        if client not in self.habit_holders:
            return examples
        assert isinstance(self.dataset, PromptDataset)
        return apply_habit(examples, self.dataset, self.experiment.clients, self.habit_holders.index(client))


def get_context(experiment: Experiment) -> ExperimentContext:
    """Return the experiment's context, which each process builds once and caches."""
    return _build_context(experiment.model_dump_json())


def clear_contexts() -> None:
    """Clear the caches: data and plug-ins may have changed since this process last ran an experiment."""
    unload_edited_plugins()
    _build_context.cache_clear()
    load_subset.cache_clear()
    load_frozen_base.cache_clear()


@lru_cache(maxsize=8)
def _build_context(settings: str) -> ExperimentContext:
    return ExperimentContext(Experiment.model_validate_json(settings))
