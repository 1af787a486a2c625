"""Trains several clients' copies of a built-in model as one, to share the overhead of each operator call."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fedward.core.records import State
from fedward.lab.config.settings import Training
from fedward.lab.training.cuda_graph import CudaGraphStep
from fedward.lab.training.loop import BatchLoader, Loss, iterate_batches, run_optimiser


class GroupedLinear(nn.Linear):
    """Applies the n-th matrix of its weight, of shape (groups, inputs, outputs), to the n-th part of each row."""

    def forward(self, x: Tensor) -> Tensor:
        count, inputs, _ = self.weight.shape
        groups = x.reshape(-1, count, inputs).transpose(0, 1)
        return torch.baddbmm(self.bias[:, None], groups, self.weight).transpose(0, 1).flatten(1)


class ModelStack:
    """A reusable model that holds `count` clients' weights, stacked along a new first axis.

    Each client has its own range of every layer's features, so no value passes between clients.

    Args:
        model: A model to modify in place. If `count` is above 1, it must be a multilayer perceptron.
        count: The number of clients.
        loss: The mean loss of one client's batch.
    """

    def __init__(self, model: nn.Module, count: int, loss: Loss) -> None:
        for layer in model.modules():
            if count > 1 and isinstance(layer, nn.Linear):
                _widen_layer(layer, count)
        self.model = model
        self._loss = loss if count == 1 else partial(_compute_stacked_loss, loss, count)
        self.cuda_graph = CudaGraphStep(model, self._loss) if next(model.parameters()).is_cuda else None
        state = model.state_dict()
        parts = [{key: value[index].t() for key, value in state.items()} for index in range(count) if count > 1]
        self._states = parts or [state]

    def load_states(self, states: Sequence[State]) -> None:
        for own, state in zip(self._states, states, strict=True):
            torch._foreach_copy_(list(own.values()), [state[key] for key in own])

    def copy_states(self) -> list[dict[str, Tensor]]:
        return [{k: v.clone(memory_format=torch.contiguous_format) for k, v in own.items()} for own in self._states]

    def train(self, loaders: Sequence[BatchLoader], plan: Training) -> None:
        """Train each client on its loader. All loaders must yield batches of the same sizes."""
        run_optimiser(self.model, _stack_batches(loaders, plan), plan, loss=self._loss)


def _widen_layer(layer: nn.Linear, count: int) -> None:
    # Transposed, which makes the product with a small batch three times as fast.
    layer.weight = nn.Parameter(torch.stack([layer.weight.detach().T] * count))
    layer.bias = nn.Parameter(torch.stack([layer.bias.detach()] * count))
    layer.__class__ = GroupedLinear


def _stack_batches(loaders: Sequence[BatchLoader], plan: Training) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
    for steps in zip(*(iterate_batches(loader, plan) for loader in loaders), strict=True):
        epochs, batches = zip(*steps, strict=True)
        inputs, targets = zip(*batches, strict=True)
        yield epochs[0], (torch.cat(inputs, 1), torch.stack(targets, 1).flatten(0, 1))


def _compute_stacked_loss(loss: Loss, count: int, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return the sum of the clients' mean losses."""
    return count * loss(lambda x: model(x).reshape(len(y), -1), x, y)  # type: ignore[arg-type]
