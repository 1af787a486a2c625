"""Inserts tokens into padded sequences of a fixed width."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NO_TOKEN = -1  # pads a row of tokens to insert


class SequenceFormat(NamedTuple):
    """The special tokens and padding around the words of each sequence."""

    prefix_length: int = 0  # such as 1 for [CLS]
    suffix_length: int = 0
    pads_left: bool = False
    special_ids: Sequence[int] = ()  # never removed, wherever they are: the separator of a sentence pair, for example


def insert_tokens(
    ids: Tensor, lengths: Tensor, tokens: Tensor, fractions: Tensor, layout: SequenceFormat
) -> tuple[Tensor, Tensor]:
    """Insert `tokens` (n, k) into `ids` (n, width), after `fractions` (n,) in [0, 1) of each row's words.

    A full sequence loses its last words, never an inserted or a special token.

    Returns:
        The new ids, and the source position of each, with which to gather masks and token types.
    """
    width, lengths = ids.shape[1], lengths[:, None]
    columns, start = torch.arange(width, device=ids.device), layout.pads_left * (width - lengths)
    is_real = (columns >= start) & (columns < start + lengths)
    is_word = (columns >= start + layout.prefix_length) & (columns < start + lengths - layout.suffix_length)
    is_word &= ~torch.isin(ids, ids.new_tensor(layout.special_ids))
    word_numbers, word_counts = is_word.cumsum(1), is_word.sum(1, keepdim=True)
    counts = (tokens != NO_TOKEN).sum(1, keepdim=True).minimum(width - lengths + word_counts)
    retained_counts = word_counts - (lengths + counts - width).clamp_min(0)
    preceding_counts = (fractions[:, None] * (retained_counts + 1)).long().minimum(retained_counts)
    # Directly after a word or the prefix, and so never between two special tokens of a separator.
    after_word = (word_numbers < preceding_counts).sum(1, keepdim=True) + 1
    position = torch.where(preceding_counts > 0, after_word, start + layout.prefix_length)
    # Sorting puts padding, and beyond it whatever is removed, at the padded end, which is then cut off.
    outward = -4 * width if layout.pads_left else 4 * width
    keys = torch.where(is_real, 2 * columns, outward).masked_fill(
        is_word & (word_numbers > retained_counts), 2 * outward
    )
    token_keys = torch.where(torch.arange(tokens.shape[1], device=ids.device) < counts, 2 * position - 1, 2 * outward)
    order = torch.cat([keys, token_keys], 1).argsort(dim=1, stable=True)
    order = order[:, -width:] if layout.pads_left else order[:, :width]
    sources = order.where(order < width, position.minimum(start + lengths - 1).clamp_min(0))
    return torch.cat([ids, tokens.to(ids)], 1).gather(1, order), sources
