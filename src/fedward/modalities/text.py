"""Finds the text in a model's inputs, with its padding and special tokens."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.core.padding import find_real_tokens
from fedward.inference.inputs import Batch, Inputs, get_parts, select_rows
from fedward.inference.runner import ModelReplica, ModelRunner
from fedward.modalities.insertion import SequenceFormat, insert_tokens
from fedward.tasks.causal_lm import CausalLanguageModel

_MAX_AFFIX_LENGTH = 2
_MAX_TOKEN_TYPES = 4
_MAX_TABLE_WIDTH = 32
_GOLDEN_RATIO = 0.618034  # its multiples modulo 1 are spread evenly


@dataclass(frozen=True)
class TextField:
    """A part of the probes that holds token ids, and the layer that embeds them."""

    part: int  # an index into `get_parts(probes)`
    aligned_parts: tuple[int, ...]  # parts with a value for each token, such as the attention mask
    layer: str
    vocabulary_size: int
    lengths: Tensor  # of each probe, without its padding
    layout: SequenceFormat
    word_ids: Tensor  # the ids that can be inserted: all but padding and special tokens
    capacity: int  # the number of words in a full sequence
    may_be_table: bool  # short rows without padding or special tokens may be categories that share one embedding

    def insert_words(self, parts: list[Tensor], rows: Tensor, word_ids: Tensor) -> None:
        """Replace the text in `parts`, which hold the probes' `rows`. Each probe has its own insertion point."""
        rows = rows.to(self.lengths.device)
        fractions = (rows * _GOLDEN_RATIO) % 1
        parts[self.part], sources = insert_tokens(
            parts[self.part], self.lengths[rows], word_ids, fractions, self.layout
        )
        for index in self.aligned_parts:
            parts[index] = parts[index].gather(1, sources)

    def get_embedding_table(self, model: ModelReplica) -> Tensor:
        """Return each token's vector: (vocabulary_size, d)."""
        layer: Any = model.module.get_submodule(self.layer)
        return layer.weight.detach()[: self.vocabulary_size]

    @contextmanager
    def capture_embeddings(self, model: ModelReplica) -> Iterator[list[Tensor]]:
        """Collect the embedding layer's output in each call, as a leaf tensor that requires gradients."""
        outputs: list[Tensor] = []

        def record_output(layer: nn.Module, args: Any, vectors: Tensor) -> Tensor:
            outputs.append(vectors.detach().requires_grad_())
            return outputs[-1].clone()  # some models add position embeddings in place

        with model.module.get_submodule(self.layer).register_forward_hook(record_output):
            yield outputs


def find_text_fields(subject: ModelRunner, inputs: Inputs) -> list[TextField]:
    """Return a field for each part of the probes that an embedding receives whole, largest vocabulary first."""
    assert inputs.probes is not None
    parts = get_parts(inputs.probes)
    if isinstance(subject.task, CausalLanguageModel):  # short prompts from one template resemble a table
        candidates = [i for i, part in enumerate(parts) if not part.is_floating_point() and part.max() > 1]
    else:
        candidates = [i for i, part in enumerate(parts) if part.ndim == 2 and part.shape[1] > 3 and _may_be_text(part)]
    embedded = sorted(_find_embeddings(subject, inputs.probes, candidates), reverse=True) if candidates else []
    return [_describe_field(subject, inputs, *entry, is_main=not rank) for rank, entry in enumerate(embedded)]


def _may_be_text(part: Tensor) -> bool:
    """Return False for floats, and for a table in which each column has ids of its own."""
    if part.is_floating_point() or part.dtype == torch.bool:
        return False
    return len(part) < 8 or bool((part == part[0]).all()) or sum(len(c.unique()) for c in part.T) > len(part.unique())


def _describe_field(
    subject: ModelRunner, inputs: Inputs, size: int, layer: str, part: int, *, is_main: bool
) -> TextField:
    assert inputs.probes is not None
    parts = get_parts(inputs.probes)
    ids, width = parts[part], parts[part].shape[1]
    if is_main and inputs.words:
        size = min(size, len(inputs.words))  # an embedding may have spare rows
    if ids.max() >= size:
        raise FedwardError(f"the probes hold the id {int(ids.max())}, but Text's vocabulary has {size} tokens")
    others = {i: other for i, other in enumerate(parts) if i not in (part, inputs.main) and other.shape == ids.shape}
    is_real = find_real_tokens(ids, list(others.values()), subject.model.get_submodule(layer))
    lengths, pads_left = is_real.sum(1), bool(is_real[:, 0].sum() < is_real[:, -1].sum())
    start = (width - lengths) * pads_left
    prefix, suffix = _find_affix(ids, start, 1), _find_affix(ids, start + lengths - 1, -1)
    if len(prefix) + len(suffix) >= width - 1:
        prefix, suffix, special_ids = [], [], []
    else:
        # A token that every probe holds equally often is structure, such as a separator or an image placeholder.
        counts = {token: ((ids == token) & is_real).sum(1) for token in ids[0].unique().tolist()}
        special_ids = sorted({*prefix, *suffix, *(t for t, count in counts.items() if 0 < count.min() == count.max())})
    all_ids = torch.arange(size, device=ids.device)
    word_ids = all_ids[~torch.isin(all_ids, torch.cat([ids[~is_real].unique(), ids.new_tensor(special_ids)]).long())]
    # Position ids are the same in every row. Another text, and its mask, vary where this one is padded.
    aligned_parts = tuple(
        index
        for index, other in others.items()
        if (other != other[0]).any()
        and (len(other.unique()) <= _MAX_TOKEN_TYPES if is_real.all() else len(other[~is_real].unique()) == 1)
    )
    layout = SequenceFormat(len(prefix), len(suffix), pads_left, tuple(special_ids))
    may_be_table = width <= _MAX_TABLE_WIDTH and not inputs.words and not special_ids and bool(is_real.all())
    may_be_table &= not isinstance(subject.task, CausalLanguageModel)
    capacity = width - len(prefix) - len(suffix)
    return TextField(part, aligned_parts, layer, size, lengths, layout, word_ids, capacity, may_be_table)


def _find_embeddings(subject: ModelRunner, probes: Batch, candidates: Sequence[int]) -> set[tuple[int, str, int]]:
    """Return (vocabulary size, layer name, part index) for each embedding whose input is one of the `candidates`."""
    model, sample, found = subject.build({}), select_rows(probes, slice(3)), set()

    def record_input(name: str, layer: Any, args: Any) -> None:
        for index in candidates if args else ():
            ids, received = get_parts(sample)[index].long(), args[0].long()
            if torch.equal(received, ids) or torch.equal(received, ids.T):
                found.add((layer.num_embeddings, name, index))

    with torch.no_grad(), ExitStack() as hooks:
        for name, layer in model.module.named_modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record_input, name)))
        model.run_model(sample)
    return found


def _find_affix(ids: Tensor, ends: Tensor, step: int) -> list[int]:
    """Return the ids that all sequences have at the positions `ends`, `ends + step`, and so on."""
    affix = []
    for distance in range(_MAX_AFFIX_LENGTH):
        column = ids.gather(1, (ends + step * distance).clamp(0, ids.shape[1] - 1)[:, None])
        if (column != column[0]).any():
            break
        affix.append(int(column[0]))
    return affix
