"""The base class of triggers, and their context."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedward.core.options import Options
from fedward.data.dataset import Dataset


@dataclass(frozen=True)
class TriggerContext:
    """Everything that a trigger may depend on.

    Attributes:
        dataset: The experiment's dataset.
        seed: The run's seed, for values that are fixed, such as a pattern.
        rng: A generator for values that differ between batches.
        cache: Values that are expensive to compute and constant during the run.
    """

    dataset: Dataset
    seed: int
    rng: torch.Generator
    cache: dict[str, Any]


class Trigger(Options):
    """The base class of triggers. Declare settings as annotated attributes, and override `stamp`."""

    # The supported data types. `stamp` receives inputs of the first type; for a pair, that component.
    kinds: ClassVar[tuple[str, ...]] = ("images", "image-text")

    def stamp(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        """Return new images (n, c, h, w) in [0, 1] with the trigger applied, without modifying `pixels`."""
        raise NotImplementedError

    def stamp_tests(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        """Return the inputs on which the attack success rate is measured; by default, `stamp`'s."""
        return self.stamp(pixels, scene)

    def with_decoys(self, pixels: Tensor, scene: TriggerContext) -> Tensor:
        """Return an attacker's batch, before poisoning, with partial triggers that keep their true labels."""
        return pixels

    def check(self, target: int, scene: TriggerContext) -> None:
        """Raise FedwardError if mapping this trigger to `target` would not be a backdoor."""

    def withheld(self, scene: TriggerContext) -> Tensor:
        """Return the indices of `scene.dataset.train` to exclude from all clients' shards."""
        return torch.empty(0, dtype=torch.int64)
