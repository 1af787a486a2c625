"""Rejects models, probes and broadcasts on which every reply would look clean."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.defences.contrast.probes.probe_set import ProbeSet
from fedward.inference.inputs import Inputs, count_rows
from fedward.inference.runner import ModelRunner
from fedward.modalities.tokens import Tokens
from fedward.tasks.unknown import UnknownTask

_MIN_PROBE_COUNT = 16


def check_inspectable(subject: ModelRunner, inputs: Inputs, defence: str = "contrast") -> None:
    """Raise FedwardError unless the probes vary, and the model is deterministic and differentiable in its input."""
    if isinstance(subject.task, UnknownTask):
        raise FedwardError(subject.task.error)
    if (tokens := Tokens.find(subject, inputs)) is None:
        inputs.require_shape(defence)
    if inputs.probes is not None and count_rows(inputs.probes) < _MIN_PROBE_COUNT:
        raise FedwardError(
            f"{defence} needs at least {_MIN_PROBE_COUNT} probes, got {count_rows(inputs.probes)}; "
            "pass about 128, or none at all with input_shape= and input_range="
        )
    searched = [part for part in (inputs.get_dense_probes(), tokens.ids if tokens else None) if part is not None]
    if searched and all((part == part[0]).all() for part in searched):
        raise FedwardError("the probes are all the same; pass different inputs, or input_shape= and input_range=")
    if (x := inputs.get_dense_probes()) is None:
        x = inputs.scale_from_unit(torch.rand(2, *(inputs.shape or (0,)), generator=torch.Generator().manual_seed(0)))
    model, x = subject.build({}), x[:2].clone().requires_grad_()
    probe_set = ProbeSet(inputs, x, tokens)
    capture: AbstractContextManager[list[Tensor]] = (
        probe_set.text.capture_embeddings(model) if probe_set.text else nullcontext([])
    )
    try:
        with capture as embeddings:
            first, second = model(inputs.complete(x)), model(inputs.complete(x))
        if differentiated := [*embeddings[:1], *([x] if "dense" in probe_set.input_types else [])]:
            torch.autograd.grad(first.sum(), differentiated)
    except RuntimeError as error:
        raise FedwardError(
            f"{defence} needs gradients of the logits with respect to the input, and this model passes none "
            f"({error}). Remove the detach() or no_grad() in its forward pass, or adapt the call with forward="
        ) from error
    if not torch.allclose(first, second, rtol=1e-3, atol=1e-4, equal_nan=True):
        raise FedwardError(f"the model's outputs are random in eval mode, so {defence} cannot compare two models")
