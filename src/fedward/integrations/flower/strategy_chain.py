"""Adjusts each of Flower's strategies, so that it does not undo the guard's clipping and repair."""

import statistics
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.fedopt import FedOpt

from fedward.core.errors import FedwardError
from fedward.core.records import ClientId, State
from fedward.core.state_dicts import compute_distance
from fedward.defences.base import Defence
from fedward.guard.weights import parse_weight

_SERVER_DP_TYPES = (
    flower.DifferentialPrivacyServerSideAdaptiveClipping,
    flower.DifferentialPrivacyServerSideFixedClipping,
)
_DP_TYPES = (
    *_SERVER_DP_TYPES,
    flower.DifferentialPrivacyClientSideAdaptiveClipping,
    flower.DifferentialPrivacyClientSideFixedClipping,
)
_UNWEIGHTED_TYPES = (flower.Bulyan, flower.FedMedian, flower.FedTrimmedAvg, flower.Krum, flower.QFedAvg)
_MIN_UPDATE_NORM = 1e-15  # a smaller norm may underflow when squared
_MAX_CONTRIBUTORS = 2**16  # the most recent ones; older contributions to momentum have decayed


class StrategyChain:
    """The wrapped strategy, and the strategies that it wraps in turn, outermost first."""

    def __init__(self, strategy: Any, defences: Sequence[Defence], waive_privacy_guarantee: bool) -> None:
        if not isinstance(strategy, flower.Strategy):
            raise FedwardError(
                f"pass a strategy from flwr.serverapp.strategy, such as FedAvg(); got {strategy!r:.100}. "
                "Those of the older flwr.server.strategy cannot be guarded"
            )
        self.layers: list[Any] = [strategy]
        while isinstance(inner := getattr(self.layers[-1], "strategy", None), flower.Strategy):
            self.layers.append(inner)
        self.weight_key: str = getattr(self.layers[-1], "weighted_by_key", "num-examples")
        self.defence_aggregates = any(type(defence).aggregate is not Defence.aggregate for defence in defences)
        self._contributors: list[ClientId] = []
        if conflict := next(self._find_conflicts(defences, waive_privacy_guarantee), None):
            raise FedwardError(f"{type(strategy).__name__} cannot be guarded: {conflict}")

    def _find_conflicts(self, defences: Sequence[Defence], waive_privacy_guarantee: bool) -> Iterator[str]:
        if self._select_layers(flower.FedXgbBagging, flower.FedXgbCyclic):
            yield "it trains trees, and a guard inspects a PyTorch model"
        for layer in self._select_layers(*_DP_TYPES):
            cause = "a guard decides and repairs from single replies, without noise"
            if getattr(layer, "accountant", None) is not None:
                yield f"{cause}, so its accountant would report too small an epsilon; omit the accountant"
            if not waive_privacy_guarantee:
                yield (
                    f"{cause}, which voids the guarantee of differential privacy; "
                    "pass waive_privacy_guarantee=True to keep the clipping and the noise without it"
                )
        if self.defence_aggregates and type(self.layers[0]).aggregate_train is not flower.FedAvg.aggregate_train:
            yield "both it and the defence have their own aggregation rule; use FedAvg or FedProx, or another defence"
        if self._select_layers(*_UNWEIGHTED_TYPES) and any(defence.name == "foolsgold" for defence in defences):
            yield "it ignores weights, on which foolsgold relies; use another strategy or defence"

    def set_current_arrays(self, broadcast: ArrayRecord) -> None:
        """FedAvgM steps from its own copy of the model, which lacks the defence's changes."""
        for layer in self._select_layers(flower.FedAvgM):
            layer.current_arrays = broadcast

    def track_contributors(self, nodes: Collection[ClientId], evicted: Collection[ClientId]) -> None:
        """Clear momentum once one of its contributors is evicted, or it would restore what a repair removed."""
        if any(node in evicted for node in self._contributors):
            self._contributors = []
            for layer in self._select_layers(flower.FedAvgM):
                layer.momentum_vector = None
            for layer in self._select_layers(FedOpt):
                layer.m_t = None  # second moments only scale the step, and stay
        self._contributors = [*(node for node in self._contributors if node not in nodes), *nodes][-_MAX_CONTRIBUTORS:]

    def find_missing_metric(self, metrics: MetricRecord) -> str | None:
        """Describe a metric other than the weight that the strategy needs and `metrics` lacks."""
        for layer in self._select_layers(flower.QFedAvg):
            if (loss := metrics.get(layer.train_loss_key)) != 0 and parse_weight(loss) is None:
                return f"a loss of 0 or more under {layer.train_loss_key!r}"
        needs_norm_bit = self._select_layers(flower.DifferentialPrivacyClientSideAdaptiveClipping)
        return "a 0 or 1 under 'norm_bit'" if needs_norm_bit and metrics.get("norm_bit") not in (0, 1) else None

    def can_aggregate(self, reply: State, broadcast: State) -> bool:
        """Flower's server-side clipping divides by an update's L2 norm, so a norm of zero would end the run."""
        is_clipping = self._select_layers(*_SERVER_DP_TYPES)
        return not is_clipping or compute_distance(reply, broadcast, broadcast) >= _MIN_UPDATE_NORM

    def clamp_losses(self, records: Sequence[dict[str, Any]], weight_cap: float) -> None:
        """QFedAvg weighs a reply by a power of its reported loss, and stalls on a loss near zero."""
        for layer in self._select_layers(flower.QFedAvg):
            key, max_ratio = layer.train_loss_key, weight_cap ** (1 / max(1, layer.q))
            median = statistics.median_low([record[key] for record in records if record[key]] or [0])
            for record in records:
                record[key] = min(max(record[key], median / max_ratio), median * max_ratio)

    @contextmanager
    def scale_noise(self, reply_count: int) -> Iterator[None]:
        """Calibrate privacy noise to `reply_count` replies, each of which has a larger share of the average."""
        counts = [(layer, layer.num_sampled_clients) for layer in self._select_layers(*_DP_TYPES)]
        for layer, count in counts:
            layer.num_sampled_clients = min(count, reply_count)
        try:
            yield
        finally:
            for layer, count in counts:
                layer.num_sampled_clients = count

    @contextmanager
    def restore_on_error(self) -> Iterator[None]:
        """Roll back the strategies' attributes, such as momentum. Flower's own rebind them, and mutate none."""
        snapshots = [(owner, dict(vars(owner))) for owner in (self, *self.layers)]
        try:
            yield
        except BaseException:
            for owner, attributes in snapshots:
                owner.__dict__ = attributes
            raise

    def _select_layers(self, *types: type) -> list[Any]:
        return [layer for layer in self.layers if isinstance(layer, types)]
