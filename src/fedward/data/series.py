"""Data for forecasting: windows of time series, each with the values that follow it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.data.dataset import Dataset, Examples, split_examples

MAX_WINDOW_VALUES = 2**25  # the stride grows until all windows together have about this many values


@dataclass(frozen=True)
class SeriesDataset(Dataset):
    """`x` holds past values and `y` the next ones, standardised per series. `groups` holds the series' indices."""

    kind: ClassVar[str] = "series"
    task: ClassVar[str] = "regression"

    def raw(self, x: Tensor, augment: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        return x

    def normalise(self, rows: Tensor) -> Tensor:
        return rows


class Series(NamedTuple):
    """One time series.

    Attributes:
        values: Its values at equal intervals, oldest first. NaN marks a missing one.
        test_start: The index of its first test value.
    """

    values: np.ndarray
    test_start: int


@dataclass(frozen=True)
class SeriesCorpus:
    """Time series before they are cut into windows.

    Attributes:
        series: One series per site.
    """

    series: Sequence[Series]

    def encode(self, length: int, output_length: int) -> SeriesDataset:
        """Cut into windows of `length` inputs and `output_length` targets. Windows with a missing value are dropped."""
        width, parts = length + output_length, []
        stride = math.ceil(width * sum(len(values) for values, _ in self.series) / MAX_WINDOW_VALUES)
        for index, (values, test_start) in enumerate(self.series):
            observed = values[:test_start][np.isfinite(values[:test_start])]
            if len(values) < width or not len(observed):
                continue
            scale = observed.std() if np.ptp(observed) else 1
            windows = sliding_window_view((values - observed.mean()) / scale, width)[::stride]
            starts = np.arange(len(windows)) * stride
            is_test = starts + length >= test_start
            # No value is a target in both splits.
            is_valid = np.isfinite(windows).all(1) & (is_test | (starts + width <= test_start))
            parts.append((windows[is_valid].astype(np.float32), np.full(is_valid.sum(), index), is_test[is_valid]))
        if len({bool(flag) for *_, is_test in parts for flag in np.unique(is_test)}) < 2:
            raise FedwardError(
                f"the series have too few consecutive values for a training and a test window of {length} inputs and "
                f"{output_length} targets; lower data.length or data.output_length"
            )
        windows, groups, is_test = map(np.concatenate, zip(*parts, strict=True))
        x, y = torch.from_numpy(windows).split([length, output_length], 1)
        examples = Examples(x, y, torch.from_numpy(groups))
        return SeriesDataset(*split_examples(examples, is_test), tuple(f"t+{n + 1}" for n in range(output_length)))
