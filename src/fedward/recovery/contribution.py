"""A client's contribution: the sum of what its replies added to the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

import torch
from torch import Tensor

from fedward.core.records import State
from fedward.core.state_dicts import scale_update, upcast
from fedward.defences.base import Round
from fedward.inference.layout import Layout
from fedward.inference.lora import LoraPair
from fedward.recovery.history import Entry, History

BYTES_PER_VALUE = 4  # the sum and the baseline, in bfloat16
_RANK_FACTOR = 4  # a sum of LoRA products keeps this many times the adapter's rank
_MAX_DISPLACEMENT_RATIO = 1.5


class Contribution(TypedDict):
    """It does not decay: honest training cancels only the part that clean inputs use, which a backdoor is not."""

    first_round: int
    baseline: dict[str, Tensor]  # the broadcast of `first_round`
    added: dict[str, Tensor]
    products: dict[str, list[Tensor]]  # two factors of the summed change of each LoRA product, by the key of its B


def start_contribution(number: int, reference: State) -> Contribution:
    baseline = {key: tensor.bfloat16() for key, tensor in reference.items()}
    return {"first_round": number, "baseline": baseline, "added": {}, "products": {}}


def add_reply(contribution: Contribution, round: Round, reply: State, share: float) -> Contribution:
    """Return `contribution` plus `share` times the update in `reply`."""
    layout, reference = round.layout, round.reference
    pairs = [pair for pair in layout.adapters if not pair.fixed and set(pair.keys) <= reference.keys()]
    # Honest training replaces running statistics, so their updates do not accumulate.
    excluded = {*round.subject.statistics, *(key for pair in pairs for key in pair.keys)}
    added, products = dict(contribution["added"]), dict(contribution["products"])
    for key in (key for key in (*layout.parameters, *layout.buffers) if key in reference and key not in excluded):
        update = share * (upcast(reply[key]) - reference[key])
        added[key] = (update + added[key].to(update.device) if key in added else update).bfloat16()
    for pair in pairs:
        # The server averages factors, so the product changes by less than `share` times the reply's change.
        left, right = pair.factorize_update(scale_update(reply, reference, share, pair.keys), reference)
        terms = [[left / pair.scaling, right], *([products[pair.b_key]] if pair.b_key in products else [])]
        products[pair.b_key] = _add_products(terms, _RANK_FACTOR * len(right) // 2)
    return {**contribution, "added": added, "products": products}


def read_contribution(history: History, round: Round, replies: Sequence[tuple[Entry, int]]) -> Contribution:
    """Return the sum of stored replies, given by round and index, oldest first. One is in memory at a time."""
    contribution = None
    for entry, index in replies:
        reference, reply = (history.read_state(entry, each, round.reference) for each in (None, index))
        contribution = contribution or start_contribution(entry.round, reference)
        contribution = add_reply(contribution, replace(round, reference=reference), reply, entry.replies[index].share)
    assert contribution is not None
    return contribution


def subtract_contribution(layout: Layout, state: State, contribution: Contribution) -> dict[str, Tensor]:
    """Return `state` without `contribution`.

    Honest clients compensate for a persistent attacker, so its sum can far exceed a weight's net displacement since
    the baseline. Each weight's change is therefore bounded by a multiple of that displacement.
    """
    steps = {key: tensor.to(state[key]) for key, tensor in contribution["added"].items() if key in state}
    for pair in layout.adapters:
        if pair.b_key in contribution["products"] and not pair.fixed:
            factors = _subtract_product(pair, state, *contribution["products"][pair.b_key])
            steps |= {key: steps.get(key, 0) + state[key] - factors[key] for key in pair.keys}
    for key in steps.keys() & contribution["baseline"].keys():
        baseline = contribution["baseline"][key].to(state[key])
        rounding_error = torch.finfo(torch.bfloat16).eps / 2 * baseline.abs()
        bound = _MAX_DISPLACEMENT_RATIO * ((state[key] - baseline).abs() + rounding_error)
        steps[key] = steps[key].clamp(-bound, bound)
    return {**state, **{key: state[key] - step for key, step in steps.items()}}


def _add_products(terms: list[list[Tensor]], max_rank: int) -> list[Tensor]:
    """Return two factors of the best approximation, of at most `max_rank`, to the sum of the products in `terms`."""
    basis, triangle = torch.linalg.qr(torch.cat([left.cpu() for left, _ in terms], 1))
    reduced = triangle @ torch.cat([right.cpu() for _, right in terms])
    mixing, scales, rows = torch.linalg.svd(reduced, full_matrices=False)
    return [basis @ mixing[:, :max_rank] * scales[:max_rank], rows[:max_rank].clone()]


def _subtract_product(pair: LoraPair, state: State, left: Tensor, right: Tensor) -> Mapping[str, Tensor]:
    """Return the factors, of the adapter's rank and near those of `state`, of `B @ A − left @ right`."""
    b, a = pair.get_factors(state)
    b, a = torch.cat([b, -left.to(b)], 1), torch.cat([a, right.to(a)])
    widened = {pair.b_key: b.T, pair.a_key: a.T} if pair.transposed else {pair.b_key: b, pair.a_key: a}
    return pair.scale_update(widened, state, 1)
