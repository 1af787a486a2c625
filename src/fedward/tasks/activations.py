"""Obtains logits from a model's outputs, which may be logits, probabilities or log-probabilities."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedward.tasks.base import RunModel, Trial

# "activation": the model ends in one of `_ACTIVATIONS`, whose input is exact even where its output saturates.
# "distribution" and "probability": it computes a softmax-like or sigmoid-like output in another way.
OutputType = Literal["logits", "activation", "distribution", "probability"]

_ACTIVATIONS = {"softmax", "log_softmax", "sigmoid", "log_sigmoid", "special_expit", "special_softmax"}


class _ActivationRecorder(TorchFunctionMode):
    """Records the input and the output of the last activation that a forward pass calls."""

    last_call: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", None) in _ACTIVATIONS:
            self.last_call = args[0] if args else kwargs["input"], result
        return result


def compute_logits(run_model: Callable[[], Tensor], output_type: OutputType) -> Tensor:
    """Call `run_model`, and return the logits behind its output, which has the classes on axis 1."""
    if output_type == "activation":
        with _ActivationRecorder() as recorder:
            output = run_model()
        assert recorder.last_call is not None
        return recorder.last_call[0].reshape_as(output).float()
    output = run_model()
    if output_type == "distribution":
        return output.clamp_min(1e-30).log()
    return output.logit(1e-7) if output_type == "probability" else output


def detect_output_type(compute_output: Callable[[RunModel], Tensor], trial: Trial) -> OutputType:
    """Classify the tensor that `compute_output` obtains from a model."""
    with _ActivationRecorder() as recorder:
        output = compute_output(trial.run_model)
    if recorder.last_call is not None and recorder.last_call[1].numel() == output.numel():
        activated = recorder.last_call[1].reshape_as(output).float()
        candidates = (activated, activated.exp(), activated.clamp_min(1e-30).log())
        if any(torch.allclose(candidate, output, rtol=1e-3, atol=1e-5) for candidate in candidates):
            return "activation"
    if not _is_in_unit_interval(output):
        return "logits"
    if output.shape[1] > 1 and ((output.sum(1) - 1).abs() < 1e-4).all():
        return "distribution"
    # An untrained model's logits can lie in [0, 1] too, but not whatever its weights are.
    outputs = [output.new_empty(0)]
    for seed in range(8):
        with suppress(RuntimeError, ValueError, IndexError):  # the model does not accept such weights
            outputs.append(compute_output(trial.perturb_model(seed)).flatten())
    perturbed = torch.cat(outputs)
    perturbed = perturbed[~perturbed.isnan()]
    return "probability" if _is_in_unit_interval(perturbed) and (perturbed > 0.5).any() else "logits"


def _is_in_unit_interval(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())
