"""The interface of a defence: its settings, and the stages of a round that it implements."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedward.core.options import Options
from fedward.core.records import Answer, ClientId, State, Verdict
from fedward.core.seeding import derive_seed, make_generator
from fedward.core.state_dicts import LazyState, compute_distance, overlay_state, scale_update_lazily
from fedward.inference.inputs import Inputs
from fedward.inference.layout import Layout
from fedward.inference.lora import LoraPair
from fedward.inference.runner import ModelRunner

Scorer = Callable[[ClientId, State], Any]

_MAX_PRODUCT_VALUES = 2**16


@dataclass(frozen=True)
class Round:
    """The data that a defence receives at each stage of a round.

    Its states hold floating-point tensors only, under the model's own keys and on the model's device.

    Attributes:
        number: The round number, from 1.
        seed: The guard's secret seed, which is the same in every round.
        subject: The guarded model. `subject.build(state)` returns a private copy that maps a batch to scores.
        inputs: The probes (calibration inputs), or only the shape and range of an input.
        layout: The broadcast keys: `parameters`, `trainable`, `buffers` and LoRA `adapters`.
        reference: The state that the server broadcast; among peers, the node's own model.
        memory: The defence's persistent state, which is saved with the guard and restored if a call fails. It may
            hold dicts, lists, numbers, strings and tensors. Replace a tensor there; never modify it in place.
        cache: Like `memory`, but not saved. It is for values that can be recomputed.
        replies: The whole states that no earlier check has rejected, in id order. They are lazy: each access to a
            tensor may read it from disk, so process one reply or one key at a time.
        evicted: The ids of the evicted clients.
        rate: The server learning rate.
        removed: In `repair`, what the guard has subtracted for each client that is newly suspect or evicted.
        answers: Among peers, the valid answers about each queried sender that has other neighbours.
    """

    number: int
    seed: int
    subject: ModelRunner
    inputs: Inputs
    layout: Layout
    reference: State
    memory: dict[Any, Any]
    cache: dict[str, Any]
    replies: Mapping[ClientId, State] = field(default_factory=dict)
    evicted: frozenset[ClientId] = frozenset()
    rate: float = 1.0
    answers: Mapping[ClientId, Sequence[Answer]] = field(default_factory=dict)
    removed: Mapping[ClientId, State] = field(default_factory=dict)

    def seed_for(self, *key: object) -> int:
        """Return a seed derived from the guard's seed, the round number and `key`."""
        return derive_seed(self.seed, self.number, *key)

    def generator(self, *key: object) -> torch.Generator:
        """Return a CPU generator seeded with `seed_for(*key)`."""
        return make_generator(self.seed, self.number, *key)

    def norm(self, reply: State) -> float:
        """Return the L2 norm of `reply − reference` over the parameters.

        A LoRA adapter contributes the change of its product B·A. Buffers are excluded: variances would dominate.
        """
        if isinstance(reply, LazyState) and reply.cached_norm and reply.cached_norm[0] is self.reference:
            return reply.cached_norm[1]
        norm = math.hypot(
            compute_distance(reply, self.reference, self.layout.exclude_factors(self.layout.parameters)),
            *(pair.compute_distance(reply, self.reference) for pair in self.layout.adapters),
        )
        if isinstance(reply, LazyState):
            reply.cached_norm = self.reference, norm
        return norm

    def updates(self, keys: Sequence[str] | None = None) -> Tensor:
        """Return each reply minus the reference as one row of a (replies, values) matrix, which is held in memory.

        LoRA adapters fill the last columns, with the change of each product B·A. A large product is expressed in an
        orthonormal basis of the span of all replies, which preserves norms, distances and inner products.

        Args:
            keys: The tensors to include. By default, all parameters.
        """
        keys = self.layout.parameters if keys is None else keys
        pairs = [pair for pair in self.layout.adapters if self.replies and set(pair.keys) & set(keys)]
        dense_keys = self.layout.exclude_factors(keys)
        sizes = [self.reference[key].numel() for key in dense_keys]
        rows = torch.empty(len(self.replies), sum(sizes), device=self.layout.device)
        for row, reply in zip(rows, self.replies.values(), strict=True):
            for key, part in zip(dense_keys, row.split(sizes) if sizes else (), strict=True):
                torch.sub(reply[key].float().flatten(), self.reference[key].float().flatten(), out=part)
        return torch.cat([rows, *(self._flatten_products(pair).to(rows) for pair in pairs)], 1) if pairs else rows

    def scale_update(self, reply: State, factor: float) -> State:
        """Return a lazy view of `reference + factor × (reply − reference)` over the parameters.

        For a LoRA adapter it is the change of the product that is scaled, as far as the adapter's rank can represent
        the result. Buffers keep the reply's values. Call `dict()` on a view that is read many times.
        """
        scaled = scale_update_lazily(reply, self.reference, factor, self.layout.exclude_factors(self.layout.parameters))
        return self._scale_products(scaled, self.layout.adapters, factor)

    def clip_update(self, reply: State, bound: float) -> State:
        """Return `reply` if `norm(reply)` is at most `bound`, and else a lazy view that is scaled to that norm.

        LoRA factors that are far from the reference's are replaced with near ones of the same product, because the
        norm does not bound their effect on an average. The guard reports any clipping in the reply's verdict.
        """
        if (norm := self.norm(reply)) > bound:
            return self.scale_update(reply, bound / norm)
        misaligned = [pair for pair in self.layout.adapters if not pair.is_aligned(reply, self.reference)]
        return self._scale_products(reply, misaligned, 1)

    def _scale_products(self, reply: State, pairs: Sequence[LoraPair], factor: float) -> State:
        by_key = {key: pair for pair in pairs for key in pair.keys}
        factors = LazyState(by_key, lambda key: by_key[key].scale_update(reply, self.reference, factor)[key])
        return overlay_state(reply, factors) if pairs else reply

    def _flatten_products(self, pair: LoraPair) -> Tensor:
        factors = [pair.factorize_update(reply, self.reference) for reply in self.replies.values()]
        lefts, rights = zip(*factors, strict=True)
        if len(lefts[0]) * rights[0].shape[1] > _MAX_PRODUCT_VALUES:
            lefts = torch.linalg.qr(torch.cat(lefts, 1)).R.chunk(len(factors), 1)
            rights = torch.linalg.qr(torch.cat(rights).T).R.T.chunk(len(factors))
        return (torch.stack(lefts) @ torch.stack(rights)).flatten(1)


