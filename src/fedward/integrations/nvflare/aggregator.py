"""The aggregator that puts a guard into NVFlare's FedAvg workflow."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from pathlib import Path

from nvflare.apis.fl_constant import FLMetaKey
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
from nvflare.app_common.app_constant import AppConstants
from torch import nn

# Import only from packages here. NVFlare's export copies this file into the job and then, recursively, each module
# that an import statement names, which would reach most of torch.
from fedward import FedwardError, Guard, RoundReview
from fedward.data import probes as probe_files
from fedward.defences import DEFAULT_DEFENCE
from fedward.guard import weights
from fedward.integrations import metrics, session
from fedward.integrations.nvflare import params
from fedward.recovery import history

_logger = logging.getLogger(__name__)


@dataclass(eq=False)
class GuardedAggregator(ModelAggregator):
    """Reviews each site's update, and averages the accepted ones. Clients need no change.

    NVFlare writes these arguments into the job's JSON configuration, which clients can read, and constructs the
    aggregator again on the server. So probes are a path, and the guard's secret seed is never an argument.

    Args:
        model: The module that the parameters belong to. By default, the model of the job's persistor.
        probes: An `.npz` or `.npy` file on the server, with about 128 unlabelled inputs under `x`. For a model
            with several inputs, under `x.0`, `x.1` and so on, or under `x.NAME` for each keyword argument.
        input_shape: The shape of one input, if there are no probes.
        input_range: As for `fedward.Guard`.
        defence: A defence's name, names joined by `+`, or `module:object`.
        task: A task's name or `module:object`. By default it is inferred from the model and its output.
        state_file: A path on the server. The guard is saved there after each round, and restored if the file exists.
        log: The verdict log's path on the server. By default, `verdicts.jsonl` in the job's run directory.
        history_directory: A path on the server. As for `fedward.Guard`.
        history_limit: As for `fedward.Guard`.
        server_rate: As for `fedward.Guard`.
        weight_cap: As for `fedward.Guard`.
        observe_only: As for `fedward.Guard`.
        device: The device on which the guard runs the model.
    """

    model: nn.Module | None = None
    _: KW_ONLY
    probes: str | Path | None = None
    input_shape: Sequence[int] | None = None
    input_range: tuple[float, float] | None = None
    defence: str = DEFAULT_DEFENCE
    task: str | None = None
    state_file: str | Path | None = None
    log: str | Path | None = None
    history_directory: str | Path | None = None
    history_limit: float = history.DEFAULT_HISTORY_LIMIT
    server_rate: float = 1.0
    weight_cap: float = 3.0
    observe_only: bool = False
    device: str = "cpu"

    def __post_init__(self) -> None:
        super().__init__()
        for name in ("probes", "state_file", "log", "history_directory"):
            if not isinstance(path := getattr(self, name), str | os.PathLike | None):
                raise FedwardError(f"{name} must be a path on the server, not a {type(path).__name__}")
            # The server's process has another working directory.
            setattr(self, name, path and str(Path(path).expanduser().absolute()))
        if not isinstance(self.defence, str):
            raise FedwardError(f"defence must be a name or 'module:object', which JSON can hold; got {self.defence!r}")
        if not isinstance(self.task, str | None):
            raise FedwardError(f"task must be a name or 'module:object', which JSON can hold; got {self.task!r}")
        self.input_shape = self.input_shape and tuple(self.input_shape)  # NVFlare cannot serialise a torch.Size
        self._session: session.GuardSession | None = None
        self._round_review: RoundReview | None = None

    def reset_stats(self) -> None:
        """Start a round. FedAvg calls this just before it sends the global model."""
        if self.fl_ctx is None or not (global_model := self.fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)):
            raise FedwardError("the job has no global model to guard; give FedAvg a persistor, as FedAvgRecipe does")
        self._session = self._session or self._start_session()
        guard, self._params = self._session.guard, global_model[ModelLearnableKey.WEIGHTS]
        broadcast = guard.broadcast(params.decode_params(self._params))
        self._decoder = params.ReplyDecoder(self._guarded_model, broadcast, guard.round + 1)
        self._round_review = guard.start_review()
        self._metrics: dict[str | int, dict[str, Real]] = {}
        # FedAvg sends this same dict, so the clients receive a defence's changes to the broadcast.
        self._params.update(params.encode_params(broadcast, self._params))

    def accept_model(self, model: FLModel) -> None:
        """Check one FULL or DIFF reply, and write it to disk until the round ends."""
        round_review, site = self._get_round_review(), model.meta["client_name"]
        weight = weights.parse_weight(model.meta.get(FLMetaKey.NUM_STEPS_CURRENT_ROUND)) or 1.0  # as in FedAvg
        round_review.add_reply(site, self._decoder.decode_reply(model), weight=weight)
        reported = model.metrics if isinstance(model.metrics, Mapping) else {}
        self._metrics[site] = {key: value for key, value in reported.items() if isinstance(value, Real)}

    def aggregate_model(self) -> FLModel:
        """End the round, and return the new global model with the mean metrics of the accepted replies."""
        round_review = self._get_round_review()
        assert self._session is not None
        review = self._session.finish_review(round_review)
        self._round_review = None
        self._session.log_review(review, "site")
        means = metrics.average_metrics([self._metrics[site] for site in review.weights], [*review.weights.values()])
        return FLModel(ParamsType.FULL, params.encode_params(review.state, self._params), metrics=means or None)

    def _get_round_review(self) -> RoundReview:
        if self._round_review is None:
            raise FedwardError("no round is open; use the FedAvg workflow, which calls reset_stats before each round")
        return self._round_review

    def _start_session(self) -> session.GuardSession:
        engine, model = self.fl_ctx.get_engine(), self.model
        if model is None:
            model = getattr(engine.get_component(AppConstants.DEFAULT_PERSISTOR_ID), "model", None)
        if not isinstance(model, nn.Module):
            raise FedwardError("the job's persistor has no torch.nn.Module; pass model= to GuardedAggregator")
        self._guarded_model = copy.deepcopy(model).to(self.device)
        guard = Guard(
            self._guarded_model,
            probes=None if self.probes is None else probe_files.read_probe_arrays(self.probes),
            input_shape=self.input_shape,
            input_range=self.input_range,
            defence=self.defence,
            task=self.task,
            history_directory=self.history_directory,
            history_limit=self.history_limit,
            server_rate=self.server_rate,
            weight_cap=self.weight_cap,
            observe_only=self.observe_only,
            log=self.log or Path(engine.get_workspace().get_run_dir(self.fl_ctx.get_job_id()), "verdicts.jsonl"),
        )
        return session.GuardSession(guard, self.state_file, _logger, self.observe_only)
