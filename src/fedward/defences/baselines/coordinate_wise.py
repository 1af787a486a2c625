"""The coordinate-wise median and trimmed mean (Yin et al., ICML 2018)."""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor

from fedward.core.records import State
from fedward.defences.base import Defence, Round
from fedward.defences.baselines import Replies, Weights
from fedward.defences.baselines.geometry import iterate_blocks


class Median(Defence):
    """Takes each coordinate's median over the replies, ignoring reported weights."""

    name = "median"

    def aggregate(self, round: Round, accepted: Replies, weights: Weights) -> State:
        return compute_trimmed_mean(list(accepted.values()), trim_count=len(accepted))


class TrimmedMean(Defence):
    """Averages each coordinate without its highest and lowest values, ignoring reported weights."""

    name = "trimmed-mean"

    trim: float = Field(default=0.2, gt=0, lt=0.5)  # the fraction removed from each end, at least one reply

    def aggregate(self, round: Round, accepted: Replies, weights: Weights) -> State:
        # 0.29 × 100 falls just short of 29 in floating point.
        return compute_trimmed_mean(list(accepted.values()), max(1, int(self.trim * len(accepted) + 1e-9)))


def compute_trimmed_mean(states: Sequence[State], trim_count: int) -> dict[str, Tensor]:
    """Return the coordinate-wise mean without `trim_count` values at each end, or the median if none remain."""
    trim_count = min(trim_count, (len(states) - 1) // 2)
    result = {}
    for key, template in states[0].items():
        means = [_average_middle(block, trim_count) for block in iterate_blocks(states, key)]
        result[key] = torch.cat(means).view(template.shape)
    return result


def _average_middle(block: Tensor, trim_count: int) -> Tensor:
    columns = block.T.contiguous()
    if columns.is_cpu:
        columns.numpy().sort()  # dozens of times as fast as torch's sort
    else:
        columns = columns.sort().values
    middle = columns[:, trim_count : len(block) - trim_count]
    # Relative to the minimum, the mean is exact where the states are equal.
    return middle[:, 0] + (middle - middle[:, :1]).mean(1)
