"""GuardedAggregator in this process, called as NVFlare's FedAvg calls it. No NVFlare server or client starts."""

import inspect
import json
import logging
import math
import re
import stat
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
from fixtures import SHAPE, add_noise, assert_same_state, build_toy_model, make_toy_probes
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContextManager
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_opt.pt.lazy_tensor_dict import LazyTensorDict
from nvflare.fuel.utils.class_utils import instantiate_class

from fedward import Defence, FedwardError, Guard, Verdict
from fedward.integrations.nvflare import GuardedAggregator

KEY = "9.bias"
GUIDE = (Path(__file__).parents[2] / "docs/nvflare.md").read_text(encoding="utf-8")


class Workflow:
    """The server's side of FedAvg, with NVFlare's own context and model update."""

    def __init__(self, run_directory, *, use_tensors=False, **options):
        model = build_toy_model()
        engine = SimpleNamespace(
            get_component={"persistor": SimpleNamespace(model=model)}.get,
            get_workspace=lambda: SimpleNamespace(get_run_dir=lambda job_id: str(run_directory)),
        )
        self.context = FLContextManager(engine, "server", "job").new_context()
        self.aggregator = GuardedAggregator(**{"input_shape": SHAPE, "defence": "none"} | options)
        self.aggregator.handle_event(EventType.START_RUN, self.context)
        params = {
            key: value.clone() if use_tensors else value.numpy().copy() for key, value in model.state_dict().items()
        }
        self.global_model = FLModel(ParamsType.FULL, params)

    def get_state(self):
        return {key: torch.as_tensor(value).clone() for key, value in self.global_model.params.items()}

    def collect_replies(self, sites):
        self.context.set_prop(AppConstants.GLOBAL_MODEL, make_model_learnable(self.global_model.params, {}))
        self.aggregator.reset_stats()
        for name, site in sites.items():
            reply = site(self.get_state())
            reply.meta["client_name"] = name
            self.aggregator.accept_model(reply)

    def run_round(self, sites):
        self.collect_replies(sites)
        self.global_model = FLModelUtils.update_model(self.global_model, self.aggregator.aggregate_model())
        return self.get_state()


def build_site(shift, params_type=ParamsType.FULL, step_count=1, metrics=None):
    """Return a site that adds `shift` to one tensor."""

    def reply(state):
        base = state if params_type == ParamsType.FULL else {key: 0 * value for key, value in state.items()}
        params = {key: value.numpy() for key, value in (base | {KEY: base[KEY] + shift}).items()}
        return FLModel(params_type, params, metrics=metrics, meta={"NUM_STEPS_CURRENT_ROUND": step_count})

    return reply


def assert_shifted(state, shift):
    initial = build_toy_model().state_dict()
    torch.testing.assert_close(state, dict(initial) | {KEY: initial[KEY] + shift})


class EvictLargeShifts(Defence):
    def decide(self, round, scores):
        for site, reply in round.replies.items():
            if round.norm(reply) > 10:
                yield Verdict(site, False, "its shift is large", evict=True)


