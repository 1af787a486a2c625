"""Training passes as CUDA graphs. A step is hundreds of tiny kernels, whose launch overhead dominates."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    x: Tensor
    y: Tensor


class CudaGraphStep:
    """One model, whose forward and backward pass is recorded once for each batch shape and then replayed.

    A replay runs no Python, so it suits only a model that has no hooks and no data-dependent control flow.
    """

    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Tensor, Tensor], Tensor]) -> None:
        self.model, self._loss = model.train(), loss
        self._weights = list(model.parameters())
        self._gradients = [torch.empty_like(weight) for weight in self._weights]
        self._recordings: dict[torch.Size, _Recording] = {}
        self._stream = torch.cuda.Stream(self._weights[0].device)
        self._pool = torch.cuda.graph_pool_handle()

    def compute_gradients(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """Return the loss's gradient for each parameter. The next call overwrites the tensors."""
        with torch.cuda.device(x.device):
            if x.shape not in self._recordings:
                self._recordings[x.shape] = self._capture_graph(x.clone(), y.clone())
            recording = self._recordings[x.shape]
            recording.x.copy_(x)
            recording.y.copy_(y)
            recording.graph.replay()
        return self._gradients

    def _capture_graph(self, x: Tensor, y: Tensor) -> _Recording:
        graph, statistics = torch.cuda.CUDAGraph(), [buffer.clone() for buffer in self.model.buffers()]
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), torch.random.fork_rng([x.device]):
            # A warm-up pass initialises the libraries. Its side effects are undone, or a resumed run would differ.
            self._run_pass(x, y)
            for buffer, before in zip(self.model.buffers(), statistics, strict=True):
                buffer.copy_(before)
        self._stream.synchronize()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            self._run_pass(x, y)
        return _Recording(graph, x, y)

    def _run_pass(self, x: Tensor, y: Tensor) -> None:
        computed = torch.autograd.grad(self._loss(self.model, x, y), self._weights)
        # No result stays in the recordings' memory, so they can all share it.
        torch._foreach_copy_(self._gradients, list(computed))
