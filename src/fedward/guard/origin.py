"""Detects replies that were not trained from the broadcast: deltas, other models and rescaled states.

It regresses a sample of a reply's weight matrices on the broadcast's. Training gives a slope near 1, however long the
update is, because the update is nearly orthogonal to the weights. This check is for mistakes, not for attackers.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fedward.core.records import State
from fedward.inference.layout import Layout

_SAMPLES_PER_TENSOR = 1024
_MIN_SAMPLES = 8
_MIN_SLOPE = 0.25
# Long training with weight decay shrinks the start, but stays correlated with it and replaces most of its norm.
_MIN_DECAYED_SLOPE, _MIN_DECAYED_RATIO = 0.1, 0.7
_MIN_CONVERGED_RATIO = 1.2  # of a converged linear model's norm to its start's; another initialisation gives 1
_SIGNIFICANCE = 6.0  # standard errors: the slope of a few weights with a long update can have any value
_PARALLEL_COSINE = 0.95
# The L2 norm of a delta relative to the broadcast's. Among peers it is lower, to admit other initialisation schemes.
_MAX_DELTA_RATIO, _MAX_PEER_DELTA_RATIO = 0.5, 0.3
_MIN_DOUBLED_SLOPE, _MAX_SLOPE = 1.75, 4.0


class _Regression(NamedTuple):
    slope: float
    standard_error: float
    norm_ratio: float
    cosine: float

    @property
    def lacks_reference(self) -> bool:
        return self.slope < min(_MIN_SLOPE, 1 - _SIGNIFICANCE * self.standard_error)


class OriginCheck:
    """Checks replies against one broadcast.

    Args:
        layout: The form of the broadcast.
        reference: The broadcast state, in the internal form.
        ignored_keys: The parameters that the model rescales when it runs, as `nn.Embedding(max_norm=...)` does.
        deltas: Whether replies should be differences from `reference`.
        shared_start: Whether replies start from `reference`. Peers' models need not.
        format_only: Whether to detect only a delta in place of a state, or the reverse.
        round_number: The number of the round.
    """

    def __init__(
        self,
        layout: Layout,
        reference: State,
        ignored_keys: Collection[str],
        *,
        deltas: bool = False,
        shared_start: bool = True,
        format_only: bool = False,
        round_number: int = 1,
    ) -> None:
        self.deltas, self._shared_start = deltas, shared_start
        self._format_only = format_only or not shared_start
        keys = [key for key in layout.parameters if reference[key].ndim > 1] or list(layout.parameters)
        keys = [key for key in keys if key not in ignored_keys]
        self._samples = {key: _sample_values(reference[key]) for key in keys}
        # A client may refactorise an adapter, so its factors need not resemble the broadcast ones.
        self._dense_keys = layout.exclude_factors(keys)
        # A linear model converges to weights that do not depend on its start. From zeros, it doubles in round 2.
        self._is_linear = len(self._dense_keys) == 1
        self._may_double = self._is_linear and round_number == 2

    def find_error(self, state: State) -> str | None:
        """Return why the whole state `state` cannot derive from the reference, or None."""
        samples = {key: _sample_values(state[key]) for key in self._samples}
        if (fit := self._fit_regression(samples)) is None:
            return None
        is_parallel = fit.cosine > _PARALLEL_COSINE
        if self.deltas and is_parallel and fit.slope > _MIN_DOUBLED_SLOPE and not self._may_double:
            return "looks like a whole state, not a delta; send differences, or pass reply_format='state'"
        max_ratio = _MAX_DELTA_RATIO if self._shared_start else _MAX_PEER_DELTA_RATIO
        # A constraint in the training loop, such as unit-norm embeddings, can rescale the largest tensor.
        if fit.lacks_reference and any(self._is_retained(key, values) for key, values in samples.items()):
            return None
        if not self.deltas and fit.lacks_reference and fit.norm_ratio < max_ratio and not is_parallel:
            remedy = ", or pass reply_format='delta'" if self._shared_start else ""
            return f"looks like a difference (delta) or a gradient, not a trained state; send whole states{remedy}"
        if self._format_only:
            return None
        if len(self._dense_keys) < len(samples):
            fit = self._fit_regression({key: samples[key] for key in self._dense_keys})
        return None if fit is None else self._find_other_origin(fit)

    def _is_retained(self, key: str, values: Tensor) -> bool:
        fit = self._fit_regression({key: values})
        return fit is not None and fit.cosine > _PARALLEL_COSINE and abs(fit.slope - 1) < _MIN_SLOPE

    def _find_other_origin(self, fit: _Regression) -> str | None:
        if abs(fit.cosine) > _PARALLEL_COSINE:
            if fit.lacks_reference or (fit.slope > _MAX_SLOPE and not self._is_linear):
                return f"is the broadcast times {fit.slope:.3g}; send the trained state without weighting it"
            return None
        has_decayed = fit.slope > max(_MIN_DECAYED_SLOPE, _SIGNIFICANCE * fit.standard_error)
        has_decayed &= fit.norm_ratio > _MIN_DECAYED_RATIO
        if not fit.lacks_reference or has_decayed or (self._is_linear and fit.norm_ratio > _MIN_CONVERGED_RATIO):
            return None
        return (
            "was not trained from the broadcast: its weights are nearly unrelated to it. The client may have skipped "
            "load_state_dict, or sent another checkpoint, a gradient or a difference (delta)"
        )

    def _fit_regression(self, samples: Mapping[str, Tensor]) -> _Regression | None:
        if not samples:
            return None
        # Zeros in a tensor that has other values are pruned weights, or the padding of a lower-rank adapter.
        mask = torch.cat([(values != 0) | ~values.any() for values in samples.values()])
        pairs = torch.stack([torch.cat(list(samples.values())), torch.cat([self._samples[key] for key in samples])])
        pairs = (pairs * mask).double()
        (reply_square, product), (_, reference_square) = (pairs @ pairs.T).tolist()
        if (count := int(mask.sum())) < _MIN_SAMPLES or not reference_square or not math.isfinite(reply_square):
            return None
        slope, norm_ratio = product / reference_square, math.sqrt(reply_square / reference_square)
        standard_error = math.sqrt(max(norm_ratio**2 - slope**2, 0) / (count - 1))
        return _Regression(slope, standard_error, norm_ratio, slope / norm_ratio if norm_ratio else 0.0)


def _sample_values(tensor: Tensor) -> Tensor:
    # An odd stride does not keep to the same few columns of a matrix whose width is a power of two.
    indices = torch.arange(0, tensor.numel(), tensor.numel() // _SAMPLES_PER_TENSOR | 1, device=tensor.device)
    return tensor.take(indices).to("cpu", torch.float32)
