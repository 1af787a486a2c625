"""Edge-case backdoors (Wang et al., NeurIPS 2020)."""

from torch import Tensor

from fedward.data.dataset import Dataset
from fedward.lab.triggers.natural import NaturalTrigger

_MAX_COUNTS = 784, 196  # the sizes of the paper's training and test sets


class Edge(NaturalTrigger):
    """Out-of-distribution images. Without `path`, the negatives of the images of class `source`."""

    def _get_default_images(self, dataset: Dataset) -> tuple[Tensor, Tensor]:
        train, test = (
            255 - split.x[self._get_source_indices(split, min_count=1)[:max_count]]
            for split, max_count in zip((dataset.train, dataset.test), _MAX_COUNTS, strict=True)
        )
        return train, test
