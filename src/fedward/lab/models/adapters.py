"""LoRA adapters on a `transformers` model of any architecture."""

import copy
import re
from collections.abc import Iterator
from typing import Any, Self

from torch import nn

from fedward.core.errors import FedwardError
from fedward.data.pretrained import import_text_extra

_QUERY_OR_VALUE = re.compile(r"(q|v|qkv|query|value)(_proj|_lin)?")


class AdapterModel(nn.Module):
    """A model whose parameters and state dict are its trainable part alone. Its copies share the frozen base."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._frozen = [weight for weight in model.parameters() if not weight.requires_grad]
        self._trained = {f"model.{key}" for key, weight in model.named_parameters() if weight.requires_grad}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules():
            if getattr(layer, "track_running_stats", False):
                layer.eval()  # running statistics are not in the state dict, so training must not change them
        return self

    def named_parameters(self, *args: Any, **options: Any) -> Iterator[tuple[str, nn.Parameter]]:
        frozen = set(map(id, self._frozen))
        return (pair for pair in super().named_parameters(*args, **options) if id(pair[1]) not in frozen)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        return {key: value for key, value in super().state_dict(*args, **options).items() if key in self._trained}

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if strict and state_dict.keys() != self._trained:
            raise FedwardError("the state dict's keys are not those of this model's adapters; check model.pretrained")
        return super().load_state_dict(state_dict, False, assign)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        for weight in self._frozen:
            memo.setdefault(id(weight), weight)
        duplicate = memo[id(self)] = object.__new__(type(self))
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate


def add_adapters(base: Any, rank: int, task_type: str | None = None) -> nn.Module:
    """Freeze the `transformers` model `base`, except a classifier's head, and add LoRA adapters of the given rank."""
    if not isinstance(rank, int) or isinstance(rank, bool) or rank < 1:
        raise FedwardError(f"model.rank must be a positive integer, got {rank!r}")
    peft = import_text_extra("peft")
    heads = _find_heads(base)
    has_default = base.config.model_type in peft.LoraModel.target_module_mapping
    targets = None if has_default else _find_target_modules(base, heads)
    config = peft.LoraConfig(
        task_type=task_type,
        r=rank,
        lora_alpha=2 * rank,
        target_modules=targets,
        modules_to_save=None if task_type == "CAUSAL_LM" else heads,
    )
    return peft.get_peft_model(base, config)


def _find_heads(base: Any) -> list[str]:
    """Return the names of the modules that turn the backbone's features into logits."""
    if base.config.model_type == "timm_wrapper":
        classifier = base.timm_model.get_classifier()
        heads = classifier if isinstance(classifier, tuple) else (classifier,)
    else:
        heads = tuple(child for child in base.children() if child is not base.base_model and list(child.parameters()))
    return [name for name, module in base.named_modules() if module in heads]


def _find_target_modules(base: nn.Module, heads: list[str]) -> list[str]:
    """Return the attention query and value projections or, if there are none, all linear and convolution layers."""
    layers = [
        name
        for name, layer in base.named_modules()
        if (isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1))
        and not any(f"{name}.".startswith(f"{head}.") for head in heads)
    ]
    return [name for name in layers if _QUERY_OR_VALUE.fullmatch(name.rpartition(".")[2])] or layers