class Defence(Options):
    """The base class of defences. Declare settings as annotated attributes, and override the stages that you need.

    The stages run in this order: `prepare`, `scorer`, `decide`, `transform`, `aggregate`, `repair`. A defence is
    frozen, so guards can share one. It keeps its state in `round.memory`, and never modifies a tensor in place.

    Attributes:
        name: The name in logs and saved state. By default, the name of the class.
        scores_on_arrival: Set it if `scorer` ignores `round.replies`. A streamed reply is then scored in `add_reply`.
        keeps_contributions: Set it to have a `Guard` keep in memory what the clients with the highest scores added
            to the model, so that it can remove them without a history directory.
        needs_class_logits: Set it if the defence works only on classifiers. The guard then refuses any other task.
    """

    name: ClassVar[str | None] = None
    scores_on_arrival: ClassVar[bool] = False
    keeps_contributions: ClassVar[bool] = False
    needs_class_logits: ClassVar[bool] = False

    def check(self, subject: ModelRunner, inputs: Inputs) -> None:
        """Raise `FedwardError` if this defence cannot protect the model. It runs when the guard is constructed."""

    def prepare(self, round: Round) -> State:
        """Return the state to broadcast. `round.reference` is the model, and `round.replies` is empty."""
        return round.reference

    def scorer(self, round: Round) -> Scorer | None:
        """Return a pure, picklable function `(client, reply) -> score`, or None. It may run in another process."""
        return None

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterable[Verdict]:
        """Return verdicts on `round.replies`, which is not empty. A reply without a verdict is accepted.

        Args:
            round: The current round.
            scores: The scorer's result for each reply, or None for each if there is no scorer.
        """
        return ()

    def transform(
        self, round: Round, accepted: Mapping[ClientId, State], weights: Mapping[ClientId, float]
    ) -> tuple[Mapping[ClientId, State], Mapping[ClientId, float]]:
        """Return the accepted replies and their weights, clipped or reweighted. A weight of 0 drops a reply.

        `accepted` is not empty. Return lazy views, such as `round.clip_update(reply, bound)` or `reply | changes`,
        to keep memory independent of the number of replies.
        """
        return accepted, weights

    def aggregate(
        self, round: Round, accepted: Mapping[ClientId, State], weights: Mapping[ClientId, float]
    ) -> State | None:
        """Return the aggregate of the transformed replies, or None for their weighted average."""
        return None

    def select_removals(self, round: Round) -> Iterable[ClientId]:
        """Return the clients whose earlier replies a `Guard` is to remove from the model before any eviction."""
        return ()

    def repair(self, round: Round, state: State) -> State:
        """Return the new model after any post-processing. It runs in every round, even if nothing was accepted."""
        return state

    def forget(self, memory: dict[Any, Any], client: ClientId) -> None:
        """Remove the history of a readmitted client from `memory`."""

    def migrate_memory(self, memory: dict[Any, Any], state_format: int) -> dict[Any, Any]:
        """Return the current form of a `memory` that was loaded from a guard state of `state_format`."""
        return memory

    def suspects(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterable[ClientId]:
        """Among peers, return the senders to query other nodes about."""
        return ()

    def testify(self, score: Any) -> tuple[int, Tensor] | None:
        """Among peers, return the target label and trigger in a scorer's result, to answer queries; or None."""
        return None
