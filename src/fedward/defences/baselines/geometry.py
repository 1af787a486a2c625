"""Distances and angles between replies, computed in blocks so that no reply is copied whole."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedward.core.records import ClientId, State
from fedward.core.state_dicts import compute_distance, flatten_state, split_rows, upcast
from fedward.defences.base import Round

_BLOCK_VALUES = 2**21  # fits the CPU's last-level cache
_MAX_LOADED_VALUES = 2**28


def iterate_blocks(states: Sequence[State], key: str) -> Iterator[Tensor]:
    """Yield new (states, values) tensors whose concatenation holds each state's flattened `key`."""
    # A lazy state loads a whole tensor. If all would exceed the limit, each pass retains a copy of one part of each.
    pass_count = math.ceil(len(states) * states[0][key].numel() / _MAX_LOADED_VALUES)
    for index in range(pass_count):
        parts = (s[key] if pass_count == 1 else s[key].ravel().tensor_split(pass_count)[index].clone() for s in states)
        blocks = map(torch.stack, split_rows(list(parts), max(1, _BLOCK_VALUES // len(states))))
        yield from (upcast(block).reshape(len(states), -1) for block in blocks)
        del blocks


@dataclass(frozen=True)
class Geometry:
    """The inner products of n updates and, in the last row and column, of their origin, in float64 on the CPU.

    Rows are sorted by content, and equal updates have equal rows. So neither rounding, tie-breaking nor a
    clustering's initialisation depends on client ids.
    """

    clients: list[ClientId]  # the sender of each row
    products: Tensor

    @classmethod
    def from_round(cls, round: Round, keys: Sequence[str] | None = None) -> "Geometry":
        """Measure `round.replies` over all parameters, with LoRA adapters as products, or over the raw `keys`."""
        adapters = round.layout.adapters if keys is None else ()
        dense_keys = round.layout.exclude_factors(round.layout.parameters) if keys is None else keys
        keys, replies, origin = keys or round.layout.parameters, round.replies, round.reference
        norms = {client: compute_distance(reply, origin, keys) for client, reply in replies.items()}
        counts = Counter(norms.values())
        # Hashing is slower than the products, so it only separates updates of equal norm.
        contents = {c: (norm, _hash_state(replies[c], keys) if counts[norm] > 1 else b"") for c, norm in norms.items()}
        clients = sorted(replies, key=contents.__getitem__)
        distinct = {contents[client]: replies[client] for client in clients}
        products = torch.zeros(len(distinct) + 1, len(distinct) + 1, dtype=torch.float64)
        for key in dense_keys:
            for block in iterate_blocks([*distinct.values(), origin], key):
                # The models' own products would lose their small differences to rounding.
                block[:-1] -= block[-1]
                # NumPy detects that the product is symmetric, and computes only half.
                matrix = block.numpy() if block.is_cpu else block
                products += torch.as_tensor(matrix @ matrix.T).cpu()
        for pair in adapters:
            # The update of an all-zero adapter is minus the origin.
            states = [*distinct.values(), {key: 0 * origin[key] for key in pair.keys}]
            block = replace(round, replies=dict(enumerate(states))).updates(pair.keys).cpu().double()
            block[-1] *= -1
            products += block @ block.T
        indices = {content: index for index, content in enumerate(distinct)}
        rows = [*(indices[contents[client]] for client in clients), -1]
        return cls(clients, ((products + products.T) / 2)[rows][:, rows])

    @property
    def gram(self) -> Tensor:
        """The updates' inner products: (n, n)."""
        return self.products[:-1, :-1]

    @property
    def squared_distances(self) -> Tensor:
        """The squared L2 distances between updates: (n, n)."""
        squares = self.gram.diagonal()
        return (squares[:, None] + squares - 2 * self.gram).clamp_min(0)

    @property
    def model_gram(self) -> Tensor:
        """The inner products of the whole models, origin + update: (n, n)."""
        with_origin = self.products[-1, :-1]
        return self.gram + (with_origin[:, None] + with_origin) + self.products[-1, -1]


def compute_cosines(products: Tensor) -> Tensor:
    """Return cosine similarities from inner products. A zero vector has 0 with any other, and 1 with itself."""
    norms = products.diagonal().clamp_min(0).sqrt()
    scales = norms[:, None] * norms
    return torch.where(scales > 0, products / scales, 0).clamp(-1, 1).fill_diagonal_(1)


def _hash_state(state: State, keys: Sequence[str]) -> bytes:
    return hashlib.sha256(flatten_state(state, keys).cpu().numpy().data).digest()
