"""The one training loop, for honest clients, attackers and the clean checkpoint alike."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched, count, islice, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedward.data.dataset import Dataset, Examples
from fedward.lab.config.settings import Data, Training
from fedward.lab.training.augmentation import augment_images
from fedward.lab.training.cuda_graph import CudaGraphStep

_CHUNK_VALUES = 2**18  # inputs are augmented several batches at a time, up to this many values

Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]
BatchTransform = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # (pixels in [0, 1], labels) -> the same
Batches = Iterable[tuple[int, tuple[Tensor, Tensor]]]  # (epoch, (inputs, labels))


def cross_entropy(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def compute_bfloat16_loss(loss: Loss, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Compute `loss` in mixed precision. The weights and their gradients stay in float32."""
    with torch.autocast(y.device.type, torch.bfloat16, cache_enabled=False):  # a CUDA graph cannot use the cache
        return loss(model, x, y)


@dataclass(frozen=True)
class BatchLoader:
    """One client's examples, as shuffled and augmented batches."""

    examples: Examples
    dataset: Dataset
    settings: Data
    rng: torch.Generator
    transform: BatchTransform | None = None  # comes after augmentation, so a trigger is never cropped or flipped
    decoys: Callable[[Tensor], Tensor] | None = None  # comes before `transform`, and changes no label
    loss: Loss = cross_entropy  # the task's

    def iterate_inputs(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield one epoch, as the model's inputs and their labels."""
        if self.transform or self.decoys or "text" in self.dataset.kind:
            return ((self.dataset.normalise(pixels), labels) for pixels, labels in self.iterate_raw_inputs(batch_size))
        return self._iterate_split_chunks(batch_size, self.dataset.normalise)

    def iterate_raw_inputs(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield one epoch, as raw inputs (for images, pixels in [0, 1]) and their labels."""
        for pixels, labels in self._iterate_split_chunks(batch_size, lambda pixels: pixels):
            pixels = self.decoys(pixels) if self.decoys else pixels
            yield self.transform(pixels, labels) if self.transform else (pixels, labels)

    def _iterate_split_chunks(
        self, batch_size: int, convert: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        x, y, settings = self.examples.x, self.examples.y, self.settings
        order = torch.randperm(len(y), generator=self.rng).to(y.device, non_blocking=True)
        sizes = [min(batch_size, len(y) - start) for start in range(0, len(y), batch_size)]
        if len(sizes) > 1 and sizes[-1] == 1:
            sizes[-2:] = [batch_size + 1]  # BatchNorm cannot train on a batch of one
        augment = partial(augment_images, rng=self.rng, crop=settings.crop, flip=settings.flip, jitter=settings.jitter)
        chunk_values = _CHUNK_VALUES if x.is_cpu else 8 * _CHUNK_VALUES
        for chunk_sizes in batched(sizes, max(1, chunk_values // (batch_size * math.prod(x.shape[1:])))):
            rows, order = order[: sum(chunk_sizes)], order[sum(chunk_sizes) :]
            inputs = convert(self.dataset.raw(x.index_select(0, rows), augment))
            yield from zip(inputs.split(chunk_sizes), y.index_select(0, rows).split(chunk_sizes), strict=True)


def iterate_batches(loader: BatchLoader, plan: Training) -> Batches:
    epochs = count() if plan.steps else range(plan.epochs)
    return islice(((epoch, batch) for epoch in epochs for batch in loader.iterate_inputs(plan.batch_size)), plan.steps)


def train_model(model: nn.Module, loader: BatchLoader, plan: Training, **options: Any) -> None:
    """Train `model` in place on a client's examples. `options` go to `run_optimiser`."""
    run_optimiser(model, iterate_batches(loader, plan), plan, **{"loss": loader.loss, **options})


def run_optimiser(
    model: nn.Module,
    steps: Batches,
    plan: Training,
    *,
    loss: Loss = cross_entropy,
    parameters: Iterable[nn.Parameter] | None = None,
    after_step: Callable[[], Any] | None = None,
    momenta: list[Tensor | None] | None = None,
    cuda_graph: CudaGraphStep | None = None,
) -> None:
    """Take a step of the optimiser on each batch.

    Args:
        parameters: What to train; by default, all that is not frozen.
        after_step: Runs without gradients after each step, to project or mask the weights.
        momenta: A list, empty at first, that carries SGD's momentum from one call to the next.
        cuda_graph: A CUDA graph of `model`. It replaces the default `loss` and `parameters`.
    """
    weights = [p for p in (model.parameters() if parameters is None else parameters) if p.requires_grad]
    momenta = [] if momenta is None else momenta
    momenta[:] = [
        None if m is None else _match_layout(m, w) for w, m in zip(weights, momenta or repeat(None), strict=False)
    ]
    # The fused kernel makes one pass over the memory in place of four.
    is_fused = all(weight.is_floating_point() and _is_dense(weight) for weight in weights)
    moments = _initialise_moments(weights) if plan.optimiser == "adam" else None
    model.train()
    for epoch, (x, y) in steps:
        if cuda_graph:
            gradients = cuda_graph.compute_gradients(x, y)
        else:
            gradients = list(torch.autograd.grad(loss(model, x, y), weights, materialize_grads=True))
        lr = plan.lr * plan.decay ** sum(epoch >= milestone for milestone in plan.milestones)
        with torch.no_grad():
            # The functional form: building an Optimizer imports the compiler, which takes a second per worker.
            if moments is None:
                sgd(
                    list(weights), list(map(_match_layout, gradients, weights)), momenta, fused=is_fused,
                    foreach=not is_fused, lr=lr, momentum=plan.momentum, weight_decay=plan.weight_decay, dampening=0,
                    nesterov=False, maximize=False,
                )  # fmt: skip
            else:
                adam(
                    list(weights), list(gradients), **moments, max_exp_avg_sqs=[], foreach=True, lr=lr,
                    beta1=plan.momentum, beta2=0.999, eps=1e-8, weight_decay=plan.weight_decay,
                    decoupled_weight_decay=True, amsgrad=False, maximize=False,
                )  # fmt: skip
            if after_step:
                after_step()


def _is_dense(weight: Tensor) -> bool:
    return weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)


def _match_layout(tensor: Tensor, weight: Tensor) -> Tensor:
    """Return `tensor` in the memory layout of `weight`, because the fused kernel ignores strides."""
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    return tensor if tensor.stride() == weight.stride() else torch.empty_like(weight).copy_(tensor)


def _initialise_moments(weights: list[nn.Parameter]) -> dict[str, Any]:
    means, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    return {"exp_avgs": means, "exp_avg_sqs": squares, "state_steps": [torch.tensor(0.0) for _ in weights]}
