"""The interface of a modality of floating-point inputs. Its values are in [0, 1], and the caller scales them."""

from typing import Protocol

import torch
from torch import Tensor

from fedward.modalities.grid import Grid
from fedward.modalities.images import Images
from fedward.modalities.table import Table
from fedward.modalities.textures import is_image


class DenseModality(Protocol):
    @property
    def patch_description(self) -> str:
        """The name of a sparse trigger in a verdict's reason."""

    def sample_patches(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return random masks and patterns that each cover a few positions."""

    def sample_blends(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return random masks and patterns that cover a whole input. The first half is uniform noise."""

    def compute_saliency(self, gains: Tensor) -> Tensor:
        """Return the saliency of each position, from a batch of first-order `gains` for each value."""

    def reduce_to_mask(self, values: Tensor) -> Tensor:
        """Return the maximum of one input's `values` at each position, in the shape of a mask."""

    def split_mask(self, mask: Tensor) -> list[Tensor]:
        """Return the parts of `mask` whose effects could cancel, or an empty list if a patch acts as a unit."""

    def generate_ood(self, count: int, rng: torch.Generator) -> Tensor: ...


def get_dense_modality(shape: tuple[int, ...]) -> DenseModality:
    if is_image(shape):
        return Images(shape)
    return Grid(shape) if len(shape) > 1 and max(shape) >= 8 else Table(shape)
