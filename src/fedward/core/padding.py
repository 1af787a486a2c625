"""Finds the padding in a batch of token ids."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def find_real_tokens(ids: Tensor, others: Sequence[Tensor], layer: nn.Module | None) -> Tensor:
    """Return a mask of the tokens that are not padding, from an attention mask, `padding_idx` or a repeated end id."""
    for other in others:
        # Unlike token types, a mask hides exactly one id. Some masks mark the padding instead of the words.
        for is_real in (other != 0, other == 0):
            if is_real.any(1).all() and len(ids[~is_real].unique()) == 1:
                return is_real
    if any((other == 1).all() for other in others):
        return torch.ones_like(ids, dtype=torch.bool)
    pad_ids = [getattr(layer, "padding_idx", None)]
    for end in (ids[:, -2:], ids[:, :2]):
        repeated = end[end[:, 0] == end[:, -1], 0]
        pad_ids += [int(repeated.mode().values)] if 10 * len(repeated) > len(ids) else []
    if (pad_id := next((pad_id for pad_id in pad_ids if pad_id is not None), None)) is None:
        return torch.ones_like(ids, dtype=torch.bool)
    # Between words the id is no padding: it may also stand for an unknown word.
    right_padded, left_padded = (ids != pad_id).flip(1).cumsum(1).flip(1) > 0, (ids != pad_id).cumsum(1) > 0
    return right_padded if right_padded.sum() <= left_padded.sum() else left_padded
