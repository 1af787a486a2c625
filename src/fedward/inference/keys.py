"""Resolves the keys under which wrappers and libraries save a model's tensors."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

_WRAPPER_PREFIXES = re.compile(r"^(?:_?module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_PEFT_PREFIX = "base_model.model."


def strip_wrapper_prefixes(key: str) -> str:
    """Return `key` without the prefixes of DataParallel, Opacus and torch.compile."""
    return _WRAPPER_PREFIXES.sub("", key) if "mod" in key else key


class KeyIndex:
    """Maps a key from a reply or a checkpoint to one of the known keys.

    Args:
        keys: The known keys. Wrapper prefixes are ignored on both sides.
        model: The model whose `state_dict()` has `keys`. With it, the names of `map_saved_keys` resolve too.
    """

    def __init__(self, keys: Iterable[str], model: nn.Module | None = None) -> None:
        keys = list(keys)
        self._keys = {strip_wrapper_prefixes(key): key for key in keys} | {key: key for key in keys}
        self._model = model

    def find(self, key: object) -> str | None:
        """Return the known key that `key` denotes, or None."""
        if not isinstance(key, str):
            return None
        stripped = strip_wrapper_prefixes(key)
        return self._keys.get(key) or self._keys.get(stripped) or self._keys.get(self._saved_keys.get(stripped, ""))

    @cached_property
    def _saved_keys(self) -> dict[str, str]:
        saved_keys = {} if self._model is None else map_saved_keys(self._model)
        return {strip_wrapper_prefixes(saved): key for saved, key in saved_keys.items()}


def map_saved_keys(model: nn.Module) -> dict[str, str]:
    """Return the `state_dict()` key for each name that PEFT or Transformers gives a tensor when it saves the model.

    That covers `get_peft_model_state_dict`, `adapter_model.safetensors` and `save_pretrained`, for the model itself
    and for a submodule. The libraries' own functions produce the names. A tensor that they split or fuse has none.
    """
    saved_keys: dict[str, str] = {}
    for path, module in model.named_modules():
        prefix = path and f"{path}."
        # Any reply with an unknown key gets here, so a model that its library cannot save must not end the round.
        with suppress(Exception):
            for saved, key in _map_module_keys(module):
                for name in (prefix + saved, saved):
                    saved_keys.setdefault(name, prefix + key)
    return saved_keys


def _map_module_keys(module: Any) -> Iterator[tuple[str, str]]:
    has_adapters = bool(getattr(module, "peft_config", None))
    is_pretrained = any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)
    if not (has_adapters or is_pretrained):
        return
    state = {key: value for key, value in module.state_dict().items() if isinstance(value, Tensor)}
    if has_adapters:
        from peft import get_peft_model_state_dict

        # The active adapter first. The default of save_embedding_layers would query the Hub.
        active = getattr(module, "active_adapter", None)
        for adapter in sorted(module.peft_config, key=lambda name: name != active):
            exported = get_peft_model_state_dict(module, dict(state), adapter, save_embedding_layers=False)
            for saved, key in _match_tensors(exported, state):
                yield saved, key
                yield _PEFT_PREFIX + saved.removeprefix(_PEFT_PREFIX), key
    if is_pretrained:
        from transformers.core_model_loading import revert_weight_conversion

        yield from _match_tensors(revert_weight_conversion(module, dict(state)), state)


def _match_tensors(exported: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
    """Pair the keys of identical tensors. A copy, such as a prompt embedding, must equal exactly one tensor."""
    keys = {id(tensor): key for key, tensor in state.items()}
    for saved, tensor in exported.items():
        if id(tensor) in keys:
            yield saved, keys[id(tensor)]
            continue
        equal = [k for k, own in state.items() if own.shape == tensor.shape and torch.equal(own, tensor.to(own))]
        if len(equal) == 1:
            yield saved, equal[0]
