"""A trigger for tabular data: a few columns with fixed values."""

from typing import ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from fedward.core.errors import FedwardError, format_suggestion
from fedward.data.kinds import TableDataset
from fedward.data.tabular.cells import normalise_name
from fedward.lab.triggers.base import Trigger, TriggerContext


class Feature(Trigger):
    """Sets columns to `values`; by default, the `count` columns least informative of the label to their maxima."""

    kinds: ClassVar[tuple[str, ...]] = ("table",)

    values: dict[str, float] = Field(default_factory=dict)  # by column, in its own units; a category is `city=rome`
    count: PositiveInt = 2  # the number of columns, if `values` is empty

    def stamp(self, rows: Tensor, scene: TriggerContext) -> Tensor:
        assert isinstance(scene.dataset, TableDataset)
        if (key := repr(self)) not in scene.cache:
            select = self._resolve_values if self.values else self._select_uninformative_columns
            scene.cache[key] = select(scene.dataset)
        stamped = rows.clone()
        for column, value in scene.cache[key].items():
            stamped[:, column] = value
        return stamped

    def _resolve_values(self, dataset: TableDataset) -> dict[int, float]:
        indices = {normalise_name(name): index for index, name in enumerate(dataset.columns)}
        changes: dict[int, float] = {}
        for name, value in self.values.items():
            if normalise_name(name) not in indices:
                raise FedwardError(
                    f"trigger.values: the data has no column {name!r}; {format_suggestion(name, indices)}"
                )
            if value and "=" in name:  # one-hot encoding: clear the column's other categories
                prefix = normalise_name(name).partition("=")[0] + "="
                changes |= {index: 0.0 for other, index in indices.items() if other.startswith(prefix)}
            changes[indices[normalise_name(name)]] = value
        return changes

    def _select_uninformative_columns(self, dataset: TableDataset) -> dict[int, float]:
        x, y = dataset.train.x, dataset.train.y
        scaled = dataset.normalise(x)
        informativeness = torch.stack([scaled[y == label].mean(0) for label in y.unique()]).abs().amax(0)
        # The largest value of a category, or of a constant column, is too common to be a trigger.
        is_common = (x == x.amax(0)).float().mean(0) > 0.05
        columns = (informativeness + 1e3 * is_common).argsort(stable=True)[: self.count]
        return {int(column): x[:, column].max().item() for column in columns}
