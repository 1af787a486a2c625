"""Separates a classifier into feature extractor and head, using forward hooks."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.lab.attacks.base import Job


@torch.no_grad()
def find_head(job: Job) -> nn.Module:
    """Return the last linear or convolutional layer of `job.model` to run. Leaves the model in eval mode."""
    called_layers: list[nn.Module] = []
    with ExitStack() as hooks:
        for layer in job.model.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: called_layers.append(layer)))
        job.model.eval()(job.scene.dataset.normalise(job.clean.examples.x[:2] / 255))
    if not called_layers:
        raise FedwardError("this attack needs a model that ends in an nn.Linear or a convolution; choose another")
    return called_layers[-1]


def compute_features_and_logits(model: nn.Module, head: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input of `head`, as (inputs, features), and the model's logits."""
    head_inputs: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
        logits = model(x)
    return head_inputs[-1].reshape(len(x), -1), logits
