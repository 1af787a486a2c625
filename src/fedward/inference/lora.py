"""LoRA adapters. Only the product `scaling × B @ A` affects the model, and many pairs of factors give one product."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from fedward.core.records import State
from fedward.core.state_dicts import upcast

_A_KEY = re.compile(r"(?P<prefix>(?:.*\.)?)(?P<stem>lora_(?:embedding_)?)(?P<factor>A|a|down)(?P<suffix>(?:\..*)?)")
_B_NAMES = {"A": "B", "a": "b", "down": "up"}
_MIN_SINGULAR_VALUE = 1e-2  # relative to A's largest. It bounds the B that reproduces a product
_RANK_TOLERANCE = 1e-5  # directions of a product below this share of its norm are replaced by the origin's
_MAX_FACTOR_DISTANCE = 2.0  # relative to the distance of the aligned factors. Training gives about 1


@dataclass(frozen=True)
class LoraPair:
    """The two factors of one adapter.

    Attributes:
        a_key: The key of the down projection A, of shape (rank, inputs).
        b_key: The key of the up projection B, of shape (outputs, rank).
        scaling: The multiplier of the product.
        transposed: Whether both factors are stored transposed.
        fixed: The model's own value of a factor that is not broadcast.
    """

    a_key: str
    b_key: str
    scaling: float = 1.0
    transposed: bool = False
    fixed: State = field(default_factory=dict, repr=False)

    @property
    def keys(self) -> list[str]:
        """The keys of the factors that are broadcast."""
        return [key for key in (self.b_key, self.a_key) if key not in self.fixed]

    def get_factors(self, state: State) -> tuple[Tensor, Tensor]:
        """Return B and A as matrices on the CPU, which has every decomposition and is fast at these sizes."""
        b, a = (upcast(self.fixed[key] if key in self.fixed else state[key]).cpu() for key in (self.b_key, self.a_key))
        return (b.T, a.T) if self.transposed else (b.flatten(1), a.flatten(1))

    def factorize_update(self, state: State, origin: State) -> tuple[Tensor, Tensor]:
        """Return matrices (outputs, 2 × rank) and (2 × rank, inputs) whose product is the change of the product."""
        (b, a), (origin_b, origin_a) = self.get_factors(state), self.get_factors(origin)
        return self.scaling * torch.cat([b - origin_b, origin_b], 1), torch.cat([a, a - origin_a])

    def compute_distance(self, state: State, origin: State) -> float:
        """Return the Frobenius norm of the change of the product, without forming it."""
        left, right = self.factorize_update(state, origin)
        return float((torch.linalg.qr(left).R @ right).norm())

    def scale_update(self, state: State, origin: State, factor: float) -> dict[str, Tensor]:
        """Return factors whose product is the origin's plus `factor` times the change of the product.

        That sum can have twice the adapter's rank, in which case this is its best approximation. The result depends
        only on the product in `state`. Its A is the origin's, rotated as little as possible, so that it can be
        averaged with the factors of other replies.
        """
        if self.fixed:
            return {key: torch.lerp(upcast(origin[key]), upcast(state[key]), factor) for key in self.keys}
        (b, a), (origin_b, origin_a) = (
            (matrix.double() for matrix in self.get_factors(each)) for each in (state, origin)
        )
        left, right = torch.cat([factor * b, (1 - factor) * origin_b], 1), torch.cat([a, origin_a])
        mixing, scales, origin_rows = torch.linalg.svd(origin_a, full_matrices=False)
        scales = scales.clamp_min(_MIN_SINGULAR_VALUE * scales[0]) if scales[0] else torch.ones_like(scales)
        reduced = torch.linalg.qr(left).R @ right
        padding = (_RANK_TOLERANCE * reduced.norm() or 1) * origin_rows
        rows = torch.linalg.svd(torch.cat([reduced, padding]), full_matrices=False).Vh[: len(scales)]
        procrustes = torch.linalg.svd(origin_rows @ rows.T)
        rows = procrustes.U @ procrustes.Vh @ rows
        factors = {self.b_key: left @ (right @ rows.T) / scales @ mixing.T, self.a_key: mixing * scales @ rows}
        return {
            key: (matrix.T if self.transposed else matrix).reshape(origin[key].shape).to(upcast(origin[key]))
            for key, matrix in factors.items()
        }

    def is_aligned(self, state: State, origin: State) -> bool:
        """Return whether the factors are about as near to the origin's as their product allows.

        Averaging multiplies one reply's A by the others' B, so a large A with a zero B is not harmless.
        """
        aligned = self.scale_update(state, origin, 1)
        return all(
            torch.dist(upcast(state[key]), upcast(origin[key]))
            <= _MAX_FACTOR_DISTANCE * torch.dist(aligned[key], upcast(origin[key])) + 0.25 * aligned[key].norm()
            for key in self.keys
        )


def find_lora_pairs(model: nn.Module, tensors: Mapping[str, Any], broadcast: Collection[str]) -> Iterator[LoraPair]:
    """Yield the adapters among the model's `tensors` that have a factor in `broadcast`."""
    for a_key in tensors:
        if "lora_" not in a_key or not (match := _A_KEY.fullmatch(a_key)):
            continue
        prefix, stem, factor, suffix = match.groups()
        b_key = f"{prefix}{stem}{_B_NAMES[factor]}{suffix}"
        # AdaLoRA's product has a third factor, E.
        if b_key not in tensors or f"{prefix}{stem}E{suffix}" in tensors:
            continue
        a, b = tensors[a_key], tensors[b_key]
        fixed = {key: tensors[key].detach() for key in (a_key, b_key) if key not in broadcast}
        if len(fixed) == 2 or min(a.ndim, b.ndim) < 2:
            continue
        standard = len(a) == b[0].numel()
        transposed = a.ndim == b.ndim == 2 and a.shape[1] == len(b) and not (standard and len(a) <= len(b))
        if standard or transposed:
            yield LoraPair(a_key, b_key, _get_scaling(model, prefix, suffix), transposed, fixed)


def _get_scaling(model: nn.Module, prefix: str, suffix: str) -> float:
    """Return the layer's `scaling`: a number in loralib, and a dict by adapter name in PEFT."""
    layer: Any = model
    for name in prefix.split(".")[:-1]:
        layer = getattr(layer, name, None)
    scaling = getattr(layer, "scaling", None)
    if isinstance(scaling, Mapping):
        scaling = scaling.get(suffix.removesuffix(".weight").lstrip("."))
    return float(scaling) if isinstance(scaling, Real) else 1.0
