"""Builds the plug-ins that an experiment names, with their settings."""

import inspect
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.options import Options
from fedward.core.registry import Registry
from fedward.data import DATASETS
from fedward.data.kinds import TextDataset
from fedward.defences.base import Defence
from fedward.lab.attacks import ATTACKS
from fedward.lab.attacks.base import Attack
from fedward.lab.config import settings
from fedward.lab.config.settings import LAB_DEFENCES, Experiment
from fedward.lab.models import MODELS
from fedward.lab.models.builder import build_model, find_signature_error, load_factory
from fedward.lab.objectives.base import Objective
from fedward.lab.triggers import TRIGGERS
from fedward.lab.triggers.base import Trigger

_DATASET_PARAMETERS = {"vocabulary", "pixel_statistics"}  # of a model's factory


def build_attack(experiment: Experiment) -> Attack:
    attack = experiment.attack
    return _build_plugin(ATTACKS, attack.name, Attack, attack.options, "attack", settings.Attack.model_fields)


def build_trigger(experiment: Experiment) -> Trigger:
    return _build_plugin(TRIGGERS, experiment.attack.trigger, Trigger, experiment.trigger, "trigger")


def get_defence_keys(experiment: Experiment) -> set[str]:
    """Return the names of the settings that any of the experiment's defences has."""
    registry = LAB_DEFENCES[experiment.mode]
    return {key for name in experiment.defence_names for key in _load_type(registry, name, Defence).model_fields}


def build_defences(experiment: Experiment) -> list[Defence]:
    """Build each defence from its table under `defences`, overridden by the keys of `defence` that it has."""
    registry, shared = LAB_DEFENCES[experiment.mode], experiment.defence.options
    valid_keys = {*get_defence_keys(experiment), *settings.Defence.model_fields}
    _check_keys(shared, valid_keys, "defence", experiment.defence_name)
    defences = []
    for name in experiment.defence_names:
        fields = _load_type(registry, name, Defence).model_fields
        options = experiment.defences.get(name, {}) | {key: shared[key] for key in shared if key in fields}
        defences.append(_build_plugin(registry, name, Defence, options, f"defences.{name}"))
    return defences


def check_model_options(model: settings.Model) -> None:
    parameters = _get_parameters(model)
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        _check_keys(model.options, {"name", *list(parameters)[2:]} - _DATASET_PARAMETERS, "model", model.name)
    options = dict.fromkeys(_DATASET_PARAMETERS & parameters.keys()) | model.options
    if error := find_signature_error(model.name, (), 0, **options):
        raise FedwardError(f"the model {model.name!r} must take (input_shape, classes): {error}")


def get_tokenizer_source(model: settings.Model) -> str | None:
    """Return the setting `pretrained` of a model that may take texts, whose tokenizer must encode them."""
    parameter = None if model.name == "pretrained" else _get_parameters(model).get("pretrained")
    source = parameter and model.options.get("pretrained", parameter.default)
    return source if isinstance(source, str) else None


def build_initial_model(model: settings.Model, objective: Objective) -> nn.Module:
    """Build the model for the objective's dataset, on its device, and check the shape of its outputs."""
    dataset = objective.dataset
    shape, examples = dataset.input_shape, dataset.train[torch.zeros(2, dtype=torch.int64)]
    available: dict[str, Any] = {"pixel_statistics": (dataset.mean, dataset.std)}
    if isinstance(dataset, TextDataset):
        available["vocabulary"] = dataset.vocabulary
    options = {key: available[key] for key in available.keys() & _get_parameters(model).keys()}
    module = build_model(model.name, shape, len(dataset.classes), **options | model.options).to(examples.x.device)
    try:
        with torch.no_grad():
            output = objective.compute_outputs(module.eval(), dataset.normalise(dataset.raw(examples.x)), examples.y)
        actual = tuple(output.shape)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, AssertionError) as error:
        raise FedwardError(f"the model {model.name!r} fails on inputs of shape {shape}: {error}") from error
    if (expected := objective.get_output_shape()) and actual != (2, *expected):
        size = f"{' × '.join(map(str, expected))} {'values' if dataset.task == 'regression' else 'logits'}"
        raise FedwardError(f"the model {model.name!r} must give {size} for each input, got {actual[1:]}")
    if output.min() >= 0 and ((output.sum(1) - 1).abs() < 1e-5).all():
        raise FedwardError(
            f"the model {model.name!r} returns probabilities, but training needs logits; omit its softmax"
        )
    return module


def find_plugin_sources(experiment: Experiment) -> dict[str, list[Path]]:
    """Return the source files of the user's plug-ins, by their `module:object` names."""
    named = [
        (DATASETS, experiment.data.name),
        (MODELS, experiment.model.name),
        (ATTACKS, experiment.attack.name),
        (TRIGGERS, experiment.attack.trigger),
        *((LAB_DEFENCES[experiment.mode], name) for name in experiment.defence_names),
    ]
    return {name: files for registry, name in named if (files := registry.sources(name))}


def _get_parameters(model: settings.Model) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(load_factory(model.name)).parameters


def _load_type[Plugin: Options](registry: Registry, name: str, base: type[Plugin]) -> type[Plugin]:
    loaded = registry.load(name)
    plugin_type = loaded if isinstance(loaded, type) else type(loaded)
    if not issubclass(plugin_type, base):
        raise FedwardError(f"the {registry.kind} {name!r} must subclass {base.__module__}.{base.__name__}")
    return plugin_type


def _build_plugin[Plugin: Options](
    registry: Registry, name: str, base: type[Plugin], options: dict[str, Any], section: str, keys: Collection[str] = ()
) -> Plugin:
    """Build the class or copy the instance that `name` refers to. `keys` are the `section`'s own settings."""
    plugin_type, loaded = _load_type(registry, name, base), registry.load(name)
    _check_keys(options, {*plugin_type.model_fields, *keys}, section, name)
    try:
        return plugin_type(**({} if loaded is plugin_type else dict(loaded)) | options)
    except FedwardError as error:
        raise FedwardError(f"{section}: {error}") from None


def _check_keys(options: dict[str, Any], valid_keys: set[str], section: str, name: str) -> None:
    for key in options:
        if key not in valid_keys:
            raise FedwardError(f"{section}.{key} is not a setting of {name}; {format_suggestion(key, valid_keys)}")
