"""Packs a recovered trigger into the one tensor that peers exchange, for any type of input."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedward.inference.inputs import Inputs
from fedward.modalities.insertion import NO_TOKEN
from fedward.modalities.tokens import Tokens

MAX_TRIGGER_TOKENS = 3


def pack_trigger(change: Tensor, token_ids: Sequence[int] | None) -> Tensor:
    """Return the change to the main part; for inputs with tokens, flattened and followed by `token_ids`."""
    if token_ids is None:
        return change
    padding = [NO_TOKEN] * (MAX_TRIGGER_TOKENS - len(token_ids))
    return torch.cat([change.flatten(), change.new_tensor([*token_ids, *padding])])


def unpack_trigger(trigger: Tensor, tokens: Tokens | None) -> tuple[Tensor, tuple[int, ...]]:
    if tokens is None:
        return trigger, ()
    token_ids = tuple(int(token) for token in trigger[-MAX_TRIGGER_TOKENS:].tolist() if token != NO_TOKEN)
    return trigger[:-MAX_TRIGGER_TOKENS].view(tokens.inputs.shape or (0,)), token_ids


def is_valid_trigger(trigger: Tensor, inputs: Inputs, tokens: Tokens | None) -> bool:
    """Return whether a tensor from another node has the shape, range and token ids of a packed trigger."""
    if trigger.shape != (inputs.shape if tokens is None else (math.prod(inputs.shape or (0,)) + MAX_TRIGGER_TOKENS,)):
        return False
    if tokens is not None:
        trigger, token_ids = trigger[:-MAX_TRIGGER_TOKENS], trigger[-MAX_TRIGGER_TOKENS:].tolist()
        if not all(token == NO_TOKEN or tokens.is_valid(token) for token in token_ids):
            return False
    # Beside an oversized trigger, all others would look like zero and therefore similar.
    max_ranges = 4 if inputs.low.ndim == 1 else 2  # a table's triggers extend beyond its probes
    return bool((trigger.abs() <= max_ranges * (inputs.high - inputs.low).max().item()).all())
