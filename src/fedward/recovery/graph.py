"""Records a model's architecture as data: a list of tensor operators, which an interpreter runs from an allowlist."""

import io
import logging
import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import Tensor, fx, nn

from fedward.core.batches import Batch, count_rows, get_parts, replace_parts, select_rows
from fedward.core.errors import FedwardError
from fedward.inference.runner import ModelReplica
from fedward.tasks.base import Forward

# Each node is [operator name, arguments, keyword arguments]. The last one is the output.
Graph = list[list[Any]]

# Besides all pointwise operators. None reads a file, calls Python, or indexes memory without a bounds check.
_ATEN_OPERATORS = frozenset(
    """__and__ __or__ _to_copy adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d addmm alias all alpha_dropout amax amin any arange argmax avg_pool1d avg_pool2d avg_pool3d
    baddbmm batch_norm bilinear bmm broadcast_to cat chunk clone concat contiguous conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d convolution copy cumsum detach diff dropout einsum elu embedding
    expand expand_as eye feature_dropout fill flatten flip floor_divide full full_like gather gelu glu group_norm gru
    gru_cell hardsigmoid hardswish hardtanh index index_put index_select instance_norm layer_norm leaky_relu
    lift_fresh_copy linalg_vector_norm linear log_sigmoid log_softmax logsumexp lstm lstm_cell masked_fill matmul max
    max_pool1d max_pool2d max_pool3d mean min mish mm movedim moveaxis narrow new_full new_ones new_zeros norm numpy_T
    mT one_hot ones ones_like pad permute pixel_shuffle prelu prod relu6 repeat repeat_interleave reshape reshape_as
    rms_norm rnn_relu rnn_tanh roll rsub scalar_tensor scaled_dot_product_attention scatter select silu slice softmax
    softplus split split_with_sizes squeeze stack std sum swapaxes sym_size t to topk transpose tril triu type_as
    unbind unflatten unfold unsqueeze upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d var view view_as where zeros zeros_like
    """.split()  # noqa: SIM905
)
_SIZE_OPERATORS = {
    function.__name__: function
    for function in (operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv, operator.neg)
}
_BATCH_SIZE = 8  # fixed, as `len(x)` in a model makes it a constant. Only the length of token ids may vary
_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)


def record_graph(
    model: ModelReplica, probes: Batch, preferred_keys: Collection[str]
) -> tuple[Graph, dict[str, Tensor]]:
    """Return the graph of `model.compute_output` and its tensors by key; both empty if it cannot be recorded.

    A tensor that has several keys gets one in `preferred_keys`.
    """
    sample, other = (
        select_rows(probes, rows) for rows in (torch.arange(2 * _BATCH_SIZE) % count_rows(probes)).chunk(2)
    )
    parts = tuple(get_parts(sample))
    axes = [{1: torch.export.Dim.AUTO} if part.ndim == 2 and not part.is_floating_point() else None for part in parts]
    own = model.module.state_dict(keep_vars=True)
    keys = {id(own[key]): key for key in (*own, *preferred_keys)}
    try:
        with _silence_output():
            wrapper = _OutputModule(model, sample)
            program = torch.export.export(wrapper, (parts,), dynamic_shapes=(tuple(axes),), strict=False)
        graph: Graph = []
        tensors: dict[int, tuple[str, Any]] = {}
        arguments = []
        named = {**program.constants, **wrapper.state_dict(keep_vars=True)}
        placeholders = program.graph.find_nodes(op="placeholder")
        for index, (spec, node) in enumerate(zip(program.graph_signature.input_specs, placeholders, strict=True)):
            if spec.target is None:
                shape = [int(str(size)) if str(size).isdecimal() else None for size in node.meta["val"].shape[1:]]
                graph.append(["input", [index - len(tensors), shape], {}])
            else:
                graph.append(["tensor", [key := keys.get(id(named[spec.target]), f"constant {index}")], {}])
                tensors[index] = key, named[spec.target]
            arguments.append({"node": index})
        graph.append(["clone.default", _encode_nodes(program.graph_module, arguments, graph)[-1:], {}])
        by_key = {key: tensor.detach() for key, tensor in tensors.values()}
        with torch.no_grad():
            actual = _run_graph(_resolve_operators(graph), by_key, other)
            torch.testing.assert_close(actual, model.compute_output(other), rtol=1e-3, atol=1e-3)
    except Exception:  # export raises many types, as for control flow that depends on values
        return [], {}
    return graph, by_key


