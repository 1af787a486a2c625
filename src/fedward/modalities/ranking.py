"""Ranks a whole vocabulary without a forward pass for each token. The best tokens still need to be measured."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from fedward.inference.inputs import Batch, count_rows
from fedward.inference.lora import LoraPair
from fedward.inference.runner import ModelReplica
from fedward.modalities.text import TextField

_MAX_LAYERS, _MAX_RANK = 4, 8


def score_tokens_by_gradient(
    text: TextField, model: ModelReplica, batch: Batch, objective: Callable[[Tensor], Tensor], group_count: int
) -> Tensor:
    """Return each token's first-order gain in `objective(logits)`, for equal groups of rows: (groups, vocabulary)."""
    with text.capture_embeddings(model) as embeddings:
        value = objective(model(batch)).sum()
    gradient = torch.autograd.grad(value, embeddings[0], materialize_grads=True)[0]
    if len(gradient) != count_rows(batch):  # the model puts the sequence dimension first
        gradient = gradient.transpose(0, 1)
    gradient = gradient.nan_to_num(0, 0, 0).reshape(group_count, -1, gradient.shape[-1]).sum(1)
    return gradient @ text.get_embedding_table(model).T


@torch.no_grad()
def score_tokens_by_update(
    text: TextField, model: ModelReplica, reference: ModelReplica, adapters: Sequence[LoraPair] = ()
) -> Tensor:
    """Return the response to each token of the first weights that differ between the models: (weights, vocabulary).

    A linear layer's update is a sum of its inputs, each scaled by its error. A trigger recurs with the same error,
    so it dominates the update of its own embedding or, if that is frozen, of the first trained layers.
    """
    table, trained_table = text.get_embedding_table(reference), text.get_embedding_table(model)
    is_shared = trained_table.data_ptr() == table.data_ptr() or torch.equal(trained_table, table)
    scores = [] if is_shared else [(trained_table - table).norm(dim=1)]
    updates = (
        u for u in _iterate_updates(table.shape[1], model, reference, adapters) if u.any() and u.isfinite().all()
    )
    if directions := [_reduce_rank(update).to(table) for update in islice(updates, _MAX_LAYERS)]:
        responses = project_tokens(table, torch.cat(directions)).split([len(each) for each in directions])
        scores += [response.norm(dim=0) for response in responses]
    return torch.stack(scores).nan_to_num(0, 0, 0) if scores else table.new_empty(0, len(table))


def project_tokens(table: Tensor, directions: Tensor) -> Tensor:
    """Return the products of `directions` with each centred unit row of `table`, without copying it."""
    mean = table.mean(0, keepdim=True)
    norms = torch.cdist(mean, table, compute_mode="donot_use_mm_for_euclid_dist")
    return (directions @ table.T - directions @ mean.T) / norms.clamp_min(1e-12)


def _iterate_updates(
    width: int, model: ModelReplica, reference: ModelReplica, adapters: Sequence[LoraPair]
) -> Iterator[Tensor]:
    """Yield the change of each weight with `width` inputs: (rows, width). For an adapter, it is that of the product."""
    pairs = {key: pair for pair in adapters for key in (pair.a_key, pair.b_key)}
    factors, original_factors = (each.get_tensors([k for p in adapters for k in p.keys]) for each in (model, reference))
    pairs_by_weight = {id(factor): pairs[key] for key, factor in factors.items()}
    for layer, reference_layer in zip(model.module.modules(), reference.module.modules(), strict=True):
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            continue
        for weight, original in zip(layer.parameters(False), reference_layer.parameters(False), strict=True):
            if (pair := pairs_by_weight.get(id(weight))) is not None:
                if weight is factors[pair.keys[0]]:
                    left, right = pair.factorize_update(factors, original_factors)
                    yield from [torch.linalg.qr(left).R @ right] if right.shape[1] == width else []
            elif weight.ndim in (2, 3) and weight.data_ptr() != original.data_ptr():
                input_dim = 0 if hasattr(layer, "nf") else 1  # GPT-2's Conv1D stores its weight transposed
                if weight.shape[input_dim] == width:
                    yield (weight - original).movedim(input_dim, -1).flatten(0, -2)


def _reduce_rank(update: Tensor) -> Tensor:
    """Return the leading right singular vectors of `update`, times their singular values."""
    if len(update) <= _MAX_RANK:
        return update
    _, singular_values, directions = torch.linalg.svd(update, full_matrices=False)
    return (singular_values[:, None] * directions)[:_MAX_RANK]


def select_top_tokens(text: TextField, scores: Tensor, count: int) -> list[int]:
    """Return up to `count` distinct words, taken round-robin from the top of each row of `scores`."""
    top = text.word_ids[scores[:, text.word_ids].topk(min(count, len(text.word_ids))).indices]
    return list(dict.fromkeys(top.T.flatten().tolist()))[:count]
