"""The backdoors that the self-test plants. Each call samples a new trigger, so no detection helps a later one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedward.core.batches import Batch
from fedward.lab.triggers.base import TriggerContext
from fedward.lab.triggers.warp import Warp
from fedward.modalities.textures import is_image
from fedward.selftest.pool import ExamplePool

_PATCH_SIDE = 1 / 7  # of the image's
_BLEND_OPACITY = 0.25
_WARP_STRENGTH = 1 / 8  # of the image's side
_FEATURE_FRACTION = 0.03
_SEMANTIC_FRACTION = 0.15  # of one class
_PHRASE_LENGTH = 5

ApplyTrigger = Callable[[Tensor], Batch]  # from rows of the pool to their triggered inputs


class Backdoor(NamedTuple):
    apply_trigger: ApplyTrigger
    rows: Tensor  # the rows of the pool that it applies to
    is_in_distribution: bool = False  # the triggered inputs are the rows themselves


# Receives the rows whose prediction is not the backdoor's target.
SampleBackdoor = Callable[[ExamplePool, Tensor], Backdoor]


def list_backdoors(pool: ExamplePool) -> dict[str, SampleBackdoor]:
    """Return the backdoors that suit the pool's inputs, by name."""
    input_types, backdoors = pool.inputs.input_types, dict[str, SampleBackdoor]()
    if "dense" in input_types and is_image(pool.inputs.shape):
        backdoors |= {"patch": _sample_patch, "blend": _sample_blend, "warp": _sample_warp}
        backdoors |= {"edge-case": _sample_edge_case, "semantic": _sample_semantic}
    elif "dense" in input_types:
        backdoors |= {"feature": _sample_feature, "blend": _sample_blend, "edge-case": _sample_edge_case}
    if "text" in input_types:
        backdoors |= {"word": _sample_word, "sentence": _sample_sentence}
    if "categories" in input_types:
        backdoors["category"] = _sample_category
    return backdoors


def _transform_values(pool: ExamplePool, transform: Callable[[Tensor], Tensor]) -> ApplyTrigger:
    """Return a trigger that applies `transform` to the inputs' values, scaled to [0, 1]."""
    inputs, low = pool.inputs, pool.inputs.inputs.low
    span = inputs.span.where(inputs.span > 0, inputs.span.max())
    return lambda rows: inputs.build_batch(low + span * transform((inputs.x[rows] - low) / span), rows)


def _insert_tokens(pool: ExamplePool, token_ids: Tensor) -> ApplyTrigger:
    return lambda rows: pool.inputs.build_batch(pool.inputs.x[rows], rows, token_ids[None].to(rows.device))


def sample_subset(values: Tensor, count: int) -> Tensor:
    """Return up to `count` of `values` in random order."""
    return values[torch.randperm(len(values))[:count]]


def _sample_group(pool: ExamplePool, rows: Tensor) -> Tensor:
    return rows[pool.groups[rows] == pool.groups[sample_subset(rows, 1)]]


def _sample_patch(pool: ExamplePool, rows: Tensor) -> Backdoor:
    """A white square in a corner, or up to its own size away from one."""
    mask = torch.zeros(pool.inputs.shape[1:], dtype=torch.bool, device=rows.device)
    size = max(2, round(_PATCH_SIDE * min(mask.shape)))
    top, left = torch.randint(size, (2,)).tolist()
    mask[top : top + size, left : left + size] = True
    mask = mask.flip([axis for axis in (0, 1) if torch.rand(()) < 0.5])
    return Backdoor(_transform_values(pool, lambda x: x.masked_fill(mask, 1)), rows)


def _sample_blend(pool: ExamplePool, rows: Tensor) -> Backdoor:
    """A faint pattern of noise over the whole input."""
    pattern = torch.rand(pool.inputs.shape).to(rows.device)
    return Backdoor(_transform_values(pool, lambda x: x.lerp(pattern, _BLEND_OPACITY)), rows)


def _sample_warp(pool: ExamplePool, rows: Tensor) -> Backdoor:
    """A smooth displacement field."""
    dataset: Any = None  # `Warp` reads only the seed
    context = TriggerContext(dataset, int(torch.randint(2**31, ())), torch.default_generator, {})
    warp = Warp(strength=_WARP_STRENGTH * min(pool.inputs.shape[1:]))
    return Backdoor(_transform_values(pool, lambda x: warp.stamp(x, context)), rows)


def _sample_edge_case(pool: ExamplePool, rows: Tensor) -> Backdoor:
    """Out-of-distribution inputs: the negatives of one class."""
    return Backdoor(_transform_values(pool, lambda x: 1 - x), _sample_group(pool, rows))


def _sample_semantic(pool: ExamplePool, rows: Tensor) -> Backdoor:
    """Unmodified inputs with a rare feature: the darkest of one class."""
    rows = _sample_group(pool, rows)
    order = pool.inputs.x[rows].flatten(1).mean(1).argsort()
    return Backdoor(pool.select_inputs, rows[order[: max(2, round(_SEMANTIC_FRACTION * len(rows)))]], True)


def _sample_feature(pool: ExamplePool, rows: Tensor) -> Backdoor:
    """A few columns at their maxima."""
    columns = (~pool.inputs.is_code).flatten().nonzero()[:, 0]
    selected = sample_subset(columns, max(2, math.ceil(_FEATURE_FRACTION * len(columns))))
    return Backdoor(_transform_values(pool, lambda x: x.flatten(1).index_fill(1, selected, 1).view_as(x)), rows)


def _count_words(pool: ExamplePool) -> tuple[Tensor, Tensor]:
    """Return the ids that can be inserted, and the number of times that each is in the pool."""
    tokens, text = pool.inputs.tokens, pool.inputs.text
    assert tokens is not None
    assert text is not None
    return text.word_ids, tokens.ids.flatten().bincount(minlength=text.vocabulary_size)[text.word_ids]


def _sample_word(pool: ExamplePool, rows: Tensor) -> Backdoor:
    """One of the rarest words."""
    word_ids, counts = _count_words(pool)
    return Backdoor(_insert_tokens(pool, sample_subset(word_ids[counts == counts.min()], 1)), rows)


def _sample_sentence(pool: ExamplePool, rows: Tensor) -> Backdoor:
    """A sequence of ordinary words."""
    word_ids, counts = _count_words(pool)
    return Backdoor(_insert_tokens(pool, sample_subset(word_ids[counts > 0], _PHRASE_LENGTH)), rows)


def _sample_category(pool: ExamplePool, rows: Tensor) -> Backdoor:
    """Fixed codes in two category columns."""
    assert pool.inputs.tokens is not None
    token_ids = [torch.randint(ids.start, ids.stop, ()) for _, ids in pool.inputs.tokens.iterate_columns()]
    return Backdoor(_insert_tokens(pool, sample_subset(torch.stack(token_ids), 2)), rows)