def load_graph(graph: Graph, tensors: Mapping[str, Tensor], parameters: Collection[str]) -> tuple[nn.Module, Forward]:
    """Return a module that only holds `tensors`, and a `forward` that runs `graph` on a copy of that module."""
    root, nodes = nn.Module(), _resolve_operators(graph)
    for key, tensor in tensors.items():
        *path, name = key.split(".")
        module = root
        for part in path:
            module = module._modules.setdefault(part, nn.Module()) or module
        if key in parameters:
            module._parameters[name] = nn.Parameter(tensor, requires_grad=False)
        else:
            module._buffers[name] = tensor
    return root, lambda module, batch: _run_graph(nodes, module.state_dict(keep_vars=True), batch)


class _OutputModule(nn.Module):
    def __init__(self, model: ModelReplica, sample: Batch) -> None:
        super().__init__()
        self.module = model.module
        self._compute_output = lambda parts: model.compute_output(replace_parts(sample, parts))

    def forward(self, parts: tuple[Tensor, ...]) -> Tensor:
        return self._compute_output(parts)


@contextmanager
def _silence_output() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _encode_nodes(module: fx.GraphModule, arguments: list[Any], graph: Graph) -> list[Any]:
    """Append the operators of `module` to `graph`, and return references to its outputs."""
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))

    def encode(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return values[value]
        if isinstance(value, list | tuple):
            return list(map(encode, value))
        if isinstance(value, torch.device):
            return {"device": None}
        return {"constant": str(value).removeprefix("torch.")} if isinstance(value, _CONSTANT_TYPES) else value

    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        if node.op == "get_attr":
            values[node] = getattr(module, str(node.target))
        elif name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):  # a `with` block in the model, inlined
            index = next(i for i, value in enumerate(node.args) if isinstance(value, fx.Node))
            values[node] = _encode_nodes(encode(node.args[index]), encode(node.args[index + 1 :]), graph)
        elif node.op == "call_function" and not name.startswith(("_assert", "sym_constrain")):
            values[node] = {"node": len(graph)}
            graph.append([name, encode(node.args), {key: encode(value) for key, value in node.kwargs.items()}])
    return encode(module.graph.output_node().args[0])


def _resolve_operators(graph: Graph) -> Graph:
    return [[name if name in ("input", "tensor") else _resolve_operator(name), *rest] for name, *rest in graph]


def _resolve_operator(name: str) -> Callable[..., Any]:
    if name in _SIZE_OPERATORS:
        return _SIZE_OPERATORS[name]
    stem, _, overload = name.partition(".")
    function = getattr(getattr(torch.ops.aten, stem, None), overload, None)
    if isinstance(function, torch._ops.OpOverload) and (
        torch.Tag.pointwise in function.tags or {stem, stem.removesuffix("_")} & _ATEN_OPERATORS
    ):
        return function
    raise FedwardError(f"the recorded architecture has the operator {name!r:.80}, which is not allowed")


def _run_graph(nodes: Graph, tensors: Mapping[str, Tensor], batch: Batch) -> Tensor:
    row_count = count_rows(batch)
    padded_rows = torch.arange(row_count + -row_count % _BATCH_SIZE) % row_count
    outputs = [
        _run_nodes(nodes, tensors, get_parts(select_rows(batch, rows))) for rows in padded_rows.split(_BATCH_SIZE)
    ]
    return torch.cat(outputs)[:row_count]


def _run_nodes(nodes: Graph, tensors: Mapping[str, Tensor], parts: list[Tensor]) -> Tensor:
    values: list[Any] = []

    def decode(value: Any) -> Any:
        match value:
            case {"node": index}:
                return values[index]
            case {"device": _}:
                return parts[0].device
            case {"constant": name} if isinstance(constant := vars(torch).get(name), _CONSTANT_TYPES):
                return constant
        return list(map(decode, value)) if isinstance(value, list) else value

    for function, arguments, keywords in nodes:
        if function == "input":
            values.append(_check_shape(parts[arguments[0]], arguments[1]))
        elif function == "tensor":
            values.append(tensors[arguments[0]])
        else:
            values.append(function(*decode(arguments), **{key: decode(value) for key, value in keywords.items()}))
    return values[-1]


def _check_shape(part: Tensor, shape: list[int | None]) -> Tensor:
    actual = list(part.shape[1:])
    if len(actual) != len(shape) or any(size not in (None, other) for size, other in zip(shape, actual, strict=True)):
        raise FedwardError(f"each input has the shape {actual}, but the recorded architecture takes {shape}")
    return part
