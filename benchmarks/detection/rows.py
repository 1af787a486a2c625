"""The models and backdoors of the benchmark, and which of them the defaults were tuned on."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from fedward.lab.config.settings import Experiment
from fedward.lab.experiment_file import read_experiment

DATA_DIRECTORY = Path(os.environ.get("FEDWARD_DATA", "."))

# Changes to a row's experiment, for each backdoor.
BACKDOORS: dict[str, dict[str, Any]] = {
    "patch": {"attack.trigger": "patch", "trigger.size": 4, "trigger.value": 1.0},
    "blend": {"attack.trigger": "blend"},
    "sine": {"attack.trigger": "sine"},
    "warp": {"attack.trigger": "warp"},
    "edge-case": {"attack.trigger": "edge"},
    "semantic": {"attack.trigger": "semantic"},
    "source-specific": {"attack.name": "one-source", "attack.trigger": "pixel"},
    "all-to-all": {"attack.name": "every-label", "attack.trigger": "patch", "trigger.size": 5, "trigger.value": 1.0},
    "feature": {"attack.trigger": "feature"},
    "word": {"attack.trigger": "word"},
    "sentence": {"attack.trigger": "sentence"},
}
HELD_OUT_BACKDOORS = ("sine", "warp", "sentence")
_IMAGE_BACKDOORS = tuple(BACKDOORS)[:8]


class Row(NamedTuple):
    """One model on one dataset, as changes to a preset."""

    preset: str
    changes: dict[str, Any]
    backdoors: tuple[str, ...] = _IMAGE_BACKDOORS
    tuning_seeds: tuple[int, ...] = (100,)  # none for a row that is held out


def _set_learning_rates(central: float, honest: float, attacker: float) -> dict[str, float]:
    return {"pretrain.lr": central, "training.lr": honest, "attack.lr": attacker}


_CIFAR10 = {"data.path": DATA_DIRECTORY / "cifar10-jpeg.tar.xz"}
_ADAM = {"training.optimiser": "adam", "pretrain.optimiser": "adam"}
_SLOWER = {"training.lr": 0.02}
# The rows below have small shards and fewer backdoors, so that they take minutes on a CPU.
_FOUR_BACKDOORS = ("patch", "blend", "edge-case", "semantic")
_SMALL_SHARDS = {"data.alpha": 0.5, "data.test_size": 300, "clients.count": 20, "clients.per_round": 6}
_SMALL_SHARDS |= {"training.epochs": 1, "training.batch_size": 32, "attack.milestones": [], "attack.examples": 256}
_FINE_TUNING = _CIFAR10 | _ADAM | _SMALL_SHARDS | {"model.name": "pretrained", "data.train_size": 2600}
_FINE_TUNING |= {"pretrain.epochs": 1, "attack.epochs": 3}
_RESNET = {"model.name": "benchmarks.detection.models:build_narrow_resnet", "data.train_size": 10_000}
_PRETRAINED_RESNET = {"model.pretrained": "timm/resnet18.a1_in1k", "model.size": 64}
_DINOV2 = {"model.pretrained": "facebook/dinov2-small", "model.size": 56, "model.rank": 8}
# Ordinary clients hardly differ, so a skewed one stands out.
_IID = {"model.name": "mlp", "data.alpha": 100, "pretrain.epochs": 1, "attack.lr": 0.05, "attack.epochs": 2}
_IID |= {"training.lr": 0.05, "training.momentum": 0, "training.steps": 10, "training.batch_size": 32}
_TWO_SEEDS = (100, 101)

ROWS = {
    "cifar10-cnn": Row("cifar10", _CIFAR10),
    "cifar10-adam": Row("cifar10", _CIFAR10 | _ADAM | {"data.alpha": 0.5} | _set_learning_rates(2e-3, 1e-3, 1e-3)),
    "cifar10-resnet": Row(
        "cifar10", _CIFAR10 | _SMALL_SHARDS | _RESNET | {"attack.examples": 640}, _FOUR_BACKDOORS, tuning_seeds=()
    ),
    "pretrained-resnet": Row(
        "cifar10",
        _FINE_TUNING | _PRETRAINED_RESNET | _set_learning_rates(1e-3, 3e-4, 5e-4),
        _FOUR_BACKDOORS,
        tuning_seeds=(),
    ),
    "dinov2-lora": Row(
        "cifar10", _FINE_TUNING | _DINOV2 | _set_learning_rates(2e-3, 1e-3, 2e-3), _FOUR_BACKDOORS, tuning_seeds=()
    ),
    "vit": Row(
        "demo",
        _ADAM | _SMALL_SHARDS | {"model.name": "vit", "attack.examples": 400} | _set_learning_rates(2e-3, 1e-3, 2e-3),
        _FOUR_BACKDOORS,
    ),
    "fashion-cnn": Row("fashion", {}, tuning_seeds=_TWO_SEEDS),
    "fashion-mlp": Row("fashion", _SLOWER | {"model.name": "mlp"}, tuning_seeds=_TWO_SEEDS),
    "fashion-iid": Row("fashion", _IID, _FOUR_BACKDOORS, _TWO_SEEDS),
    "fashion-resnet": Row(
        "fashion",
        _SMALL_SHARDS | _RESNET | {"data.train_size": 6000, "training.lr": 0.03, "attack.examples": 400},
        _FOUR_BACKDOORS,
    ),
    "fashion-groupnorm": Row("fashion", _SLOWER | {"model.name": "cnn-gn"}, tuning_seeds=()),
    "new-class": Row("fashion", {"data.new_class": 8, "training.lr": 0.05}, ("patch", "edge-case")),
    "two-classes": Row(
        "fashion", _SLOWER | {"data.classes": [0, 6], "clients.count": 30, "data.alpha": 0.5}, tuning_seeds=_TWO_SEEDS
    ),
    "100-classes": Row(
        "fashion", _SLOWER | {"data.name": "benchmarks.detection.datasets:load_fashion_pairs"}, tuning_seeds=()
    ),
    "table": Row("table", {}, ("feature",), _TWO_SEEDS),
    "text": Row("ag-news", {"data.path": DATA_DIRECTORY / "ag-news.csv"}, ("word", "sentence"), _TWO_SEEDS),
}


def build_experiment(row_name: str, seed: int, backdoor: str | None = None, **changes: Any) -> Experiment:
    """Return the row's experiment, with `backdoor` as its attack."""
    row = ROWS[row_name]
    experiment = read_experiment(row.preset).with_overrides(row.changes | {"seed": seed})
    if backdoor is not None:
        experiment = experiment.with_overrides(BACKDOORS[backdoor])
    if backdoor == "edge-case" and experiment.data.name == "cifar10":
        experiment = experiment.with_overrides({"trigger.path": str(DATA_DIRECTORY / "southwest.npz")})
    return experiment.with_overrides(changes)
