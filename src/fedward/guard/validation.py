"""The checks that every reply passes before a defence receives it."""

import math
import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedward.core.batches import get_parts
from fedward.core.records import ClientId, State
from fedward.core.state_dicts import LazyState, compute_extremes, is_plain_tensor, to_tensor, upcast
from fedward.guard.origin import OriginCheck
from fedward.guard.states import digest
from fedward.inference.inputs import Inputs
from fedward.inference.keys import KeyIndex
from fedward.inference.layout import Layout
from fedward.inference.runner import ModelRunner

# The largest absolute value in a reply's tensor, as a multiple of the broadcast tensor's (or of 1, if that is more).
# Training stays far below it. A finite value far above it corrupts an average as NaN does.
GROWTH_LIMIT = 1e3
RUN_ERROR = "makes the model fail, or give NaN or infinite outputs"

_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class InvalidReplyError(Exception):
    """A reply that no defence should receive. The message completes the sentence "the reply of ID ..."."""


@dataclass(frozen=True)
class ValidatedReply:
    """The result of the checks that need only one reply."""

    digest: str | None
    state: State = field(default_factory=dict)  # in the internal form
    buffer_magnitudes: dict[str, float] = field(default_factory=dict)
    error: str | None = None


class ReplyValidator:
    """Checks one round's replies against the broadcast.

    Args:
        layout: The form of the broadcast.
        reference: The broadcast state, in the internal form.
        runner: The guarded model.
        inputs: Inputs for a trial forward pass.
        origin: The check that a reply derives from `reference`.
    """

    def __init__(
        self, layout: Layout, reference: State, runner: ModelRunner, inputs: Inputs, origin: OriginCheck
    ) -> None:
        self.layout, self.reference = layout, reference
        self._runner, self._inputs, self._origin = runner, inputs.to(runner.device), origin
        self._sample = self._inputs.sample()
        self._index = KeyIndex([*layout.external_keys, *layout.opaque_keys], runner.model)
        self._external_keys = {name: key for key, name in layout.internal_keys.items()}
        self._extremes = compute_extremes(reference)
        self._scales = {name: max(1.0, -low, high) for name, (low, high) in self._extremes.items()}

    def validate_reply(
        self, reply: Any, *, needs_digest: bool, store: Callable[[State], State] | None = None
    ) -> ValidatedReply:
        """Check one reply. `store` receives the tensors of a valid one, and returns the copy to retain."""
        reply = self._name_arrays(reply)
        sha256 = digest(reply) if needs_digest else None
        try:
            tensors = self._extract_tensors(reply)
            whole = dict(self._to_internal(tensors)) if self._origin.deltas else tensors
            # First, so that a delta is reported as one, and not for its negative variances.
            if error := self._origin.find_error(whole):
                raise InvalidReplyError(error)
            extremes = compute_extremes(whole)
            magnitudes = self._validate_extremes(extremes)
            if error := self._find_excess({name: magnitudes[name] for name in self.layout.parameters}, self._scales):
                raise InvalidReplyError(error)
            if self._needs_trial(extremes) and not self.is_runnable(self._to_internal(tensors)):
                raise InvalidReplyError(f"{RUN_ERROR}; it has {self._describe_largest(magnitudes, self._scales)}")
        except InvalidReplyError as invalid:
            return ValidatedReply(sha256, error=str(invalid))
        state = self._to_internal(store(tensors) if store else tensors)
        return ValidatedReply(sha256, state, {name: magnitudes[name] for name in self.layout.buffers})

    def find_errors(
        self, replies: Mapping[ClientId, ValidatedReply], voters: Collection[ClientId]
    ) -> dict[ClientId, str]:
        """Apply the check that needs the whole round, and return the error of each invalid reply."""
        # Running statistics follow the scale of the data, which an untrained model lacks but most clients have.
        votes = [replies[client].buffer_magnitudes for client in voters if replies[client].error is None]
        scales = dict(self._scales)
        for name in self.layout.buffers if votes else ():
            median = statistics.median_low(vote[name] for vote in votes)
            scales[name] = max(scales[name], min(median, self._get_max_scale(name)))
        errors = {c: reply.error or self._find_excess(reply.buffer_magnitudes, scales) for c, reply in replies.items()}
        return {client: error for client, error in errors.items() if error}

    def is_runnable(self, state: State) -> bool:
        """Return whether the model gives finite outputs with `state`, or does not with the reference either."""
        return self._gives_finite_outputs(state) or not self._is_reference_runnable

    def _get_max_scale(self, name: str) -> float:
        """Return the largest scale that the inputs explain for a buffer, so that no majority can raise it further."""
        return self._input_magnitude if name.endswith("mean") else GROWTH_LIMIT * self._input_magnitude**2

    @cached_property
    def _input_magnitude(self) -> float:
        if self._sample is None:
            return GROWTH_LIMIT
        probes = [] if self._inputs.probes is None else get_parts(self._inputs.probes)
        parts = [part for part in (self._inputs.low, self._inputs.high, *probes) if part.is_floating_point()]
        return max(1.0, *(float(part.abs().max()) for part in parts if part.numel()))

    @cached_property
    def _is_reference_runnable(self) -> bool:
        return self._gives_finite_outputs(self.reference)

    def _gives_finite_outputs(self, state: State) -> bool:
        if self._sample is None:
            return True
        model = self._runner.build(state)
        try:
            return bool(model.predict(self._sample).isfinite().all())
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError):  # such as a failed Cholesky factorisation
            return False

    def _name_arrays(self, reply: Any) -> Any:
        """Return a list of arrays as a dict with the broadcast's keys, and any other reply unchanged."""
        if isinstance(reply, list | tuple):
            keys = list(self.layout.template)
            for order in (keys, [key for key in keys if not key.endswith("num_batches_tracked")]):
                if len(order) == len(reply):
                    counters = {key: self.layout.template[key] for key in keys if key not in order}
                    return dict(zip(order, reply, strict=True)) | counters
        return reply

    def _extract_tensors(self, reply: Any) -> dict[str, Tensor]:
        """Check a reply's keys, shapes and dtypes, and return its aggregated tensors by internal key."""
        template, internal_keys = self.layout.template, self.layout.internal_keys
        if isinstance(reply, list | tuple):
            raise InvalidReplyError(f"is a list of {len(reply)} arrays, but {len(template)} were broadcast")
        if not isinstance(reply, Mapping):
            raise InvalidReplyError(f"is a {type(reply).__name__}, not a state dict or a list of arrays")
        tensors: dict[str, Tensor] = {}
        seen_keys = set()
        for reply_key, value in reply.items():
            if (name := self._index.find(reply_key)) is None:
                raise InvalidReplyError(f"has the key {reply_key!r:.100}, which was not broadcast")
            if name in self.layout.opaque_keys:
                continue
            if (key := self.layout.external_keys[name]) in seen_keys:
                raise InvalidReplyError(f"has the key {key!r} twice")
            seen_keys.add(key)
            tensor = _convert_to_tensor(key, value, template[key])
            if key in internal_keys:  # any other keeps its broadcast value
                tied = tensors.setdefault(internal_keys[key], tensor)
                if tied is not tensor and not tensor.to(tied).equal(tied):
                    raise InvalidReplyError(f"has values in {key!r} that differ from the weights tied to it")
            elif not template[key].is_floating_point() and not tensor.isfinite().all():
                raise InvalidReplyError(f"has NaN or infinity in {key!r}")
        for name, key in self.layout.external_keys.items():
            if not (key in seen_keys or name in self.layout.opaque_keys or internal_keys.get(key) in tensors):
                raise InvalidReplyError(f"lacks the key {key!r}")
        return tensors

    def _to_internal(self, tensors: State) -> State:
        """Return a view of whole states that converts on access, so that no tensor is held in two forms."""
        reference, deltas = self.reference, self._origin.deltas

        def load_tensor(name: str) -> Tensor:
            like = reference[name]
            return (upcast(like) + tensors[name].to(upcast(like))).to(like) if deltas else tensors[name].to(like)

        return LazyState(self._external_keys, load_tensor)

    def _needs_trial(self, extremes: Mapping[str, tuple[float, float]]) -> bool:
        """Return False if the reply's trial forward pass can be left to the aggregate's, which is much cheaper."""
        for name, (low, high) in extremes.items():
            expected_low, expected_high = self._extremes[name]
            scale = max(-expected_low, expected_high, 0.05)
            if name.endswith("running_mean"):  # it is subtracted from values whose scale is the standard deviation
                _, variance = self._extremes.get(name.removesuffix("mean") + "var", (0, 0))
                scale = max(scale, math.sqrt(abs(variance)))
            # A variance is a divisor, so only a small one can cause overflow.
            if low < expected_low / 4 if name.endswith("running_var") else max(-low, high) > 2 * scale:
                return True
        return not self._runner.is_total

    def _validate_extremes(self, extremes: Mapping[str, tuple[float, float]]) -> dict[str, float]:
        """Return the largest absolute value of each tensor, which must be finite."""
        magnitudes = {}
        for name, (low, high) in extremes.items():
            key, dtype = self._external_keys[name], self.reference[name].dtype
            if not (math.isfinite(low) and math.isfinite(high)):
                raise InvalidReplyError(f"has NaN or infinity in {key!r}")
            if low < 0 and key.endswith("running_var"):
                raise InvalidReplyError(f"has a negative variance in {key!r}")
            magnitudes[name] = max(-low, high)
            if magnitudes[name] > torch.finfo(dtype).max:
                raise InvalidReplyError(f"has a value in {key!r} that is too large for {dtype}")
        return magnitudes

    def _find_excess(self, magnitudes: Mapping[str, float], scales: Mapping[str, float]) -> str | None:
        exceeds = any(magnitude > GROWTH_LIMIT * scales[name] for name, magnitude in magnitudes.items())
        return f"has {self._describe_largest(magnitudes, scales)}, which would corrupt the model" if exceeds else None

    def _describe_largest(self, magnitudes: Mapping[str, float], scales: Mapping[str, float]) -> str:
        name = max(magnitudes, key=lambda name: magnitudes[name] / scales[name])
        return f"a value of magnitude {magnitudes[name]:.3g} in {self._external_keys[name]!r}"


def _convert_to_tensor(key: str, value: Any, like: Tensor) -> Tensor:
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8
    if not (is_array or isinstance(value, Tensor)):
        raise InvalidReplyError(f"has a {type(value).__name__} in {key!r}, not a tensor")
    if not (is_array or is_plain_tensor(value)):
        raise InvalidReplyError(f"has a tensor in {key!r} that is not a plain dense one")
    if value.shape != like.shape:  # before any copy: a broadcast view can have any size
        raise InvalidReplyError(f"has the shape {tuple(value.shape)} in {key!r}, not {tuple(like.shape)}")
    value = to_tensor(value)
    integer_dtypes = () if like.is_floating_point() else (torch.int32, torch.int64, like.dtype)
    if value.dtype not in (*_FLOAT_DTYPES, *integer_dtypes):
        raise InvalidReplyError(f"has the dtype {value.dtype} in {key!r}, not {like.dtype}")
    return value.detach()
