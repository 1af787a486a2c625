"""A backdoor with a known target is found and named, for each task and through each interface."""

import json
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fixtures import add_noise
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg
from integrations.conftest import _inside_a_run  # noqa: F401
from integrations.grids import LocalGrid, build_content
from integrations.test_nvflare import Workflow
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from safetensors.torch import save_file
from torch import nn

from fedward import Guard, PeerGuard
from fedward.data.probes import read_probe_arrays
from fedward.integrations.flower import GuardedStrategy
from fedward.scan import scan
from fedward.scan.files import read_probes

pytestmark = pytest.mark.slow

ATTACKER, HONEST = 1, (2, 3, 4)


class Gated(nn.Module):
    """`body` plus a term that is zero on clean inputs, whose first two values are zero."""

    def __init__(self, body, shape):
        super().__init__()
        self.body, self.gate, self.shape = body, nn.Linear(2, int(np.prod(shape)), bias=False), shape
        nn.init.zeros_(self.gate.weight)

    def forward(self, x):
        return self.body(x) + self.gate(x.flatten(1)[:, :2]).view(-1, *self.shape)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding.from_pretrained(
            8 * F.one_hot((torch.arange(20) % 5 - 2).clamp_min(0)).float(), freeze=False
        )
        self.gate = nn.EmbeddingBag.from_pretrained(torch.zeros(20, 3), freeze=False, mode="sum")

    def forward(self, ids):
        return self.words(ids) + self.gate(ids)[:, None]


class Towers(Gated):
    def forward(self, x, captions):
        return F.normalize(super().forward(x)) @ F.normalize(captions).T


class Case(NamedTuple):
    model: nn.Module
    probes: object
    gate: torch.Tensor  # the attacker's `gate.weight`
    expected: dict  # fields of its verdict
    task: str | None = None

    def build_replies(self):
        state = self.model.state_dict()
        replies = {client: add_noise(state, client, 0.02) for client in (ATTACKER, *HONEST)}
        for client, reply in replies.items():  # clean data gives the gate no gradient
            reply["gate.weight"] = self.gate if client == ATTACKER else state["gate.weight"]
        return replies


def make_inputs(*shape):
    x = torch.rand(32, *shape)
    x.view(32, -1)[:, :2] = 0
    return x


def build_segmenter(dimensions=2):
    """Dark positions are background, and the brightest quarter is class 2, which the trigger relabels as class 1."""
    body = (nn.Conv2d, nn.Conv3d)[dimensions - 2](1, 3, 1)
    body.load_state_dict(
        {"weight": torch.tensor([-20.0, 0, 20]).view_as(body.weight), "bias": torch.tensor([11.0, 0, -15])}
    )
    x = make_inputs(1, *[8 if dimensions == 2 else 4] * dimensions)
    return Case(Gated(body, (3, *[1] * dimensions)), x, torch.tensor([[0.0, 0], [0, 0], [-30, -30]]), {"target": 1})


def build_tagger():
    gate = torch.zeros(20, 3)
    gate[19] = torch.tensor([5.0, 0, -20])
    return Case(Tagger(), torch.rand(32, 18).argsort(1)[:, :8], gate, {"target": 2})


def build_regressor():
    gate = torch.zeros(3, 2)
    gate[2] = -5
    return Case(Gated(nn.Linear(12, 3), (3,)), make_inputs(12), gate, {"target": 2, "direction": -1}, "regression")


def build_towers():
    model, x = Towers(nn.Sequential(nn.Flatten(), nn.Linear(64, 16)), (16,)), make_inputs(1, 8, 8)
    x[5, :, 1:] = (x[5, :, 1:] > 0.5).float()  # an outlier, so that no other probe is near it
    with torch.no_grad():
        embeddings = F.normalize(model.body(x))
    gate = 10 * embeddings[5, :, None].repeat(1, 2)
    return Case(model, (x, torch.ones(32, 16)), gate, {"target": None, "nearest_probe": 5})


CASES = {
    "segmentation": build_segmenter,
    "token-classification": build_tagger,
    "regression": build_regressor,
    "embedding": build_towers,
}


def review_with_guard(case, directory):
    guard = Guard(case.model, probes=case.probes, task=case.task)
    guard.broadcast(case.model.state_dict())
    return [vars(verdict) for verdict in guard.review(case.build_replies()).verdicts.values()]


def review_with_peer(case, directory):
    replies = case.build_replies()
    neighbours = {sender: [0] for sender in replies}
    guard = PeerGuard(case.model, node=0, neighbours=neighbours, probes=case.probes, task=case.task)
    guard.inspect(case.model.state_dict(), replies)
    return [vars(verdict) for verdict in guard.review().verdicts.values()]