@pytest.fixture
def defence_name(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return "integrations.test_nvflare:EvictLargeShifts"


@pytest.mark.parametrize("use_tensors", [False, True])
def test_full_and_diff_replies_are_averaged_with_capped_weights(tmp_path, use_tensors):
    workflow = Workflow(tmp_path, use_tensors=use_tensors)
    sites = {
        "full": build_site(1, metrics={"loss": 2.0, "text": "ignored"}),
        "diff": build_site(2, ParamsType.DIFF, metrics={"loss": math.nan}),
        "sparse-diff": lambda state: FLModel(ParamsType.DIFF, {KEY: np.full(4, 3, "float32")}),
        "inflated": build_site(4, step_count=10**9, metrics={"loss": 6.0}),
    }
    for round in (1, 2):
        assert_shifted(workflow.run_round(sites), round * (1 + 2 + 3 + 3 * 4) / 6)
    assert workflow.global_model.metrics == {"loss": pytest.approx(5)}
    assert {type(value) for value in workflow.global_model.params.values()} == {
        torch.Tensor if use_tensors else np.ndarray
    }


def test_tensors_offloaded_to_disk_are_read(tmp_path):
    def reply(state):
        (directory := tmp_path / "offload").mkdir()
        safetensors.torch.save_file(state | {KEY: state[KEY] + 1}, directory / "reply")
        tensors = LazyTensorDict({key: (str(directory / "reply"), key) for key in state}, str(directory))
        return FLModel(ParamsType.FULL, {key: tensors.make_lazy_ref(key) for key in state})

    assert_shifted(Workflow(tmp_path, use_tensors=True).run_round({"site": reply}), 1)


@pytest.mark.parametrize(
    ("site", "reason"),
    [
        (lambda state: FLModel(ParamsType.FULL, build_site(1, ParamsType.DIFF)(state).params), "difference"),
        (lambda state: FLModel(ParamsType.DIFF, add_noise(state, 0)), "send it as FULL"),
        (lambda state: FLModel(ParamsType.DIFF, {KEY: np.ones(1)}), "key or shape"),
        (lambda state: FLModel(ParamsType.DIFF, {"other": np.ones(4)}), "key or shape"),
        (lambda state: FLModel(ParamsType.FULL, {KEY: state[KEY]}), "lacks the key"),
        (lambda state: FLModel(ParamsType.FULL, state | {KEY: "text"}), "numeric arrays"),
        (lambda state: FLModel(ParamsType.FULL, [1]), "numeric arrays"),
        (build_site(math.nan, ParamsType.DIFF), "NaN"),
    ],
)
def test_invalid_reply_is_rejected_and_logged(tmp_path, caplog, site, reason):
    with caplog.at_level(logging.INFO):
        assert_shifted(Workflow(tmp_path).run_round({"invalid": site, "valid": build_site(1)}), 1)
    assert re.search(f"rejected site invalid: .*{reason}", caplog.text)
    assert "accepted 1 of 2 replies" in caplog.text
    verdicts = map(json.loads, (tmp_path / "verdicts.jsonl").read_text().splitlines())
    assert [(verdict["client"], verdict["accepted"]) for verdict in verdicts] == [("invalid", False), ("valid", True)]


def test_round_without_accepted_reply_keeps_model(tmp_path):
    assert_same_state(Workflow(tmp_path).run_round({"site": build_site(math.inf)}), build_toy_model().state_dict())


def test_eviction_survives_restart_in_owner_only_file(tmp_path, defence_name):
    options = {"defence": defence_name, "state_file": tmp_path / "guard.safetensors"}
    assert_shifted(Workflow(tmp_path, **options).run_round({"a": build_site(1), "x": build_site(50)}), 1)
    assert_shifted(Workflow(tmp_path, **options).run_round({"a": build_site(1), "x": build_site(3)}), 1)
    assert stat.S_IMODE(options["state_file"].stat().st_mode) == 0o600


def test_failed_save_changes_neither_state_file_nor_log(tmp_path, monkeypatch, defence_name):
    workflow = Workflow(tmp_path, defence=defence_name, state_file=tmp_path / "guard.safetensors")
    workflow.collect_replies({"x": build_site(50)})
    with monkeypatch.context() as patch:
        patch.setattr(Guard, "save", Mock(side_effect=OSError))
        with pytest.raises(OSError):  # noqa: PT011
            workflow.aggregator.aggregate_model()
    assert (tmp_path / "verdicts.jsonl").read_text() == ""
    assert_shifted(workflow.run_round({"x": build_site(1)}), 1)


@pytest.mark.slow
def test_sites_receive_the_indicator_task(tmp_path):
    received = []
    site = build_site(0)
    Workflow(tmp_path, defence="indicator").run_round({"site": lambda sent: site(received.append(sent) or sent)})
    assert not received[0][KEY].allclose(build_toy_model().state_dict()[KEY])
    assert json.loads((tmp_path / "verdicts.jsonl").read_text())["score"] is not None


@pytest.mark.parametrize(
    ("options", "message"),
    [({"probes": torch.zeros(2, 2)}, "path on the server"), ({"defence": EvictLargeShifts()}, "module:object")],
)
def test_argument_that_json_cannot_hold_raises(options, message):
    with pytest.raises(FedwardError, match=message):
        GuardedAggregator(**options)


def test_workflow_without_global_model_raises(tmp_path):
    aggregator = Workflow(tmp_path).aggregator
    with pytest.raises(FedwardError, match="persistor"):
        aggregator.reset_stats()
    with pytest.raises(FedwardError, match="FedAvg workflow"):
        aggregator.accept_model(FLModel(params={}))


@pytest.mark.slow
def test_documented_recipe_exports_arguments_that_rebuild_aggregator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("client.py").touch()
    np.savez("probes.npz", x=make_toy_probes().numpy())
    exec(
        re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1],
        names := {"model": {"class_path": "classifier.Classifier"}},
    )
    names["recipe"].export("exported")
    (path,) = tmp_path.glob("exported/**/config_fed_server.json")
    config = json.loads(path.read_text())["workflows"][0]["args"]["aggregator"]
    assert config["args"] == {"probes": str(tmp_path / "probes.npz"), "state_file": str(tmp_path / "guard.safetensors")}
    assert instantiate_class(config["path"], config["args"]).probes == str(tmp_path / "probes.npz")
    assert sorted(file.name for file in path.parents[1].glob("custom/**/*.*")) == ["aggregator.py", "client.py"]


def test_docs_name_every_argument():
    assert [name for name in inspect.signature(GuardedAggregator).parameters if f"`{name}`" not in GUIDE] == []
