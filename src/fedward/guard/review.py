"""The steps of one review that a server and a peer share: record verdicts, transform, aggregate and repair."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.core.records import ClientId, Review, State, Verdict, get_id_sort_key
from fedward.core.state_dicts import find_non_finite_keys
from fedward.defences.base import Defence, Round
from fedward.guard.chain import get_defence_name
from fedward.guard.validation import RUN_ERROR, ReplyValidator, ValidatedReply
from fedward.inference.layout import Layout

Weights = Mapping[ClientId, float]
# (accepted replies, their weights, a defence's own aggregate or None) -> (new state, each reply's share in it)
Combine = Callable[[Mapping[ClientId, State], Weights, State | None], tuple[State, dict[ClientId, float]]]

_MAX_CLIP_FACTOR = 0.999  # a smaller change of the norm is rounding


def validate_id(client: Any) -> ClientId:
    """Return `client` as a plain `str` or `int`."""
    if not isinstance(client, str | Integral):
        raise FedwardError(f"an id must be a str or an int, got {client!r}; pass str(id)")
    return client if isinstance(client, str) else int(client)


def validate_replies(replies: Any, layout: Layout) -> dict[ClientId, Any]:
    """Return the `replies` argument as a dict by id."""
    if not isinstance(replies, Mapping):
        raise FedwardError("pass the replies as a dict from each sender's id to its state dict")
    if any(key in layout.template and isinstance(replies[key], Tensor) for key in replies):
        raise FedwardError("this is one state dict; pass the replies as {sender's id: state dict}")
    return {validate_id(client): reply for client, reply in replies.items()}


@dataclass(frozen=True)
class Aggregate:
    """The result of a round before the `repair` stage, in the internal form. The fields are those of a `Review`."""

    state: State
    verdicts: dict[ClientId, Verdict]
    replies: Mapping[ClientId, State]
    shares: dict[ClientId, float]
    note: str | None
    removals: dict[ClientId, str] = field(default_factory=dict)

    def to_review(self, number: int, layout: Layout) -> Review:
        views = {client: layout.to_external_view(reply) for client, reply in self.replies.items()}
        state, removals = layout.to_external(self.state), tuple(self.removals.values())
        return Review(number, state, self.verdicts, views, self.shares, self.note, removals)


@dataclass
class ReviewState:
    """One round's replies, and the verdicts on them so far."""

    validator: ReplyValidator
    digests: dict[ClientId, str | None]  # has every sender, in id order
    valid_replies: dict[ClientId, State]
    verdicts: dict[ClientId, Verdict] = field(default_factory=dict)

    @classmethod
    def from_replies(
        cls, validator: ReplyValidator, replies: Mapping[ClientId, ValidatedReply], voters: Sequence[ClientId]
    ) -> "ReviewState":
        """Start a review. The median reply of `voters` sets the expected magnitude of each buffer."""
        replies = {client: replies[client] for client in sorted(replies, key=get_id_sort_key)}
        errors = validator.find_errors(replies, voters)
        return cls(
            validator,
            {client: reply.digest for client, reply in replies.items()},
            {client: reply.state for client, reply in replies.items() if client not in errors},
            {client: Verdict(client, False, f"the reply of {client!r} {error}") for client, error in errors.items()},
        )

    @property
    def accepted_replies(self) -> dict[ClientId, State]:
        """The valid replies that no verdict has rejected so far."""
        return {c: r for c, r in self.valid_replies.items() if c not in self.verdicts or self.verdicts[c].accepted}

    def copy(self) -> "ReviewState":
        return replace(self, valid_replies=dict(self.valid_replies), verdicts=dict(self.verdicts))

    def invalidate_reply(self, client: ClientId, reason: str) -> None:
        """Reject a reply so that not even `observe_only` aggregates it."""
        self.valid_replies.pop(client, None)
        self.verdicts[client] = Verdict(client, False, reason)

    def reject_evicted(self, evicted: Mapping[ClientId, str]) -> None:
        for client in self.valid_replies.keys() & evicted.keys():
            self.verdicts[client] = Verdict(client, False, f"{client!r} is evicted: {evicted[client]}")

    def record_verdicts(self, defence: Defence, round: Round, scores: Mapping[ClientId, Any]) -> None:
        """Run a defence's `decide` stage."""
        for verdict in defence.decide(round, scores) if round.replies else ():
            if (client := verdict.client) not in round.replies:
                raise FedwardError(f"{get_defence_name(defence)} gave a verdict on {client!r}, not in round.replies")
            if verdict.score is not None and math.isnan(verdict.score):
                verdict = Verdict(client, False, f"the reply of {client!r} cannot be scored")
            if not verdict.accepted or verdict.evict or client not in self.verdicts:
                self.verdicts[client] = verdict

    def aggregate_replies(
        self,
        stages: Sequence[tuple[Defence, Round]],
        replies: Mapping[ClientId, State],
        weights: Weights,
        combine: Combine,
    ) -> Aggregate:
        """Run the `transform` and `aggregate` stages on `replies`."""
        layout = self.validator.layout
        verdicts = {c: self.verdicts.get(c) or Verdict(c, True, "passed every check") for c in self.digests}
        for defence, round in stages:
            if replies:
                replies, weights = defence.transform(round, replies, weights)
        replies = {client: reply for client, reply in replies.items() if weights[client] > 0}
        weights = {client: weights[client] for client in replies}
        for client, reply in replies.items():
            if (original := self.valid_replies.get(client, reply)) is not reply:
                verdicts[client] = _report_clipping(verdicts[client], stages[0][1], original, reply)

        state: State = layout.to_internal(layout.template)
        shares: dict[ClientId, float] = {}
        cause: str | None = "no reply was accepted" if verdicts else "nobody replied"
        if replies:
            aggregates = (defence.aggregate(round, replies, weights) for defence, round in stages)
            combined, shares = combine(replies, weights, next((each for each in aggregates if each is not None), None))
            if find_non_finite_keys(combined) or not self.validator.is_runnable(combined):
                for client in replies.keys() & self.valid_replies.keys():  # not all had a trial pass on arrival
                    if not self.validator.is_runnable(self.valid_replies[client]):
                        verdicts[client] = Verdict(client, False, f"the reply of {client!r} {RUN_ERROR}")
                replies, shares, cause = {}, {}, "the average of the replies gives NaN or infinite outputs"
            else:
                state, cause = combined, None
        return Aggregate(state, verdicts, replies, shares, cause and f"the model is unchanged: {cause}")


def _report_clipping(verdict: Verdict, round: Round, original: State, transformed: State) -> Verdict:
    """Add the clipping to a verdict. It is measured, so it covers every defence that shortens an update."""
    before, after = round.norm(original), round.norm(transformed)
    if not after < _MAX_CLIP_FACTOR * before:
        return verdict
    reason = f"{verdict.reason}; its update was clipped by a factor of {after / before:.3g}, to the norm {after:.3g}"
    return replace(verdict, reason=reason, evidence={**verdict.evidence, "clip_factor": after / before})
