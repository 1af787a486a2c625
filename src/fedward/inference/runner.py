"""Runs the caller's model with other weights, without changing it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedward.core.batches import Batch, count_rows, select_rows
from fedward.core.errors import FedwardError
from fedward.core.records import State
from fedward.core.seeding import make_generator
from fedward.inference.copying import copy_for_inference
from fedward.inference.inputs import Inputs
from fedward.inference.write_detection import SharedWriteError, WriteBarrier, get_storage_address
from fedward.tasks import TASKS, TaskChoice, infer_task, load_task
from fedward.tasks.base import Forward, RunModel, Task, Trial, iterate_tensors
from fedward.tasks.classification import Classification, to_class_logits

__all__ = ["Forward", "ModelReplica", "ModelRunner", "get_values_per_pass", "plain_mode", "to_class_logits"]

_PREDICTION_BATCH_SIZE, _FITTING_BATCH_SIZE = 128, 32
_GPU_PASS_VALUES = 2**20
_SMALL_TENSOR_VALUES = 2**18
# On finite values these raise no error, and give NaN or infinity only by overflow or from a negative variance.
_TOTAL_OPERATORS = frozenset(
    """add addmm mm bmm mul mean sum convolution embedding relu leaky_relu hardtanh hardswish hardsigmoid gelu silu
    tanh sigmoid _softmax _log_softmax native_batch_norm cudnn_batch_norm native_layer_norm native_group_norm avg_pool2d
    max_pool2d_with_indices _adaptive_avg_pool2d view _unsafe_view as_strided t transpose permute slice select squeeze
    unsqueeze expand alias detach cat clone _to_copy empty constant_pad_nd maximum minimum sub neg abs amax clamp
    stack split split_with_sizes unbind zeros ones arange index_select native_dropout mkldnn_rnn_layer _cudnn_rnn
    _transformer_encoder_layer_fwd _native_multi_head_attention _scaled_dot_product_flash_attention_for_cpu
    _safe_softmax _scaled_dot_product_efficient_attention""".split()  # noqa: SIM905
)
_SHARED_PARAMETERS_MESSAGE = (
    "a copy of the model still uses the original's tensors, through a closure or a replaced forward method. "
    "Pass the model without that wrapper, and have forward= call its `model` argument"
)


@contextmanager
def plain_mode(device: torch.device) -> Iterator[None]:
    """Suspend the caller's autocast, no_grad and inference_mode, so that verdicts do not depend on them."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield


def get_values_per_pass(x: Tensor, on_cpu: int) -> int:
    """Return the number of input values per forward pass: few enough for a CPU's cache, or enough to fill a GPU."""
    return on_cpu if x.is_cpu else _GPU_PASS_VALUES


@dataclass(eq=False)
class ModelReplica:
    """A private copy of the model. Calling it on a batch returns the task's scores: for a classifier, its logits.

    Attributes:
        module: The copied model.
        forward: The caller's `forward(model, batch)`, if one was passed.
        dtype: The floating-point type in which the copy runs.
        task: Converts the model's raw output.
    """

    module: nn.Module
    forward: Forward | None
    dtype: torch.dtype
    task: Task

    def __call__(self, batch: Batch) -> Tensor:
        return self.task.compute_scores(self.run_model, batch)

    def compute_output(self, batch: Batch) -> Tensor:
        """Return the tensor that `task.predict` and `task.compute_loss` take."""
        return self.task.compute_output(self.run_model, batch)

    @property
    def run_model(self) -> RunModel:
        """A function from a batch to the model's raw output."""
        return RunModel(self.module, self.forward, self.dtype)

    @torch.no_grad()
    def predict(self, batch: Batch) -> Tensor:
        """Return the scores for any number of inputs, without gradients."""
        starts = range(0, count_rows(batch), _PREDICTION_BATCH_SIZE)
        return torch.cat([self(select_rows(batch, slice(start, start + _PREDICTION_BATCH_SIZE))) for start in starts])

    def get_tensors(self, keys: Collection[str]) -> dict[str, Tensor]:
        """Return this copy's parameters or buffers themselves."""
        state = self.module.state_dict(keep_vars=True)
        return {key: state[key] for key in keys}


