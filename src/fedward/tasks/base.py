"""The interface of a task."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from fedward.core.batches import Batch, count_rows, get_parts, map_batch

Forward = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class RunModel:
    """A copy of the model, as a function from a batch to its raw output.

    Attributes:
        module: The copied model. A task must not keep it.
        forward: The caller's `forward(model, batch)`, if one was passed.
        dtype: The floating-point type in which the copy runs.
    """

    module: nn.Module
    forward: Forward | None
    dtype: torch.dtype

    def __call__(self, batch: Batch) -> Any:
        batch = map_batch(lambda part: part.to(self.dtype) if part.is_floating_point() else part, batch)
        if self.forward is not None:
            return self.forward(self.module, batch)
        if isinstance(batch, dict):
            return self.module(**batch)
        return self.module(*batch) if isinstance(batch, tuple) else self.module(batch)


class Target(NamedTuple):
    """What a backdoor forces. The fields after `description` become those of a `Verdict`."""

    description: str  # a noun phrase for a verdict's reason, such as "label 3"
    index: int | None = None  # type: ignore[assignment]
    direction: int | None = None
    text: str | None = None
    nearest_probes: tuple[int, ...] = ()
    words: tuple[str, ...] = ()  # of the trigger, for a detection that has no `TriggerCandidate`


@dataclass(frozen=True)
class Trial:
    """A copy of the model with a few inputs, from which a task is inferred and constructed.

    Attributes:
        run_model: Returns the raw output for a batch.
        batch: Up to three inputs.
        perturb_model: Given a seed, returns a `run_model` for a copy with large noise added to its weights.
        probes: All probes, or None.
        vocabulary: That of the caller's `Text`, or None.
    """

    run_model: RunModel
    batch: Batch
    perturb_model: Callable[[int], RunModel]
    probes: Batch | None = None
    vocabulary: Any = None

    @property
    def row_count(self) -> int:
        """The number of inputs in `batch`."""
        return count_rows(self.batch)

    @property
    def parts(self) -> list[Tensor]:
        """The tensors of `batch`."""
        return get_parts(self.batch)

    @property
    def dense_parts(self) -> list[Tensor]:
        """The floating-point tensors of `batch`."""
        return [part for part in self.parts if part.is_floating_point()]

    @cached_property
    def output(self) -> Any:
        """The raw output for `batch`."""
        return self.run_model(self.batch)


class Task:
    """The base class of tasks. An instance is picklable, and describes one model's outputs.

    Detectors read only the scores: a matrix of shape (inputs, targets) that behaves like logits, in that a backdoor
    raises or lowers the column of its target. A single column stands for two targets, 0 (down) and 1 (up).

    Attributes:
        name: The value of `task=`, which is also saved with the guard's state.
        has_class_logits: Whether the scores are the model's own class logits.
        has_pooled_scores: Whether a score is a mean over the positions of an output, which training does not optimise.
        has_input_dependent_scores: Whether honest training keeps the scores dependent on the input.
        reference_size: The maximum number of probes that `fit_reference` receives. By default, it is not called.
        detectors: The names of the only detectors to run. By default, all that support the task and the inputs.
    """

    name: ClassVar[str]
    has_class_logits: ClassVar[bool] = False
    has_pooled_scores: ClassVar[bool] = False
    has_input_dependent_scores: ClassVar[bool] = True
    reference_size: ClassVar[int] = 0
    detectors: frozenset[str] | None = None

    def __init__(self, trial: Trial) -> None:
        """Read the form of the outputs from `trial`. Raise `FedwardError` if they do not fit the task."""

    @classmethod
    def matches_model(cls, trial: Trial) -> bool:
        """Return whether to use this task if the caller names none."""
        return False

    def prepare_probes(self, probes: Batch) -> Batch:
        """Return the probes as the guard keeps them. It runs once, and must keep the index of the main part."""
        return probes

    def fit_reference(self, outputs: Tensor) -> Self:
        """Return a copy for one round, given the reference model's `compute_output` on the probes."""
        return self

    def compute_output(self, run_model: RunModel, batch: Batch) -> Tensor:
        """Return the float32 tensor that the task is about, with one row per input: logits, values or embeddings."""
        raise NotImplementedError

    def compute_scores(self, run_model: RunModel, batch: Batch) -> Tensor:
        """Return the differentiable (inputs, targets) matrix. A row depends only on its own input."""
        return self.compute_output(run_model, batch).reshape(count_rows(batch), -1)

    def describe_target(self, column: int) -> Target:
        """Return the target that a column of the scores stands for."""
        return Target(f"output {column}", column)

    def predict(self, output: Tensor) -> Tensor:
        """Return the predictions for a result of `compute_output`. They can serve as `targets`."""
        return output.detach()

    def compute_loss(self, output: Tensor, targets: Tensor) -> Tensor:
        """Return the mean training loss of a result of `compute_output`."""
        return (output - targets).square().mean()

    def force_target(self, predictions: Tensor, column: int) -> Tensor:
        """Return the `targets` that a backdoor for `column` would train on, given the predictions for many inputs."""
        raise NotImplementedError

    def measure_agreement(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Return how well each input's prediction agrees with its target, from 0 to 1."""
        return (predictions == targets).reshape(len(predictions), -1).float().mean(1)


def get_field(output: Any, *names: str) -> Any:
    """Return the first of `names` that a dict or an object has, or None."""
    values = (output.get(name) if isinstance(output, Mapping) else getattr(output, name, None) for name in names)
    return next((value for value in values if value is not None), None)


def iterate_tensors(output: Any) -> Iterator[Tensor]:
    """Yield the floating-point tensors in a raw output of any structure, in order."""
    if isinstance(output, Tensor):
        if output.is_floating_point():
            yield output
    elif isinstance(output, Mapping):
        yield from iterate_tensors(list(output.values()))
    elif isinstance(output, tuple | list):
        for part in output:
            yield from iterate_tensors(part)
    elif is_dataclass(output) or hasattr(output, "logits"):
        yield from iterate_tensors(getattr(output, "__dict__", None))


def describe_output(output: Any) -> str:
    """Return the type and shape of a raw output, for an error message."""
    return f"{output.dtype} of shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
