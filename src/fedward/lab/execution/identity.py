"""A run's identity: a digest of its settings, its data and the source of the user's plug-ins."""

import hashlib
import json
import platform
import weakref
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

from fedward.core.errors import FedwardError
from fedward.core.options import Options
from fedward.data.dataset import Dataset
from fedward.guard.states import digest
from fedward.lab.config.plugins import find_plugin_sources
from fedward.lab.config.settings import Experiment
from fedward.lab.simulation.context import get_context
from fedward.results.summary import Record

_PACKAGES = ("fedward", "torch", "numpy", "scipy", "scikit-learn", "networkx")

_data_digests: dict[int, str] = {}  # by the dataset's id, because a study's runs share their dataset


class PluginSnapshot:
    """Detects an edit during a run. A worker may import the edited source, which the identity does not describe."""

    def __init__(self, experiment: Experiment) -> None:
        self._digests = {file: _hash_files(file) for file in chain(*find_plugin_sources(experiment).values())}

    def check_unchanged(self) -> None:
        for file, expected in self._digests.items():
            if not file.is_file() or _hash_files(file) != expected:
                raise FedwardError(f"{file} was edited during the run; undo the edit to resume, or start a new run")


def describe_run(experiment: Experiment) -> Record:
    """Return a run's manifest. This validates every setting and loads the data."""
    context, plugins = get_context(experiment), _get_plugins(experiment)
    inputs = {"data": get_data_digest(context.dataset)}
    inputs |= {name: _hash_files(*files) for name, files in find_plugin_sources(experiment).items()}
    inputs |= {key: _hash_files(path) for key, path in find_named_files(experiment).items()}
    settings = experiment.with_overrides({"defence.name": experiment.defence_name}).model_dump(
        mode="json",
        exclude_defaults=True,
        exclude={"workers": True, "device": True, "defences": True, "data": {"path"}},
    )
    plugin_settings = [plugin.model_dump(mode="json", exclude_defaults=True) for plugin in plugins.values()]
    return {
        "identity": compute_fingerprint([settings, inputs, plugin_settings]),
        "defence": experiment.defence_name,
        "settings": experiment.model_dump(mode="json"),
        "plugins": {name: plugin.model_dump(mode="json") for name, plugin in plugins.items()},
        "inputs": inputs,
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
        "device": str(context.device),
        "task": context.dataset.task,
        "backdoor": context.backdoor_description,
        "classes": list(context.dataset.classes),
        "attackers": context.attackers,
        "twins": context.twins,
        "sole_holder": context.sole_holder,
        "edges": None if context.graph is None else sorted(sorted(edge) for edge in context.graph.edges),
    }


def get_clean_experiment(experiment: Experiment) -> Experiment:
    """Return the experiment that trains the checkpoint: no attack, no defence, and no setting that is irrelevant."""
    pretrain = experiment.pretrain
    changes: dict[str, Any] = dict.fromkeys(("trigger", "defences", "clients.twins", "pretrain.rounds"))
    changes |= {"attack": {"name": "none", "target": 0}, "evaluate_every": 100, "rounds": pretrain.rounds or 1}
    changes["defence"] = {"name": "none", "probes": max(experiment.probes, experiment.default_probes)}
    if get_context(experiment).dataset.task == "causal-lm":
        changes["attack.output"] = experiment.attack.output  # the default may not fit `data.output_length`
    if len(get_context(experiment).excluded_rows):
        changes |= {"attack.trigger": experiment.attack.trigger, "trigger": experiment.trigger}
    if not pretrain.rounds:
        changes |= {"training": None, "data.alpha": None, "data.even_sizes": None}
        changes["graph"] = {"kind": "ring"} if experiment.mode == "peers" else None
    elif experiment.training.schedule != "constant":
        changes["training.schedule_rounds"] = experiment.training.schedule_rounds or pretrain.rounds + experiment.rounds
    return experiment.with_overrides(changes)


def get_sections(experiment: Experiment) -> dict[str, Options]:
    """Return the settings in use that may name files, by their dotted key."""
    return {"graph": experiment.graph, "model": experiment.model, **_get_plugins(experiment)}


def find_named_files(experiment: Experiment) -> dict[str, Path]:
    """Return the files and directories that the settings in use name, except the dataset."""
    return {
        f"{section}.{key}": Path(value).expanduser()
        for section, options in get_sections(experiment).items()
        for key, value in options
        if (isinstance(value, Path) or (isinstance(value, str) and key in ("ood", "path", "pretrained")))
        and Path(value).expanduser().exists()
    }


def compute_fingerprint(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def get_data_digest(dataset: Dataset) -> str:
    if (key := id(dataset)) not in _data_digests:
        tensors = {"x": dataset.train.x, "y": dataset.train.y, "test x": dataset.test.x, "test y": dataset.test.y}
        if dataset.train.groups is not None:
            tensors["groups"] = dataset.train.groups
        _data_digests[key] = compute_fingerprint([digest(tensors), dataset.mean, dataset.std])
        weakref.finalize(dataset, _data_digests.pop, key)
    return _data_digests[key]


def _get_plugins(experiment: Experiment) -> dict[str, Options]:
    context = get_context(experiment)
    defences = {f"defences.{name}": d for name, d in zip(experiment.defence_names, context.defences, strict=True)}
    return {"attack": context.attack, "trigger": context.trigger, **defences}


def _hash_files(*paths: Path) -> str:
    sha = hashlib.sha256()
    for path in paths:
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            with file.open("rb") as stream:
                sha.update(hashlib.file_digest(stream, "sha256").digest())
    return sha.hexdigest()[:16]