class ModelRunner:
    """The guarded model. Tensors that are not broadcast, such as a frozen base, are read from it and shared.

    Attributes:
        model: The caller's model without its wrappers. Do not run or modify it; use `build`.
        task: What the model's outputs are. It is classification if the guard has no inputs to run the model on.
        labels: The number of scores per input, or None if the guard has no inputs to run the model on.
        is_total: Whether the model uses only operators that are defined for all finite weights.
        written_keys: The keys of the parameters that the model modifies in place when it runs.
    """

    def __init__(self, model: nn.Module, forward: Forward | None = None, task: TaskChoice = None) -> None:
        if not isinstance(model, nn.Module):
            raise FedwardError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self.model = _unwrap_model(model)
        _check_parameters(self.model)
        self.labels: int | None = None
        self.is_total = False
        self._forward = forward
        self._task_type = None if task is None else load_task(task)
        self.task: Task = Classification()
        self._as_classifier: tuple[Task, int] | None = None  # `task` and `labels`, if inference had that choice
        self.written_keys: set[str] = set()
        self._converted: dict[str, Tensor] = {}  # float32 copies of half-precision tensors that replicas share

    @property
    def device(self) -> torch.device:
        """The device of the model's parameters."""
        return next(self.model.parameters()).device

    @property
    def classes(self) -> int:
        """The number of classes, where a single logit represents two."""
        return max(2, self.labels or 0)

    @property
    def statistics(self) -> list[str]:
        """The keys of the running means and variances of normalisation layers, whether broadcast or not."""
        return [key for key, _ in self.model.named_buffers() if key.endswith(("running_mean", "running_var"))]

    def build(self, state: State, *, trainable: Collection[str] = ()) -> ModelReplica:
        """Return a copy in eval mode and at least float32, with the tensors of `state` in place of the model's.

        It shares the memory of parameters that are large or absent from `state`, unless the model writes to them.

        Args:
            state: Tensors by the model's keys.
            trainable: The keys of the parameters that need gradients. They are always copied.
        """
        own = self._get_tensors()
        state_keys = {id(own[key]): key for key in state}
        trainable_ids = {id(own[key]) for key in trainable}
        private_ids = trainable_ids | {id(own[key]) for key in self.written_keys}
        dtype = torch.promote_types(next(self.model.parameters()).dtype, torch.float32)
        replacements = {}
        for key, tensor in {id(tensor): (key, tensor) for key, tensor in own.items()}.values():
            is_parameter, is_replaced = isinstance(tensor, nn.Parameter), id(tensor) in state_keys
            value = (state[state_keys[id(tensor)]] if is_replaced else tensor).detach()
            value_dtype = dtype if value.is_floating_point() else value.dtype
            # A write that depends on the values can escape detection, so what is cheap to copy is copied.
            is_private = not is_parameter or id(tensor) in private_ids
            is_private |= is_replaced and value.numel() <= _SMALL_TENSOR_VALUES
            needs_conversion = not _has_same_form(value, tensor, value_dtype)
            if is_private or (is_replaced and needs_conversion):
                value = _convert_tensor(value, tensor, value_dtype)
            elif needs_conversion:
                if key not in self._converted:
                    self._converted[key] = _convert_tensor(value, tensor, value_dtype)
                value = self._converted[key]
            replacements[id(tensor)] = nn.Parameter(value, id(tensor) in trainable_ids) if is_parameter else value
        return ModelReplica(copy_for_inference(self.model, replacements), self._forward, dtype, self.task)

    def clear_cache(self) -> None:
        """Drop the shared float32 copies, so that later replicas read the model's current tensors."""
        self._converted = {}

    def validate_outputs(self, sample: Batch, inputs: Inputs | None = None) -> None:
        """Check that a copy of the model runs on `sample`, and set `task` and `labels` from its outputs."""
        try:
            self._find_written_keys(sample)
            replica = self.build({})
            self._check_independence(replica.run_model(sample))
            self._check_replacement()
            probes, vocabulary = (None, None) if inputs is None else (inputs.probes, inputs.vocabulary)
            trial = Trial(replica.run_model, sample, self._perturb_model, probes, vocabulary)
            with torch.no_grad():
                self.task = (self._task_type or infer_task(trial))(trial)
                if not (self._task_type or self.task.has_class_logits) and Classification.matches_model(trial):
                    classifier = Classification(trial)
                    self._as_classifier = classifier, classifier.compute_scores(trial.run_model, sample).shape[1]
            self.fit_task({}, sample if probes is None else probes)
            replica.task = self.task
            self.labels = replica.predict(sample).shape[1]
        except FedwardError:
            raise
        except Exception as error:
            raise FedwardError(
                f"the model fails on the inputs that were described ({type(error).__name__}: {error}). "
                "Check probes= or input_shape=, or adapt the call with forward=lambda model, batch: ..."
            ) from error

    @torch.no_grad()
    def fit_task(self, reference: State, probes: Batch) -> None:
        """Fit the task of later replicas to the outputs of `reference`, if it needs that."""
        if count := min(self.task.reference_size, count_rows(probes)):
            model = self.build(reference)
            batches = (torch.arange(count) * count_rows(probes) // count).split(_FITTING_BATCH_SIZE)
            outputs = torch.cat([model.compute_output(select_rows(probes, rows)) for rows in batches])
            self.task = self.task.fit_reference(outputs)

    def require_class_logits(self, defence: str) -> None:
        """Raise a `FedwardError` that names `defence` unless the model is a classifier, or can be taken for one."""
        if self._as_classifier is not None:
            self.task, self.labels = self._as_classifier
        if not self.task.has_class_logits or (self._task_type and not self._task_type.has_class_logits):
            raise FedwardError(
                f"{defence} needs class logits of shape (inputs, labels), but the model's task is "
                f"{(self._task_type or self.task).name!r}. Use contrast, or a defence that only reads weights"
            )

    def match_saved_task(self, name: str | None, inputs: Inputs) -> "ModelRunner":
        """Return the runner for a guard state of the task `name`. A state without one is a classifier's.

        Inference can depend on the weights, so a saved task overrides an inferred one.
        """
        if (name := name or Classification.name) == self.task.name:
            return self
        if self._task_type is not None or name not in TASKS.entries:
            raise FedwardError(f"this state is of the task {name!r}, not {self.task.name!r}")
        runner = ModelRunner(self.model, self._forward, name)
        if (sample := inputs.sample()) is not None:
            runner.validate_outputs(sample, inputs)
        return runner

    def _get_tensors(self) -> dict[str, Tensor]:
        """Return the parameters and buffers by key. A state dict alone lacks the non-persistent buffers."""
        state = self.model.state_dict(keep_vars=True)
        tensors = {k: v for k, v in state.items() if isinstance(v, Tensor) and not v.is_quantized}
        return dict(self.model.named_buffers()) | tensors

    def _find_written_keys(self, sample: Batch) -> None:
        """Run copies of the model until one writes to no shared tensor."""
        own = self._get_tensors()
        while True:
            try:
                with WriteBarrier(own.values()):
                    self._build_or_refuse()  # this fills `_converted`
                with WriteBarrier([*own.values(), *self._converted.values()]) as barrier:
                    replica = self.build({})  # `eval()` may write too, to merge an adapter
                    barrier.operators.clear()
                    with torch.no_grad():
                        replica.run_model(sample)
                self.is_total = barrier.operators <= _TOTAL_OPERATORS
                return
            except SharedWriteError as write:
                tensors = (*own.items(), *self._converted.items())
                keys = {key for key, tensor in tensors if get_storage_address(tensor) == write.address}
                if keys <= self.written_keys:
                    raise FedwardError(_SHARED_PARAMETERS_MESSAGE) from None
                self.written_keys |= keys

    def _build_or_refuse(self) -> ModelReplica:
        try:
            return self.build({})
        except Exception as error:
            raise FedwardError(
                f"the model cannot be copied and put in eval mode ({type(error).__name__}: {error}). "
                "Pass one for which copy.deepcopy(model).eval() works"
            ) from error

    def _perturb_model(self, seed: int) -> RunModel:
        generator = make_generator("output type", seed // 2)
        state = {
            key: tensor + (-1) ** seed * 10 * torch.randn(tensor.shape, generator=generator).to(tensor)
            for key, tensor in self._get_small_parameters().items()
        }
        return self.build(state).run_model

    def _check_replacement(self) -> None:
        """Refuse a model whose copies ignore the state that they are built with, as TorchScript modules do."""
        state = {key: torch.full_like(tensor, 0.5) for key, tensor in self._get_small_parameters().items()}
        for key, tensor in self.build(state).get_tensors(state.keys() - self.written_keys).items():
            if not (tensor == 0.5).all():
                raise FedwardError(
                    f"a copy of the model cannot be given another {key!r}, because its __deepcopy__ ignores the memo. "
                    "Pass plain nn.Module layers instead of TorchScript or custom copying"
                )

    def _get_small_parameters(self) -> dict[str, Tensor]:
        return {
            key: tensor.detach()
            for key, tensor in self._get_tensors().items()
            if isinstance(tensor, nn.Parameter)
            and tensor.is_floating_point()
            and tensor.numel() <= _SMALL_TENSOR_VALUES
        }

    def _check_independence(self, output: Any) -> None:
        """Refuse a model whose copy still computes with the original's parameters: no reply would be inspected."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        sums = [part.sum() for part in iterate_tensors(output) if part.requires_grad]
        gradients = torch.autograd.grad(sums, parameters, allow_unused=True) if sums and parameters else ()
        if any(gradient is not None for gradient in gradients):
            raise FedwardError(_SHARED_PARAMETERS_MESSAGE)


def _convert_tensor(value: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy `value` into the memory format of the model's tensor: some kernels crash on one that it never uses."""
    return torch.empty_like(like, dtype=dtype).copy_(value)


def _has_same_form(value: Tensor, like: Tensor, dtype: torch.dtype) -> bool:
    if value.is_inference() or (value.device, value.dtype) != (like.device, dtype):
        return False
    return value.layout != torch.strided or value.stride() == like.stride()


def _unwrap_model(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap_model(model.module)
    if type(model).__module__.startswith("opacus.") and "_module" in model._modules:
        return _unwrap_model(model.get_submodule("_module"))
    compiled = getattr(model, "_orig_mod", None)
    return model if compiled is None else _unwrap_model(compiled)


def _check_parameters(model: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise FedwardError("the model has lazy layers with no shape yet; run it on one batch first")
    if next(model.parameters(), None) is None:
        raise FedwardError("the model has no parameters, so there is nothing to guard")
    for key, parameter in model.named_parameters():
        if parameter.is_meta or hasattr(parameter, "device_mesh") or getattr(parameter, "_is_flat_param", False):
            raise FedwardError(f"{key!r} is sharded or on the meta device; pass a model that holds its whole weights")
        if parameter.requires_grad and (parameter.is_complex() or parameter.layout != torch.strided):
            raise FedwardError(
                f"{key!r} is complex or sparse, and cannot be aggregated; store it as a dense real parameter "
                "and convert it in forward, with torch.view_as_complex or to_sparse"
            )
