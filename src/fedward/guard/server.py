"""The guard of a federated learning server."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Self

from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.core.records import ClientId, Review, State
from fedward.core.state_dicts import average_states, is_plain_tensor, scale_update
from fedward.defences import DEFAULT_DEFENCE, DEFENCES
from fedward.defences.base import Defence, Round
from fedward.guard.base import BaseGuard, Eviction
from fedward.guard.chain import DefenceChoice, resolve_defences
from fedward.guard.influence import InfluenceTracker, create_memory
from fedward.guard.origin import OriginCheck
from fedward.guard.review import Aggregate, ReviewState, Weights, validate_id, validate_replies
from fedward.guard.spool import Spool
from fedward.guard.states import digest
from fedward.guard.transaction import atomic
from fedward.guard.validation import ReplyValidator, ValidatedReply
from fedward.guard.weights import cap_weights, parse_weight
from fedward.inference.inputs import Inputs
from fedward.inference.keys import KeyIndex
from fedward.inference.layout import Layout
from fedward.inference.runner import Forward
from fedward.recovery.description import describe_model
from fedward.recovery.gain import estimate_gain
from fedward.recovery.history import DEFAULT_HISTORY_LIMIT, Entry, HistoryWriter
from fedward.recovery.removal import Removal
from fedward.tasks import TaskChoice

Aggregator = Callable[[Mapping[ClientId, State], Weights], State]
ReplyFormat = Literal["state", "delta"]


@dataclass(frozen=True)
class _Arrival:
    reply: ValidatedReply
    weight: Any
    scores: dict[ClientId, Any] = field(default_factory=dict)  # has the client if it was scored on arrival


class Guard(BaseGuard):
    """Reviews client updates (replies), and averages those that it accepts.

    A round is `sent = guard.broadcast(model.state_dict())`, then `review = guard.review(replies)`.
    The guard never changes the model, the caller's tensors or the global random state.

    Args:
        model: The module to guard. Tensors that are not broadcast are read from it.
        probes: About 128 unlabelled inputs, as the model takes them: a tensor, a tuple or a dict.
        input_shape: The shape of one input, if there are no probes.
        input_range: The minimum and maximum input value. By default those of the probes, or (0, 1).
        defence: A name, a `Defence` object, or a list of them to chain.
        task: "classification", "causal-lm", "segmentation", "token-classification", "regression", "embedding", or a
            subclass of `Task` or its `module:object`. By default it is inferred from the model and its output.
        forward: `forward(model, batch) -> output`, for a model that is called in another way.
        reply_format: "state" if replies are whole states; "delta" if each is the trained state minus the broadcast.
        server_rate: The server learning rate: the step towards the average of the accepted replies.
        weight_cap: The maximum weight of a reply, as a multiple of the median reported weight.
        observe_only: Give verdicts, but drop only invalid replies.
        eviction: "approve" holds each eviction in `pending` until the operator decides.
        log: A JSON Lines file to which each verdict is appended.
        history_directory: Keeps each round's model and aggregated replies, for `evict`, `trace_inputs` and
            `repair_model`. It also holds the probes.
        history_limit: The most bytes that the history may take. The oldest rounds are deleted.
        seed: Makes the guard reproducible. By default it is random, so that no client can know it.
        executor: Scores replies in parallel.
    """

    _type_name = "Guard"

    def __init__(
        self,
        model: nn.Module,
        *,
        probes: Any = None,
        input_shape: Sequence[int] | None = None,
        input_range: tuple[float, float] | None = None,
        defence: DefenceChoice = DEFAULT_DEFENCE,
        task: TaskChoice = None,
        forward: Forward | None = None,
        reply_format: ReplyFormat = "state",
        server_rate: float = 1.0,
        weight_cap: float = 3.0,
        observe_only: bool = False,
        eviction: Eviction = "automatic",
        log: str | Path | None = None,
        history_directory: str | Path | None = None,
        history_limit: float = DEFAULT_HISTORY_LIMIT,
        seed: int | None = None,
        executor: Executor | None = None,
    ) -> None:
        if reply_format not in ("state", "delta"):
            raise FedwardError(f"reply_format must be 'state' or 'delta', got {reply_format!r}")
        if not (_is_finite_number(server_rate) and server_rate > 0):
            raise FedwardError(f"server_rate must be above 0, got {server_rate!r}")
        if not (_is_finite_number(weight_cap) and weight_cap >= 1):
            raise FedwardError(f"weight_cap must be a finite number of at least 1, got {weight_cap!r}")
        if not (_is_finite_number(history_limit) and history_limit >= 1):
            raise FedwardError(f"history_limit must be a finite, positive number of bytes, got {history_limit!r}")
        super().__init__(
            model,
            resolve_defences(defence, DEFENCES),
            partial(Inputs.describe, probes, None, input_shape, input_range),
            task=task,
            forward=forward,
            seed=seed,
            observe_only=observe_only,
            eviction=eviction,
            log=log,
            executor=executor,
        )
        self._rate = server_rate
        self._weight_cap = weight_cap
        self._reply_format = reply_format
        self._validator: ReplyValidator | None = None  # of the broadcast that awaits its review
        self._influence = create_memory()
        self._has_store = any(defence.keeps_contributions for defence in self._defences)
        self._history = None if history_directory is None else HistoryWriter(history_directory, int(history_limit))
        self._described_keys: dict[str, str] = {}
        self._has_optimiser = False  # whether the current review has `aggregate=`

    @atomic
    def evict(self, client: ClientId) -> Removal:
        """Reject all of a client's replies from now on, and remove its earlier ones in the next review.

        Returns:
            How much can be removed. If that is not all, its `message` is also issued as a warning.
        """
        super().evict(client)
        removal = self._track_influence().plan_removal(validate_id(client))
        if not removal.is_complete:
            warnings.warn(removal.message, stacklevel=3)
        elif removal.first_round is None:
            for other in (each for each in self._influence["first rounds"] if str(each) == str(client)):
                warnings.warn(f"{removal.message}, but holds replies of {other!r}, which is another id", stacklevel=3)
        return removal

    @atomic
    def broadcast(self, state: State) -> dict[str, Tensor]:
        """Start a round, and return the state to send to the clients.

        Args:
            state: The global model's state dict, or the part of it that clients train.
        """
        with self._isolate("broadcast"):
            layout = Layout.from_state(self._runner.model, state)
            prepared = self._prepare_broadcast(layout)
            reference = {name: prepared[name].to(like) for name, like in layout.to_internal(layout.template).items()}
            self._open_round(layout, reference)
            return layout.to_external(reference)

    @atomic
    def review(
        self,
        replies: Mapping[Any, Any],
        *,
        weights: Mapping[Any, Any] | None = None,
        aggregate: Aggregator | None = None,
    ) -> Review:
        """End the round: judge each reply, and aggregate the accepted ones. No reply is copied or written to disk.

        Args:
            replies: Each client's state dict, or list of arrays in the broadcast's order, by its id (a str or an int).
            weights: Each client's reported weight, such as its number of examples.
            aggregate: A server optimiser. It receives the accepted replies and their shares, and returns the new
                state, which the defence may then repair. It replaces `server_rate`.
        """
        validator = self._get_validator()
        replies = validate_replies(replies, validator.layout)
        if weights is not None and not (isinstance(weights, Mapping) and _has_common_ids(weights, replies)):
            raise FedwardError("pass weights as a dict with the same ids as the replies")
        round_review = RoundReview(self, validator, None)
        for client, reply in replies.items():
            weight = None if weights is None else parse_weight(weights.get(client)) or math.nan
            round_review.add_reply(client, reply, weight=weight)
        return round_review.finish(aggregate=aggregate)

    def start_review(self, *, spool_directory: str | Path | None = None) -> "RoundReview":
        """Start a review that takes replies one at a time, in memory that does not grow with their number.

        Args:
            spool_directory: The directory of the temporary file that holds the replies. By default, the system's.
        """
        return RoundReview(self, self._get_validator(), Spool(spool_directory))

    def _open_round(self, layout: Layout, reference: State) -> None:
        # "none" is the undefended control of experiments, so it must average whatever model an attacker sends.
        deltas, format_only = self._reply_format == "delta", self.defence == "none"
        origin = OriginCheck(
            layout,
            reference,
            self._runner.written_keys,
            deltas=deltas,
            format_only=format_only,
            round_number=self._round + 1,
        )
        self._validator = ReplyValidator(layout, reference, self._runner, self._inputs, origin)
        if self._history and self._described_keys != layout.internal_keys:
            describe_model(self._history, self._make_round(0, self._round + 1, layout, reference))
            self._described_keys = layout.internal_keys

    def _get_validator(self) -> ReplyValidator:
        if self._validator is None:
            raise FedwardError("call guard.broadcast(model.state_dict()) before each guard.review or start_review")
        return self._validator

    def _receive_reply(self, client: ClientId, state: Any, weight: Any, spool: Spool | None) -> _Arrival:
        validator = self._get_validator()
        with self._isolate("review"):
            reply = validator.validate_reply(state, needs_digest=bool(self._log), store=spool.store if spool else None)
            if spool is None or reply.error or client in self._evicted or not self._defences[0].scores_on_arrival:
                return _Arrival(reply, weight)
            return _Arrival(reply, weight, self._score_on_arrival(validator, client, reply.state))

    @atomic
    def _score_on_arrival(self, validator: ReplyValidator, client: ClientId, state: State) -> dict[ClientId, Any]:
        round = self._make_round(0, self._round + 1, validator.layout, validator.reference, replies={client: state})
        return self._score_replies(self._defences[0], round)

    @atomic
    def _finish_review(self, arrivals: Mapping[ClientId, _Arrival], aggregate: Aggregator | None) -> Review:
        validator = self._get_validator()
        with self._isolate("review"):
            replies = {client: arrival.reply for client, arrival in arrivals.items()}
            review = ReviewState.from_replies(validator, replies, [c for c in replies if c not in self._evicted])
            review.reject_evicted(self._evicted)
            weights = _validate_weights(review, {client: arrival.weight for client, arrival in arrivals.items()})
            self._has_optimiser = aggregate is not None
            result = self._complete_review(
                review,
                self._round + 1,
                known_scores={0: {c: score for arrival in arrivals.values() for c, score in arrival.scores.items()}},
                compute_weights=lambda clients: cap_weights({c: weights[c] for c in clients}, self._weight_cap),
                combine=partial(self._combine_replies, validator.layout, validator.reference, aggregate),
            )
        self._validator = None
        return result

    def _track_influence(self, entry: Entry | None = None) -> InfluenceTracker:
        obstacle = None
        if self._observe_only:
            obstacle = "with observe_only=True the guard never changes it (load its state into an enforcing guard)"
        elif self._inputs.sample() is None:
            obstacle = "the guard has no probes= or input_shape="
        return InfluenceTracker(self._influence, self._history, self._has_store, obstacle, entry)

    def _finish_round(self, stages: list[tuple[Defence, Round]], aggregate: Aggregate) -> Aggregate:
        layout, reference = self._get_validator().layout, self._get_validator().reference
        round = replace(self._make_round(0, self._round + 1, layout, reference), memory={}, cache={})
        entry = Entry(round=round.number, start=_hash_tensors(layout.template)) if self._history else None
        tracker, gain = self._track_influence(entry), self._rate
        if self._has_optimiser and aggregate.shares and (self._has_store or self._history):
            gain = estimate_gain(round, aggregate.replies, aggregate.shares, aggregate.state, self._influence)
        if stages:
            suspects = [client for defence, each in stages for client in defence.select_removals(each)]
            aggregate, removed = tracker.remove_clients(round, aggregate, suspects)
            stages = [(defence, replace(each, removed=removed)) for defence, each in stages]
            aggregate = super()._finish_round(stages, aggregate)
        tracker.add_round(round, aggregate, gain, self._evicted.keys() | self._pending.keys())
        if self._history:
            model = {k: v for k, v in layout.to_external(aggregate.state).items() if _is_serializable(v)}
            tracker.write_round(round, aggregate, model, _hash_tensors(model))
        return aggregate

    def _combine_replies(
        self,
        layout: Layout,
        reference: State,
        aggregate: Aggregator | None,
        accepted: Mapping[ClientId, State],
        weights: Weights,
        combined: State | None,
    ) -> tuple[State, dict[ClientId, float]]:
        total = math.fsum(weights.values())
        shares = {client: weight / total for client, weight in weights.items()}
        if aggregate is not None:
            if combined is not None:
                raise FedwardError(f"{self.defence} has its own aggregation rule; leave out aggregate=")
            state = aggregate({c: layout.to_external_view(reply) for c, reply in accepted.items()}, dict(shares))
            for key in layout.internal_keys:
                tensor = state.get(key) if isinstance(state, Mapping) else None
                if not isinstance(tensor, Tensor) or tensor.shape != layout.template[key].shape:
                    raise FedwardError(f"aggregate= must return a state like the one broadcast, but {key!r} is not")
            return {name: state[key].detach().to(reference[name]) for key, name in layout.internal_keys.items()}, shares
        if combined is None:
            combined = average_states(list(accepted.values()), [weights[client] for client in accepted])
        if self._rate == 1:
            return combined, shares
        # Extrapolating a buffer could make a variance negative.
        return scale_update(combined, reference, self._rate, layout.parameters if self._rate > 1 else reference), shares

    def _export_state(self) -> dict[str, Any]:
        broadcast = None
        if self._validator is not None:
            # Extra state may be any object, which only pickle could store. It is read from the model on loading.
            template = {k: v if _is_serializable(v) else None for k, v in self._validator.layout.template.items()}
            broadcast = [template, self._validator.reference]
        return {**super()._export_state(), "broadcast": broadcast, "influence": self._influence}

    def _import_state(self, saved: dict[str, Any]) -> None:
        if "influence" not in saved:  # format 2 and lower: any client may have replied in any round
            ledger = {c: entry for memory in saved["memory"] for c, entry in memory.pop("ledger", {}).items()}
            saved["influence"] = create_memory(min(saved["round"], 1) or None, ledger, saved["evicted"])
        super()._import_state(saved)
        self._influence = saved["influence"]
        self._validator = None
        if saved["broadcast"]:
            template, reference = saved["broadcast"]
            own = self._runner.model.state_dict()
            index = KeyIndex(own)
            template = {
                key: own.get(index.find(key) or key) if value is None else value for key, value in template.items()
            }
            self._open_round(Layout.from_state(self._runner.model, template), reference)


class RoundReview:
    """A review that takes replies as they arrive. `Guard.start_review` returns one.

    A call that raises changes nothing and can be retried. The temporary file is deleted when the resulting `Review`
    is released; without one, on `close`, at the end of a `with` block, or when this object is released.
    """

    def __init__(self, guard: Guard, validator: ReplyValidator, spool: Spool | None) -> None:
        self._guard, self._spool = guard, spool
        self._validator: ReplyValidator | None = validator
        self._arrivals: dict[ClientId, _Arrival] = {}

    def add_reply(self, client: ClientId, state: Any, *, weight: Any = None) -> None:
        """Check a reply and write it to disk. The caller may then release or overwrite `state`.

        Args:
            client: The sender's id, a str or an int. Each id can reply once.
            state: A state dict, or a list of arrays in the broadcast's order. An invalid one is rejected by `finish`.
            weight: The client's reported weight, such as its number of examples. Give it for every reply or for none.
        """
        self._check_open()
        if (client := validate_id(client)) in self._arrivals:
            raise FedwardError(f"{client!r} has already replied in this round")
        weight = None if weight is None else parse_weight(weight) or math.nan
        self._arrivals[client] = self._guard._receive_reply(client, state, weight, self._spool)

    def finish(self, *, aggregate: Aggregator | None = None) -> Review:
        """End the round, with the same result as `Guard.review` gives for these replies.

        Args:
            aggregate: A server optimiser, as for `Guard.review`.
        """
        self._check_open()
        review = self._guard._finish_review(self._arrivals, aggregate)
        self.close()
        return review

    def close(self) -> None:
        """Discard the replies. If `finish` was not called, the guard's round stays open for another review."""
        self._validator, self._spool, self._arrivals = None, None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._validator is None or self._validator is not self._guard._validator:
            raise FedwardError("this review is finished, closed or of an earlier broadcast; call guard.start_review()")


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _is_serializable(value: Any) -> bool:
    return is_plain_tensor(value) and not value.is_complex()


def _hash_tensors(state: Mapping[str, Any]) -> str:
    """Hash the floating-point tensors, which are all that a round changes."""
    return digest({k: v for k, v in state.items() if _is_serializable(v) and v.is_floating_point()}) or ""


def _has_common_ids(weights: Mapping[Any, Any], replies: Mapping[ClientId, Any]) -> bool:
    """Return False only if the ids cannot match. A caller has no weight to give for a reply without tensors."""
    return any(client in weights for client in replies) or not any(
        isinstance(reply, Mapping | list | tuple) and reply for reply in replies.values()
    )


def _validate_weights(review: ReviewState, reported: Mapping[ClientId, float | None]) -> dict[ClientId, float]:
    """Return each valid reply's weight, and invalidate the replies that have no positive one."""
    if all(reported[client] is None for client in review.valid_replies):
        return dict.fromkeys(review.valid_replies, 1.0)
    weights = {client: weight for client in review.valid_replies if (weight := parse_weight(reported[client]))}
    for client in review.valid_replies.keys() - weights.keys():
        review.invalidate_reply(client, f"the weight of {client!r} is not a positive number")
    return weights
