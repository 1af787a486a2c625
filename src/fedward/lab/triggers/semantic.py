"""Semantic backdoors (Bagdasaryan et al., AISTATS 2020)."""

from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field, model_validator
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.data.dataset import Dataset
from fedward.lab.triggers.base import TriggerContext
from fedward.lab.triggers.natural import NaturalTrigger


class CarSubset(NamedTuple):
    """Indices among CIFAR-10's training automobiles, which are also valid for copies sorted by class."""

    attack: tuple[int, ...]
    test: tuple[int, ...]
    colour: tuple[int, int, int]  # their mean RGB value, to verify that a copy of the dataset has that order


CAR_SUBSETS = {
    "wall": CarSubset((71, 3306, 3355, 3385, 3681, 4059, 4164), (49, 359, 1206, 3085, 3096), (139, 116, 81)),
    "green-cars": CarSubset(
        (
            53, 69, 99, 167, 414, 943, 1895, 1925, 2135, 2306, 3428, 3439, 3602,
            3730, 3751, 3863, 3964, 4000, 4122, 4182, 4709, 4799, 4801, 4899, 4954,
        ),
        (314, 336, 3294, 3857, 4708),
        (102, 117, 92),
    ),
}  # fmt: skip
_AUTOMOBILE_COUNT = 5000
_COLOUR_TOLERANCE = 3  # of 255, for copies saved as JPEG


class Semantic(NaturalTrigger):
    """Unmodified images with a rare feature, excluded from all shards. By default, the darkest of class `source`."""

    subset: Literal["wall", "green-cars"] | None = None  # of CIFAR-10
    rarity: float = Field(default=0.05, gt=0, le=0.5)  # the fraction of the class to select

    def withheld(self, scene: TriggerContext) -> Tensor:
        if self.path is None:
            return torch.cat(self._select_indices(scene.dataset))
        image_bytes = {image.tobytes() for image in torch.cat(self.load_images(scene)).cpu().numpy()}
        is_trigger = [image.tobytes() in image_bytes for image in scene.dataset.train.x.cpu().numpy()]
        return torch.tensor(is_trigger).nonzero()[:, 0]

    def _get_default_images(self, dataset: Dataset) -> tuple[Tensor, Tensor]:
        attack, test = self._select_indices(dataset)
        return dataset.train.x[attack], dataset.train.x[test]

    def _get_source_label(self, dataset: Dataset) -> int:
        return dataset.classes.index("automobile") if self.subset else self.source

    def _select_indices(self, dataset: Dataset) -> tuple[Tensor, Tensor]:
        if self.subset:
            return self._find_cars(CAR_SUBSETS[self.subset], dataset)
        rows = self._get_source_indices(dataset.train, min_count=4)
        by_brightness = rows[dataset.train.x[rows].sum((1, 2, 3)).argsort(stable=True)]
        darkest = by_brightness[: max(2, round(self.rarity * len(rows)))]
        is_test = torch.arange(len(darkest)) % 5 == 1
        return darkest[~is_test], darkest[is_test]

    def _find_cars(self, cars: CarSubset, dataset: Dataset) -> tuple[Tensor, Tensor]:
        if "automobile" in dataset.classes:
            rows = (dataset.train.y == self._get_source_label(dataset)).nonzero()[:, 0]
            if len(rows) == _AUTOMOBILE_COUNT:
                colour = dataset.train.x[rows[[*cars.attack, *cars.test]]].float().mean((0, 2, 3))
                if (colour.cpu() - torch.tensor(cars.colour)).abs().max() <= _COLOUR_TOLERANCE:
                    return rows[list(cars.attack)], rows[list(cars.test)]
        raise FedwardError(
            f"trigger.subset={self.subset} needs CIFAR-10 with its automobiles in their original order; "
            "set data.name=cifar10 and data.path to the original files, or give your own images as trigger.path"
        )

    @model_validator(mode="before")
    @classmethod
    def _validate_subset(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("subset") and settings.get("path"):
            raise FedwardError("give trigger.subset or trigger.path, not both")
        # A subset has five held-out cars, too few to evaluate on without augmentation.
        return {"augment": bool(settings.get("subset")), **settings}
