"""The Flower strategy that puts a guard between the clients and another strategy."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.exception import AggregationError, InconsistentMessageReplies
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import nn

from fedward.core.errors import FedwardError
from fedward.core.records import ClientId, State, Verdict
from fedward.defences import DEFAULT_DEFENCE, DEFENCES
from fedward.guard.chain import DefenceChoice, resolve_defences
from fedward.guard.server import Guard
from fedward.guard.transaction import atomic
from fedward.guard.weights import cap_weights, parse_weight
from fedward.integrations.flower.arrays import ArrayCodec
from fedward.integrations.flower.messages import get_metrics, iterate_replies, rebuild_messages, replace_records
from fedward.integrations.flower.metrics import rescale_shares, summarise_verdicts
from fedward.integrations.flower.strategy_chain import StrategyChain
from fedward.integrations.metrics import align_metrics
from fedward.integrations.session import GuardSession, MalformedReply

_logger = logging.getLogger("flwr")


class GuardedStrategy(Strategy):
    """Reviews each client update before `strategy` receives it. Clients need no change.

    Args:
        strategy: One from `flwr.serverapp.strategy`, or your own. It receives only the accepted replies, clipped
            and with capped weights, and the defence may repair its result.
        model: The module that the arrays belong to. It is never changed.
        state_file: Where the guard is saved after each round, and restored from if the file exists.
        waive_privacy_guarantee: Allow Flower's differential privacy wrappers, whose guarantee a guard voids.
        defence: As for `fedward.Guard`.
        weight_cap: As for `fedward.Guard`.
        observe_only: As for `fedward.Guard`.
        **options: Other arguments of `fedward.Guard`. Pass `probes` or `input_shape`.

    Attributes:
        guard: The `Guard`, for `evict`, `readmit` and `pending`. Its ids are node ids.
        verdicts: The last round's verdicts, by node id.
    """

    def __init__(
        self,
        strategy: Strategy,
        model: nn.Module,
        *,
        state_file: str | Path | None = None,
        waive_privacy_guarantee: bool = False,
        defence: DefenceChoice = DEFAULT_DEFENCE,
        weight_cap: float = 3.0,
        observe_only: bool = False,
        **options: Any,
    ) -> None:
        defences = resolve_defences(defence, DEFENCES)
        self._chain = StrategyChain(strategy, defences, waive_privacy_guarantee)
        if any(isinstance(layer, GuardedStrategy) for layer in self._chain.layers):
            raise FedwardError("this strategy is guarded already; chain defences with defence='a+b'")
        if options.get("server_rate", 1) != 1:
            raise FedwardError("the strategy takes the step, not the guard; use FedAvgM(server_learning_rate=...)")
        self.strategy = strategy
        self.guard = Guard(model, defence=defences, weight_cap=weight_cap, observe_only=observe_only, **options)
        self.verdicts: dict[ClientId, Verdict] = {}
        self._model, self._weight_cap, self._observe_only = model, weight_cap, observe_only
        self._session = GuardSession(self.guard, state_file, _logger, observe_only)
        self._open_round: tuple[ArrayCodec, State, State] | None = None  # with the global state and the broadcast

    def summary(self) -> None:
        """Log the defence, then the wrapped strategy's summary."""
        mode = ", observing only" if self._observe_only else ""
        _logger.info("\t├──> Fedward guards %s with %s%s", type(self.strategy).__name__, self.guard.defence, mode)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Start the guard's round, and return the wrapped strategy's messages for the guard's broadcast."""

        @atomic
        def start_round(guard: Guard) -> list[Message]:
            codec = ArrayCodec(self._model, arrays)
            broadcast = guard.broadcast(global_state := codec.decode_state(arrays))
            self._chain.set_current_arrays(record := codec.encode_state(broadcast))
            expected = [dict(record)]
            messages = list(self.strategy.configure_train(server_round, record, config, grid))
            if len({message.metadata.dst_node_id for message in messages}) < len(messages) or any(
                list(map(dict, message.content.array_records.values())) != expected for message in messages
            ):
                raise FedwardError(
                    f"{type(self.strategy).__name__} cannot be guarded: it must send each node one message, "
                    "whose only ArrayRecord is the one that it was given"
                )
            self._open_round = codec, global_state, broadcast
            return messages

        with self._chain.restore_on_error():
            return start_round(self.guard)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        """Review `replies` one at a time, and aggregate the accepted ones. A call that raises can be retried."""
        if self._open_round is None:
            raise FedwardError("call configure_train before each aggregate_train")
        codec, global_state, broadcast = self._open_round
        messages: dict[ClientId, Message] = {}
        errors: list[Message] = []
        result: ArrayRecord | None = None
        metrics: MetricRecord | None = None

        def aggregate(accepted: Mapping[ClientId, State], shares: Mapping[ClientId, float]) -> State:
            nonlocal result, metrics
            if shares := {n: share for n, share in shares.items() if self._chain.can_aggregate(accepted[n], broadcast)}:
                records = self._align_metrics({node: messages[node] for node in shares}, shares)
                self._chain.clamp_losses(records, self._weight_cap)
                self._chain.track_contributors(shares, () if self._observe_only else self.guard.evicted)
                arrays = [codec.encode_reply(accepted[node], broadcast) for node in shares]
                rebuilt = rebuild_messages([messages[node] for node in shares], records, arrays)
                result, metrics = self._run_strategy(server_round, rebuilt)
            return _restore_negative_variances(codec.decode_state(result), global_state) if result else global_state

        with self._chain.restore_on_error(), self.guard.start_review() as round_review:
            for node, message in iterate_replies(replies, errors):
                round_review.add_reply(node, self._decode_reply(message, codec), weight=self._get_weight(message))
                names = {name: ArrayRecord() for name in message.content.array_records}  # the arrays are on disk now
                messages[node] = replace_records(message, {**names, **message.content.metric_records})
            defence_aggregates = self._chain.defence_aggregates and not self._observe_only
            review = self._session.finish_review(round_review, None if defence_aggregates else aggregate)
        self._open_round, self.verdicts = None, review.verdicts
        if defence_aggregates and review.replies:
            aggregate(review.replies, review.weights)  # only for the metrics
        self._session.log_review(review, "node")
        if not (result or review.note):
            _logger.warning("fedward: the model is unchanged: the strategy gave no result")
        guard_metrics = summarise_verdicts(review) | {
            "fedward-errors": len(errors),
            "fedward-evicted": len(self.guard.evicted),
            "fedward-updated": int(bool(result) and review.note is None),
        }
        return codec.encode_state(review.state), MetricRecord({**(metrics or {}), **guard_metrics})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Delegate to the wrapped strategy."""
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Aggregate the evaluations of the nodes that are neither rejected nor evicted, with capped weights."""
        excluded = {*self.guard.evicted, *(node for node, verdict in self.verdicts.items() if not verdict.accepted)}
        messages: dict[ClientId, Message] = {}
        for node, message in iterate_replies(replies, []):
            if len(message.content.metric_records) != 1 or parse_weight(self._get_weight(message)) is None:
                _logger.warning("fedward: skipped node %s's evaluation: it needs one MetricRecord and a weight", node)
            elif self._observe_only or node not in excluded:
                messages[node] = message
        if not messages:
            return self.strategy.aggregate_evaluate(server_round, [])
        shares = cap_weights({node: self._get_weight(message) for node, message in messages.items()}, self._weight_cap)
        rebuilt = rebuild_messages(list(messages.values()), self._align_metrics(messages, shares))
        return self.strategy.aggregate_evaluate(server_round, rebuilt)

    def _get_weight(self, message: Message) -> Any:
        """Return the reported weight. It is optional unless the strategy derives from FedAvg, and 0 is invalid."""
        return get_metrics(message).get(self._chain.weight_key, 0 if isinstance(self._chain.layers[-1], FedAvg) else 1)

    def _decode_reply(self, message: Message, codec: ArrayCodec) -> Mapping[str, Any]:
        arrays, metrics = message.content.array_records, message.content.metric_records
        if len(arrays) != 1 or len(metrics) > 1:
            return MalformedReply(f"has {len(arrays)} ArrayRecords and {len(metrics)} MetricRecords, not one of each")
        if missing_metric := self._chain.find_missing_metric(get_metrics(message)):
            return MalformedReply(f"lacks {missing_metric}")
        return codec.decode_reply(next(iter(arrays.values())))

    def _align_metrics(
        self, messages: Mapping[ClientId, Message], shares: Mapping[ClientId, float]
    ) -> list[dict[str, Any]]:
        """Return each message's metrics with identical keys, and a weight proportional to its share."""
        weights = rescale_shares(shares, {node: self._get_weight(message) for node, message in messages.items()})
        records = align_metrics([get_metrics(messages[node]) for node in shares], weights)
        return [record | {self._chain.weight_key: weight} for record, weight in zip(records, weights, strict=True)]

    def _run_strategy(
        self, server_round: int, accepted: Sequence[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        try:
            with self._chain.scale_noise(len(accepted)):
                return self.strategy.aggregate_train(server_round, accepted)
        except (AggregationError, InconsistentMessageReplies) as error:
            _logger.warning("fedward: %s could not aggregate: %s", type(self.strategy).__name__, error)
            return None, None


def _restore_negative_variances(state: State, previous: State) -> State:
    """Momentum, Adam and privacy noise can each make a BatchNorm variance negative. It then keeps its old value."""
    return {
        key: value.where(value >= 0, previous[key].to(value)) if key.endswith("running_var") else value
        for key, value in state.items()
    }