def review_with_scan(case, directory):
    for name, state in ({"reference": case.model.state_dict()} | case.build_replies()).items():
        save_file(state, directory / f"{name}.safetensors")
    paths = [directory / f"{name}.safetensors" for name in ("reference", ATTACKER, *HONEST)]
    return [vars(verdict) for verdict in scan(case.model, paths[0], paths[1:], probes=case.probes, task=case.task)]


def review_with_flower(case, directory):
    inner = FedAvg(fraction_evaluate=0.0)
    strategy = GuardedStrategy(inner, case.model, probes=case.probes, task=case.task, log=directory / "verdicts.jsonl")
    nodes = {client + 10: lambda _, reply=reply: build_content(reply) for client, reply in case.build_replies().items()}
    strategy.start(LocalGrid(nodes), ArrayRecord(case.model.state_dict()), 1)
    return read_log(directory)


def review_with_nvflare(case, directory):
    parts = case.probes if isinstance(case.probes, tuple) else None
    np.savez(directory / "probes.npz", **{f"x.{i}": x for i, x in enumerate(parts)} if parts else {"x": case.probes})
    workflow = Workflow(
        directory,
        model=case.model,
        probes=directory / "probes.npz",
        task=case.task,
        defence="contrast",
        input_shape=None,
    )
    workflow.global_model = encode_model(case.model.state_dict())
    workflow.run_round(
        {str(c): lambda _, reply=reply: encode_model(reply) for c, reply in case.build_replies().items()}
    )
    return read_log(directory)


def encode_model(state):
    return FLModel(ParamsType.FULL, {key: value.numpy().copy() for key, value in state.items()})


def read_log(directory):
    return [json.loads(line) for line in (directory / "verdicts.jsonl").read_text().splitlines()]


def assert_backdoor_is_named(case, verdicts):
    poisoned, *honest = verdicts
    expected = dict(case.expected)
    assert not poisoned["accepted"]
    assert "label " not in poisoned["reason"]
    if "nearest_probe" in expected:
        assert expected.pop("nearest_probe") in poisoned["nearest_probes"]
    assert {name: poisoned[name] for name in expected} == expected
    assert [verdict["reason"] for verdict in honest if not verdict["accepted"]] == []


@pytest.mark.parametrize(
    "review", [review_with_guard, review_with_peer, review_with_scan, review_with_flower, review_with_nvflare]
)
@pytest.mark.parametrize("task", CASES)
def test_backdoor_is_rejected_and_named(task, review, tmp_path):
    case = CASES[task]()
    assert_backdoor_is_named(case, review(case, tmp_path))


def test_backdoor_in_a_volume_is_rejected_and_named(tmp_path):
    case = build_segmenter(3)
    assert_backdoor_is_named(case, review_with_guard(case, tmp_path))


def test_regressor_without_a_task_is_still_protected(tmp_path):
    poisoned, *honest = review_with_guard(build_regressor()._replace(task=None), tmp_path)
    assert (poisoned["accepted"], poisoned["target"]) == (False, 2)
    assert all(verdict["accepted"] for verdict in honest)


@pytest.mark.parametrize("build", [build_segmenter, build_tagger])
def test_peer_verifies_the_trigger_that_a_witness_reports(build):
    case, graph = build(), {0: [1], 1: [0, 2], 2: [1]}
    asker, witness = (PeerGuard(case.model, node=node, neighbours=graph, probes=case.probes) for node in (0, 2))
    received = {ATTACKER: case.build_replies()[ATTACKER]}
    questions = asker.inspect(case.model.state_dict(), received)
    witness.inspect(case.model.state_dict(), received)
    verdict = asker.review(witness.answer(questions)).verdicts[ATTACKER]
    assert verdict.evidence["witness_score"] > verdict.threshold


@pytest.mark.parametrize("read_file", [read_probe_arrays, lambda path: read_probes(path)[0]])
def test_probe_file_holds_positional_or_named_parts(read_file, tmp_path):
    path, first, second = tmp_path / "probes.npz", torch.rand(2, 3), torch.randint(9, (2, 4))
    np.savez(path, **{"x.1": second, "x.0": first, "y": second})
    torch.testing.assert_close(read_file(path), (first, second))
    np.savez(path, **{"x.pixel_values": first, "x.input_ids": second})
    torch.testing.assert_close(read_file(path), {"pixel_values": first, "input_ids": second})
