"""Local training for simulated clients: the caller's function, or an optimiser whose learning rate fits the model."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedward.core.batches import Batch, select_rows
from fedward.core.errors import FedwardError
from fedward.core.records import State
from fedward.core.seeding import seed_global_rng
from fedward.core.state_dicts import find_non_finite_keys
from fedward.inference.layout import Layout
from fedward.inference.runner import ModelReplica, ModelRunner
from fedward.lab.config.settings import Optimiser, Training
from fedward.lab.training.loop import run_optimiser
from fedward.selftest.pool import BATCH_SIZE
from fedward.tasks.classification import to_class_logits

TrainFunction = Callable[[Any, Any, Tensor], Any]  # (state, inputs, labels) -> reply

_EPOCHS = 2
_LEARNING_RATE_RANGES = {"sgd": (1e-5, 0.05), "adam": (1e-6, 0.01)}
_BISECTION_STEPS = 5
# The RMS change of the outputs over their standard deviation, for an IID client. Real ones give 0.1 to 0.5.
_HONEST_OUTPUT_CHANGE = 0.2
_ADAM_LAYERS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.RNNBase, nn.MultiheadAttention)


@dataclass(frozen=True)
class Trainer:
    """Turns a state and examples into a reply. All states are whole, under the broadcast's keys."""

    runner: ModelRunner
    layout: Layout
    train_function: TrainFunction | None
    returns_deltas: bool

    @cached_property
    def optimiser(self) -> Optimiser:
        """The optimiser that such a model is usually trained with."""
        has_adam_layers = any(isinstance(layer, _ADAM_LAYERS) for layer in self.runner.model.modules())
        return "adam" if has_adam_layers or self.layout.adapters or not self.runner.task.has_class_logits else "sgd"

    def build_model(self, state: State) -> ModelReplica:
        return self.runner.build(self.layout.to_internal(state))

    def train_as_client(self, state: State, inputs: Batch, targets: Tensor, learning_rate: float) -> State:
        """Train as an honest client does: with the caller's function if there is one."""
        if self.train_function is None:
            return self.train_with_optimiser(state, inputs, targets, learning_rate)
        with _isolate_caller(self.runner.model, self.layout):
            try:
                reply = self.train_function(self.layout.to_external(self.layout.to_internal(state)), inputs, targets)
            except Exception as error:  # the caller's function may raise anything
                raise FedwardError(f"train(state, inputs, labels) raised {type(error).__name__}: {error}") from error
            return self._convert_reply(state, reply)

    def train_with_optimiser(self, state: State, inputs: Batch, targets: Tensor, learning_rate: float) -> State:
        """Train the broadcast parameters. If that diverges, start again at a lower learning rate."""
        layout, task, (min_rate, max_rate) = self.layout, self.runner.task, _LEARNING_RATE_RANGES[self.optimiser]
        learning_rate = min(learning_rate, max_rate)
        model = self.runner.build(layout.to_internal(state), trainable=layout.trainable)
        model.module.train()
        # Where running statistics are not broadcast, the reply is evaluated with the model's own.
        for key in set(self.runner.statistics) - set(layout.buffers):
            model.module.get_submodule(key.rpartition(".")[0]).eval()
        batch_count = math.ceil(len(targets) / BATCH_SIZE)
        steps = (
            (epoch, (select_rows(inputs, rows), targets[rows]))
            for epoch in range(_EPOCHS)
            for rows in torch.randperm(len(targets)).tensor_split(batch_count)
        )
        run_optimiser(
            nn.ParameterList(model.get_tensors(layout.trainable).values()),
            steps,
            Training(optimiser=self.optimiser, lr=learning_rate, weight_decay=0),
            loss=lambda _, x, y: task.compute_loss(model.compute_output(x), y),
        )
        trained = model.get_tensors([*layout.trainable, *layout.buffers])
        if find_non_finite_keys(trained) and learning_rate > min_rate:
            return self.train_with_optimiser(state, inputs, targets, learning_rate / 10)
        keys = {key: name for key, name in layout.internal_keys.items() if name in trained}
        return {**state, **{key: trained[name].detach().to(state[key]) for key, name in keys.items()}}

    def find_learning_rate(self, state: State, inputs: Batch, targets: Tensor, test_inputs: Batch) -> float:
        """Bisect for the learning rate that changes the outputs on `test_inputs` as much as an honest client does."""
        low, high = _LEARNING_RATE_RANGES[self.optimiser]

        def compute_scores(train: Callable[..., State], learning_rate: float) -> Tensor:
            # One seed gives every trial the same batches, so that only the learning rate differs.
            with seed_global_rng("learning rate", device=self.runner.device):
                scores = self.build_model(train(state, inputs, targets, learning_rate)).predict(test_inputs)
            if not self.runner.task.has_class_logits:
                return scores
            return to_class_logits(scores) - to_class_logits(scores).mean(1, keepdim=True)

        # The reference is trained too, because running statistics change at any learning rate.
        reference = compute_scores(self.train_with_optimiser, low)

        def measure_change(train: Callable[..., State], learning_rate: float) -> float:
            return float((compute_scores(train, learning_rate) - reference).square().mean().sqrt())

        # An untrained classifier's logits hardly vary, and honest training changes them by far more than that.
        scale = max(float(reference.std(0).mean()), float(self.runner.task.has_class_logits))
        expected = measure_change(self.train_as_client, low) if self.train_function else _HONEST_OUTPUT_CHANGE * scale
        measure = partial(measure_change, self.train_with_optimiser)
        for _ in range(_BISECTION_STEPS):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if measure(middle) < expected else (low, middle)
        return math.sqrt(low * high)

    def _convert_reply(self, state: State, reply: Any) -> State:
        """Return a copy of the result of the caller's function, as a whole state."""
        if isinstance(reply, list | tuple) and len(reply) == len(state):
            reply = dict(zip(state, reply, strict=True))
        converted = dict(state)
        for key in self.layout.internal_keys:
            value = reply.get(key) if isinstance(reply, Mapping) else None
            if not isinstance(value, Tensor | np.ndarray) or value.shape != state[key].shape:
                raise FedwardError(
                    f"train(state, inputs, labels) must return a reply with the keys and shapes of `state`, but its "
                    f"{type(reply).__name__} has no {key!r} of shape {tuple(state[key].shape)}"
                )
            tensor = torch.as_tensor(value).detach().to(state[key], copy=True)
            converted[key] = state[key] + tensor if self.returns_deltas else tensor
        return converted


@contextmanager
def _isolate_caller(model: nn.Module, layout: Layout) -> Iterator[None]:
    """Seed the generators of Python and NumPy for the caller's function, and undo its changes to them and `model`."""
    parameters = [p for key, p in model.named_parameters() if p.requires_grad or key in layout.parameters]
    values = [(tensor, tensor.detach().clone()) for tensor in (*parameters, *model.buffers())]
    gradients = [(parameter, parameter.grad) for parameter in parameters]
    modes = [(layer, layer.training) for layer in model.modules()]
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed := int(torch.randint(2**32, ())))
    np.random.seed(seed)  # noqa: NPY002
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        for tensor, value in values:
            tensor.data.copy_(value)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for layer, is_training in modes:
            layer.training = is_training
