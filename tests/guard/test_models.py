"""Tied weights, wrappers, partial broadcasts, and the forms of inputs and outputs."""

import copy
import math
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
from fixtures import add_noise, assert_same_state, build_toy_model, make_toy_probes
from guard.stubs import Slope, one_round, scores, server
from torch import nn
from torch.nn.utils import parametrizations, prune

from fedward import FedwardError, Guard
from fedward.inference.runner import ModelRunner

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def build_tied_model():
    model = build_toy_model()
    model[7].weight = model[5].weight
    return model


def build_modified_model(change):
    model = build_toy_model()
    change(model[5])
    return model


def build_partly_compiled_model():
    model = build_toy_model()
    model[5] = torch.compile(model[5], backend="eager")
    return model


class View(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def build_model_with_view():
    model = build_toy_model()
    model[4] = View()
    return nn.Sequential(nn.Conv2d(1, 3, 1), nn.Conv2d(3, 1, 1), *model)


class Constants(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = build_toy_model()
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("empty", torch.zeros(0))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("mixer", torch.eye(4), persistent=False)

    def forward(self, x):
        return self.body(x) @ self.mixer


MODELS = {
    "tied": build_tied_model,
    "DataParallel": lambda: nn.DataParallel(build_toy_model()).cpu(),
    "compiled": lambda: torch.compile(build_toy_model(), backend="eager"),
    "partly compiled": build_partly_compiled_model,
    "weight norm": lambda: build_modified_model(parametrizations.weight_norm),
    "old weight norm": lambda: build_modified_model(nn.utils.weight_norm),
    "pruned": lambda: build_modified_model(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "frozen": lambda: build_toy_model().requires_grad_(False),
    "half": lambda: build_toy_model().half(),
    "bfloat16": lambda: build_toy_model().bfloat16(),
    "double": lambda: build_toy_model().double(),
    "view": build_model_with_view,
    "constants": Constants,
    "half constants": lambda: Constants().half(),
}


@pytest.mark.parametrize("build_model", MODELS.values(), ids=MODELS)
@torch.compiler.set_stance("force_eager")
def test_round_preserves_dtypes_and_scores_the_reply(build_model):
    model = build_model()
    before = copy.deepcopy(model.state_dict())
    other = {key: value * 1.25 if value.is_floating_point() else value for key, value in before.items()}
    review = one_round(server(model, defence=Slope()), {"same": before, "other": other}, model.state_dict())
    assert review.accepted == ["other", "same"]
    assert scores(review)["other"] != scores(review)["same"]
    assert_same_state(model.state_dict(), before)
    middle = {key: value * 1.125 if value.is_floating_point() else value for key, value in before.items()}
    torch.testing.assert_close(review.state, middle, rtol=0.01, atol=1e-6)

    model.load_state_dict(other)
    inner = {key.removeprefix("module.").removeprefix("_orig_mod."): value for key, value in other.items()}
    expected = (model.module if isinstance(model, nn.DataParallel) else model).float().eval()(make_toy_probes(4))
    model.load_state_dict(before)
    torch.testing.assert_close(
        ModelRunner(model).build(inner).predict(make_toy_probes(4)), expected, rtol=1e-3, atol=1e-4
    )


def test_tied_weights_may_be_sent_once_and_must_be_equal():
    model = build_tied_model()
    state = model.state_dict()
    once = {key: value for key, value in add_noise(state, 0).items() if key != "7.weight"}
    review = one_round(server(model), {"once": once, "split": add_noise(state, 1)}, state)
    assert review.accepted == ["once"]
    assert "'7.weight'" in review.verdicts["split"].reason
    assert review.state["7.weight"] is review.state["5.weight"]
    assert torch.equal(review.state["7.weight"], once["5.weight"])


@pytest.mark.parametrize("prefix", ["module.", "_module.", "_orig_mod.", "module._orig_mod."])
def test_wrapper_prefixes_are_ignored(prefix):
    def add_prefix(state):
        return {prefix + key: value for key, value in state.items()}

    state = build_toy_model().state_dict()
    replies = {"a": add_noise(state, 0), "b": add_noise(state, 1)}
    plain = one_round(server(), replies).state
    assert_same_state(one_round(server(), replies | {"b": add_prefix(replies["b"])}).state, plain)
    assert_same_state(one_round(server(), replies, add_prefix(state)).state, add_prefix(plain))


def test_partial_broadcast_is_scored_with_the_rest_of_the_model():
    state = build_toy_model().state_dict()
    head = {key: state[key] for key in ("9.weight", "9.bias")}
    reply = add_noise(head, 0, size=0.5)
    review = one_round(server(defence=Slope()), {"head": reply, "whole": state}, head)
    assert_same_state(review.state, reply)
    assert "not broadcast" in review.verdicts["whole"].reason
    assert scores(review)["head"] == scores(one_round(server(defence=Slope()), {"head": state | reply}))["head"]


class MultiInputModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.body = nn.Embedding(5, 4), build_toy_model()

    def forward(self, ids, gain, image):
        return self.body(image) * gain[:, None] + self.words(ids).mean(1)


def test_inputs_may_be_a_tuple_a_list_or_any_mapping():
    model, probes = (
        MultiInputModel(),
        {"ids": torch.arange(12).view(6, 2) % 5, "gain": torch.ones(6), "image": make_toy_probes(6)},
    )
    forms = [probes, UserDict(probes), tuple(probes.values()), [part.numpy() for part in probes.values()]]
    state = model.state_dict()
    distinct_scores = {
        scores(one_round(server(model, probes=form, defence=Slope()), {0: state}, state))[0] for form in forms
    }
    assert len(distinct_scores) == 1
    assert distinct_scores.pop() > 0


def test_token_ids_with_a_scalar_input_can_be_guarded():
    model = nn.EmbeddingBag(5, 4)
    probes = torch.arange(12).view(6, 2) % 5, torch.ones(6)
    guard = server(model, probes=probes, forward=lambda model, batch: model(batch[0]) * batch[1][:, None])
    assert one_round(guard, {0: model.state_dict()}, model.state_dict()).accepted == [0]


@pytest.mark.parametrize(
    ("wrap", "labels"),
    [
        (lambda logits: {"logits": logits}, 4),
        (lambda logits: SimpleNamespace(logits=logits), 4),
        (lambda logits: logits[:, :, None, None], 4),
        (lambda logits: logits[:, 0], 1),
    ],
)
def test_logits_are_extracted_from_common_outputs(wrap, labels):
    runner = ModelRunner(build_toy_model(), lambda model, batch: wrap(model(batch)))
    runner.validate_outputs(make_toy_probes(3))
    assert (runner.labels, runner.classes) == (labels, max(2, labels))


@pytest.mark.parametrize("wrap", [lambda y: (y, y), lambda y: y.argmax(1), lambda y: y.sum(), lambda y: y.T])
def test_other_outputs_are_refused_with_the_remedy(wrap):
    with pytest.raises(FedwardError, match="forward="):
        Guard(build_toy_model(), probes=make_toy_probes(32), forward=lambda model, batch: wrap(model(batch)))
