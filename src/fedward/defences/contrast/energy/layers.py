"""Measures the inputs and the label gradients of the weight matrices that label energy reads."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedward.core.records import State
from fedward.core.state_dicts import upcast
from fedward.defences.base import Round
from fedward.defences.contrast.probes.probe_set import ProbeSet
from fedward.inference.lora import LoraPair
from fedward.inference.runner import ModelReplica, to_class_logits

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
# Cost limits: hidden layers, rows of each, sampled input vectors, and probes and passes for the label gradients.
_MAX_HIDDEN_LAYERS, _MAX_ROWS, _INPUT_SAMPLE_SIZE, _GRADIENT_PROBES, _GRADIENT_PASSES = 4, 512, 256, 16, 10
_MAX_LABELS = 4096  # time and memory grow with the square of the number of labels


@dataclass(frozen=True)
class Matrix:
    """A broadcast weight matrix of shape (outputs, inputs), or the product of a LoRA adapter."""

    input_key: str  # the weight of the module that receives the inputs
    output_key: str
    adapter: LoraPair | None = None
    is_transposed: bool = False

    def read(self, state: State) -> Tensor:
        if self.adapter is None:
            weight = upcast(state[self.input_key]).float()
            return weight.T if self.is_transposed else weight.flatten(1)
        b, a = (factor.to(state[self.adapter.keys[0]].device).float() for factor in self.adapter.get_factors(state))
        return self.adapter.scaling * b @ a


@dataclass(frozen=True)
class Layer:
    """A matrix, with its statistics in the anchor model."""

    matrix: Matrix
    rows: Tensor  # the indices of the outputs that are read
    weight: Tensor  # (rows, inputs)
    directions: Tensor  # (labels, rows): the unit direction of the outputs that raises each label
    mean_inputs: Tensor  # (probes, inputs), averaged over positions
    basis: Tensor  # (inputs, components): the principal directions of the inputs
    gains: Tensor  # (components,)

    @cached_property
    def known_directions(self) -> Tensor:
        """The whitened unit direction of the inputs that already means each label: (labels, inputs)."""
        return F.normalize(self.whiten(self.directions @ self.weight), dim=1, eps=1e-30)

    @cached_property
    def probe_directions(self) -> Tensor:
        """The whitened unit direction of each probe's inputs: (probes, inputs)."""
        return F.normalize(self.whiten(self.mean_inputs), dim=1, eps=1e-30)

    def whiten(self, vectors: Tensor) -> Tensor:
        """Attenuate the input directions that the probes use. Other directions keep their length."""
        return vectors + (vectors @ self.basis * (self.gains - 1)) @ self.basis.T


