"""The table's cells, their images and their experiments."""

import io
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.core.files import write_atomically
from fedward.data.load import load_dataset
from fedward.lab.config.settings import Experiment
from fedward.lab.triggers.base import TriggerContext
from fedward.lab.triggers.semantic import Semantic

ATTACKS = ("vanilla", "pgd", "neurotoxin", "chameleon")
TRIGGERS = ("pixel", "blend", "semantic", "edge")

_DATASET_FILE, _CARS_FILE = "cifar10.npz", "wall-cars.npz"


class Cell(NamedTuple):
    attack: str
    trigger: str


CELLS = tuple(itertools.starmap(Cell, itertools.product(ATTACKS, TRIGGERS)))


def select_cells(patterns: list[str]) -> list[Cell]:
    """Return the cells that match any of `patterns`: an attack, a trigger or `attack:trigger`. By default, all."""
    matches = {pattern: {cell for cell in CELLS if pattern in (*cell, ":".join(cell))} for pattern in patterns}
    for pattern, cells in matches.items():
        if not cells:
            raise FedwardError(f"{pattern!r} matches no cell; give one of {ATTACKS}, of {TRIGGERS}, or attack:trigger")
    return [cell for cell in CELLS if not patterns or any(cell in cells for cells in matches.values())]


def get_diagonal_index(cell: Cell) -> int:
    """Return the cell's diagonal in the table. Each diagonal holds every attack and every trigger once."""
    return (TRIGGERS.index(cell.trigger) - ATTACKS.index(cell.attack)) % len(TRIGGERS)


def split_wall_cars(base: Experiment, data_directory: Path) -> None:
    """Write CIFAR-10 without the 12 striped-wall cars, and those cars, to `data_directory`.

    The semantic trigger's images belong to no client. Removing them for every trigger gives all cells the same
    shards, and so one checkpoint.
    """
    dataset, trigger = load_dataset(base.data.name, base.data.path), Semantic(subset="wall")
    context = TriggerContext(dataset, base.seed, torch.Generator(), {})
    attack_cars, test_cars = trigger.load_images(context)
    _write_arrays(data_directory / _CARS_FILE, x_train=attack_cars, x_test=test_cars)
    train, test = dataset.train[~torch.isin(torch.arange(len(dataset.train)), trigger.withheld(context))], dataset.test
    _write_arrays(data_directory / _DATASET_FILE, x_train=train.x, y_train=train.y, x_test=test.x, y_test=test.y)


def build_experiment(base: Experiment, cell: Cell, defence: str, data_directory: Path, edge_images: Path) -> Experiment:
    """Return the experiment of one cell and defence. It reads the files that `split_wall_cars` writes."""
    trigger_settings: dict[str, dict[str, Any]] = {
        "semantic": {"path": str(data_directory / _CARS_FILE), "augment": True},
        "edge": {"path": str(edge_images)},
    }
    changes: dict[str, Any] = {
        "data.path": data_directory / _DATASET_FILE,
        "defence.name": defence,
        "attack.name": cell.attack,
        "attack.trigger": cell.trigger,
        "trigger": trigger_settings.get(cell.trigger, {}) | base.trigger,
    }
    if defence == "oracle":
        # The oracle discards the attacker's update, so one cheap attack stands for all four.
        changes |= {"attack.name": "vanilla", "attack.epochs": 1}
    return base.with_overrides(changes)


def _write_arrays(path: Path, **tensors: Tensor) -> None:
    arrays = {key: (value.permute(0, 2, 3, 1) if value.ndim == 4 else value).numpy() for key, value in tensors.items()}
    np.savez(buffer := io.BytesIO(), **arrays)
    write_atomically(path, buffer.getvalue())