def measure_layers(round: Round, probe_set: ProbeSet, anchor: State, rows: Tensor) -> tuple[Tensor, list[Layer]]:
    """Return the centred logits on the probes at `rows`, and up to four later hidden layers and the last layer."""
    model, rng = round.subject.build(anchor), round.generator("layers")
    used = _measure_gradients(model, probe_set, _list_matrices(round, model), rows[:2], 1)
    matrices = [matrix for matrix, gradient in used if gradient.any()]
    if not matrices or round.subject.classes > _MAX_LABELS:
        return torch.empty(0), []
    hidden = matrices[:-1][-max(2, (len(matrices) - 1) // 2) :]
    indices = torch.linspace(0, len(hidden) - 1, min(len(hidden), _MAX_HIDDEN_LAYERS)).round().long()
    matrices = [*(hidden[index] for index in indices), matrices[-1]]
    label_count = round.subject.classes
    pass_count = max(min(label_count, _GRADIENT_PASSES), math.ceil(label_count / _GRADIENT_PROBES))
    gradients = _measure_gradients(
        model, probe_set, matrices, probe_set.select_spread_rows(_GRADIENT_PROBES), pass_count
    )
    logits, means, samples = _measure_inputs(model, probe_set, matrices, rows, rng)
    layers = []
    for matrix, gradient in gradients:
        is_hidden, weight = matrix is not matrices[-1], matrix.read(anchor)
        kept = torch.randperm(len(weight), generator=rng)[: _MAX_ROWS if is_hidden else None].to(weight.device)
        basis, variances = _decompose_inputs(torch.cat(samples[matrix.input_key]))
        gains = (variances / probe_set.config.whitening_damping + 1).rsqrt()
        directions = F.normalize(gradient[:, kept], dim=1, eps=1e-30)
        layers.append(Layer(matrix, kept, weight[kept], directions, torch.cat(means[matrix.input_key]), basis, gains))
    return logits, layers


def centre_logits(logits: Tensor) -> Tensor:
    logits = to_class_logits(logits)
    return logits - logits.mean(1, keepdim=True)


def _compute_centred_logits(model: ModelReplica, probe_set: ProbeSet, rows: Tensor) -> Tensor:
    return centre_logits(model(probe_set.build_batch(probe_set.x[rows], rows)))


def _list_matrices(round: Round, model: ModelReplica) -> list[Matrix]:
    modules = {f"{name}.weight".lstrip("."): module for name, module in model.module.named_modules()}
    matrices = [Matrix(pair.a_key, pair.b_key, pair) for pair in round.layout.adapters if pair.a_key in modules]
    for key in round.layout.exclude_factors(round.layout.trainable):
        module = modules.get(key)
        is_transposed = type(module).__name__ == "Conv1D"  # the linear layer of GPT-2 in Transformers
        if isinstance(module, nn.Linear) or is_transposed or (isinstance(module, _CONVOLUTIONS) and module.groups == 1):
            matrices.append(Matrix(key, key, is_transposed=is_transposed))
    return matrices


@contextmanager
def _hook_modules(model: ModelReplica, hooks: Mapping[str, Any]) -> Iterator[None]:
    """Register a forward hook on the module of each weight key."""
    with ExitStack() as stack:
        for key, hook in hooks.items():
            stack.enter_context(model.module.get_submodule(key.rpartition(".")[0]).register_forward_hook(hook))
        yield


def _measure_gradients(
    model: ModelReplica, probe_set: ProbeSet, matrices: Sequence[Matrix], rows: Tensor, pass_count: int
) -> list[tuple[Matrix, Tensor]]:
    """Return the summed gradient of each centred logit by each matrix's outputs, in the order of the calls.

    In each backward pass every probe has a label of its own, so the cost grows slowly with the number of labels.
    """
    calls: dict[str, tuple[nn.Module, Tensor]] = {}

    def record_output(key: str, module: nn.Module, _: Any, output: Tensor) -> Tensor:
        calls.pop(key, None)
        calls[key] = module, output if output.requires_grad else output.detach().requires_grad_()
        return calls[key][1].clone()  # the next layer may work in place

    by_key = {matrix.output_key: matrix for matrix in matrices}
    with _hook_modules(model, {key: partial(record_output, key) for key in by_key}):
        logits = _compute_centred_logits(model, probe_set, rows)
    if not calls or not logits.requires_grad:
        return []
    sums: dict[str, Tensor] = {}
    for index in range(pass_count):
        labels = (index + pass_count * torch.arange(len(rows), device=logits.device)) % logits.shape[1]
        outputs, selection = [output for _, output in calls.values()], F.one_hot(labels, logits.shape[1]).float()
        gradients = torch.autograd.grad(logits, outputs, selection, retain_graph=True, materialize_grads=True)
        for (key, (module, _)), gradient in zip(calls.items(), gradients, strict=True):
            vectors = _group_by_probe(
                gradient.movedim(1, -1) if isinstance(module, _CONVOLUTIONS) else gradient, len(rows)
            )
            sums[key] = sums.get(key, 0) + selection.T @ vectors.sum(1).float().nan_to_num(0, 0, 0)
    return [(by_key[key], gradient) for key, gradient in sums.items()]


@torch.no_grad()
def _measure_inputs(
    model: ModelReplica, probe_set: ProbeSet, matrices: Sequence[Matrix], rows: Tensor, rng: torch.Generator
) -> tuple[Tensor, dict[str, list[Tensor]], dict[str, list[Tensor]]]:
    """Return the logits, and by matrix, batches of each probe's mean input vector and of ones at random positions."""
    means: dict[str, list[Tensor]] = {matrix.input_key: [] for matrix in matrices}
    samples: dict[str, list[Tensor]] = {matrix.input_key: [] for matrix in matrices}

    def record_input(key: str, probe_count: int, module: nn.Module, arguments: Any, _: Tensor) -> None:
        x = _extract_patches(module, arguments[0]) if isinstance(module, _CONVOLUTIONS) else arguments[0]
        vectors = _group_by_probe(x, probe_count).float().nan_to_num(0, 0, 0)
        positions = torch.randperm(vectors.shape[1], generator=rng)[: math.ceil(_INPUT_SAMPLE_SIZE / len(rows))]
        means[key].append(vectors.mean(1))
        samples[key].append(vectors[:, positions].flatten(0, 1))

    logits = []
    for batch in rows.split(probe_set.batch_size):
        with _hook_modules(model, {key: partial(record_input, key, len(batch)) for key in means}):
            logits.append(_compute_centred_logits(model, probe_set, batch))
    return torch.cat(logits), means, samples


def _extract_patches(layer: _CONVOLUTIONS, x: Tensor) -> Tensor:
    """Return the vectors that the layer's flattened weight multiplies: (probes, positions, inputs)."""
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(layer.kernel_size, layer.dilation, strict=True)]
    x = F.pad(x, [span // 2 for span in reversed(spans) for _ in range(2)])
    for dim, (span, stride, dilation) in enumerate(zip(spans, layer.stride, layer.dilation, strict=True)):
        x = x.unfold(2 + dim, span, stride)[..., ::dilation]
    return x.movedim(1, 1 + len(spans)).reshape(len(x), -1, layer.weight[0].numel())


def _group_by_probe(values: Tensor, probe_count: int) -> Tensor:
    """Return the vectors along the last dimension as (probes, positions, size), also for sequence-first layouts."""
    if values.ndim > 2 and len(values) != probe_count == values.shape[1]:
        values = values.transpose(0, 1)
    vectors = values.reshape(-1, values.shape[-1])
    padding = -len(vectors) % probe_count if len(vectors) else probe_count  # a routed expert sees any number
    return F.pad(vectors, (0, 0, 0, padding)).unflatten(0, (probe_count, -1))


def _decompose_inputs(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Return the principal directions of `samples`, and their second moments relative to the mean over all inputs."""
    scaled = samples / (samples.square().mean().sqrt() * len(samples) ** 0.5 + 1e-30)
    variances, vectors = torch.linalg.eigh((scaled @ scaled.T).cpu().double())
    variances, vectors = (part[..., variances > 1e-4].float().to(samples.device) for part in (variances, vectors))
    return scaled.T @ vectors * variances.rsqrt(), variances
