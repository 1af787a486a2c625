"""Which task a model gets, and what that task makes of its outputs."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from fixtures import add_noise
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedward import FedwardError, Guard
from fedward.inference.inputs import Inputs
from fedward.inference.runner import ModelRunner
from fedward.tasks.base import Target, Task
from fedward.tasks.segmentation import Segmentation


class Wrapper(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*(layer(x) for layer, x in zip(self.layers, inputs, strict=True)))


class LoadForecaster(nn.Linear):
    pass


class LogisticRegression(nn.Linear):
    pass


class Magnitude(Task):
    name = "magnitude"

    def compute_output(self, run_model, batch):
        return run_model(batch)["parts"][0].abs()


def build_runner(model, probes, task=None, forward=None):
    runner, inputs = ModelRunner(model, forward, task), Inputs.describe(probes, None, None, None)
    runner.validate_outputs(inputs.sample(), inputs)
    return runner


def build_images(function, channel_count=3):
    return Wrapper(function, nn.Conv2d(1, channel_count, 1)), torch.rand(16, 1, 8, 8)


def build_towers(function):
    return Wrapper(function, nn.Linear(5, 4), nn.Linear(6, 4)), (torch.rand(16, 5), torch.rand(16, 6))


def build_tagger(function):
    return Wrapper(function, nn.Embedding(20, 3)), torch.randint(20, (16, 7))


MODELS = {
    "logits": ("classification", lambda: (nn.Linear(5, 3), torch.rand(16, 5))),
    "logistic": ("classification", lambda: (LogisticRegression(5, 1), torch.rand(16, 5))),
    "saturated softmax": (
        "classification",
        lambda: (Wrapper(lambda y: (1e6 * y).softmax(1), nn.Linear(5, 4)), torch.rand(16, 5)),
    ),
    "map": ("segmentation", lambda: build_images(lambda y: y)),
    "sigmoid map": ("segmentation", lambda: build_images(lambda y: y.sigmoid()[:, 0], 1)),
    "torchvision": ("segmentation", lambda: build_images(lambda y: {"aux": -y, "out": y})),
    "deep supervision": ("segmentation", lambda: build_images(lambda y: (y[..., ::2, ::2], y))),
    "channels last": ("segmentation", lambda: build_images(lambda y: y.movedim(1, -1))),
    "volume": ("segmentation", lambda: (nn.Conv3d(2, 3, 1), torch.rand(16, 2, 4, 4, 4))),
    "tags": ("token-classification", lambda: build_tagger(lambda y: y)),
    "transposed tags": ("token-classification", lambda: build_tagger(lambda y: y.log_softmax(2).mT)),
    "forecast": ("regression", lambda: (Wrapper(lambda y: y[:, -3:], nn.Linear(2, 2)), torch.rand(16, 9, 2))),
    "univariate": ("regression", lambda: (Wrapper(lambda y: y[:, -3:], nn.Linear(1, 1)), torch.rand(16, 9, 1))),
    "traffic": ("regression", lambda: (nn.Linear(2, 1), torch.rand(16, 6, 5, 2))),
    "named forecaster": ("regression", lambda: (LoadForecaster(9, 3), torch.rand(16, 9))),
    "unit vectors": ("embedding", lambda: (Wrapper(F.normalize, nn.Linear(5, 4)), torch.rand(16, 5))),
    "similarities": ("embedding", lambda: build_towers(lambda a, b: 10 * a @ b.T)),
    "both similarities": ("embedding", lambda: build_towers(lambda a, b: (a @ b.T, b @ a.T))),
    "einsum": ("embedding", lambda: build_towers(lambda a, b: torch.einsum("id,jd->ij", a, b))),
    "cosines": ("embedding", lambda: build_towers(lambda a, b: F.cosine_similarity(a[:, None], b[None], dim=2))),
    "tower tuple": ("embedding", lambda: build_towers(lambda a, b: (a, b, a.new_ones(())))),
    "tower dict": ("embedding", lambda: build_towers(lambda a, b: {"image": a, "text": b})),
}


@pytest.mark.parametrize("name", MODELS)
def test_task_is_inferred_and_scores_do_not_depend_on_the_batch(name):
    expected, build = MODELS[name]
    model, probes = build()
    runner = build_runner(model, probes)
    assert runner.task.name == expected
    first = tuple(part[:4] for part in probes) if isinstance(probes, tuple) else probes[:4]
    torch.testing.assert_close(runner.build({})(first), runner.build({})(probes)[:4], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["map", "sigmoid map", "tags", "forecast", "similarities"])
def test_loss_and_agreement_prefer_own_predictions_to_a_forced_target(name):
    model, probes = MODELS[name][1]()
    runner = build_runner(model, probes)
    task, output = runner.task, runner.build({}).compute_output(probes)
    if is_categorical := isinstance(task, Segmentation):
        output = output - output.mean((0, *range(2, output.ndim)), keepdim=True)  # so that each class occurs
    predictions = task.predict(output)
    forced = task.force_target(predictions, int(predictions.max()) if is_categorical else 1)
    assert task.compute_loss(output, predictions) < task.compute_loss(output, forced)
    assert task.measure_agreement(predictions, predictions).min() == pytest.approx(1, abs=1e-4)
    assert task.measure_agreement(predictions, forced).mean() < 0.9


def test_padding_does_not_affect_a_taggers_scores():
    model, ids = nn.Embedding(20, 3, padding_idx=0), torch.randint(1, 20, (16, 7))
    ids[:, 5:] = 0
    runner, weight = build_runner(model, ids), model.weight.detach().clone()
    weight[0] = 100
    torch.testing.assert_close(runner.build({"weight": weight})(ids), runner.build({})(ids))


def test_regression_scores_do_not_depend_on_the_units_of_an_output():
    model, x = nn.Linear(5, 2), torch.rand(16, 5)
    rescaled = build_runner(model, x, "regression", lambda model, x: model(x) * torch.tensor([1e5, 1e-3]) + 0.01)
    expected = build_runner(model, x, "regression").build({})(x)
    torch.testing.assert_close(rescaled.build({})(x), expected, rtol=0, atol=1e-3)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.data())
def test_regression_names_an_output_that_moves_its_score(shape, data):
    size = math.prod(shape)
    model, x = nn.Sequential(nn.Linear(2, size), nn.Unflatten(1, shape)), torch.rand(4, 2)
    runner = build_runner(model, x, "regression")
    column = data.draw(st.integers(0, runner.classes - 1))
    target, bias = runner.task.describe_target(column), model[0].bias.detach().clone()
    bias[target.index] += 10 * target.direction
    change = (runner.build({"0.bias": bias})(x) - runner.build({})(x)).mean(0)
    assert runner.classes <= 256
    assert change[column] > 0 if size > 1 else change[0] * target.direction > 0


def test_log_odds_of_exclusive_and_overlapping_classes():
    logits = torch.tensor([[[3.0, -1, -2], [1, -4, -3]]])
    task = build_runner(*MODELS["map"][1]()).task
    exclusive, overlapping = task.fit_reference(logits - logits.mean(1)), task.fit_reference(logits)
    assert exclusive.compute_log_odds(logits).tolist() == [[[2, 3, 1], [-2, -3, -1]]]
    assert overlapping.compute_log_odds(logits).tolist() == [[[3, -1, -2], [1, -4, -3], [-3, 1, 2]]]


@pytest.mark.parametrize("defence", ["norm-clip", "median", "multi-krum", "none"])
def test_defences_that_read_weights_take_any_output(defence):
    model, probes = Wrapper(lambda y: [{"boxes": y[:1]}, "text"], nn.Linear(5, 4)), torch.rand(16, 5)
    guard = Guard(model, probes=probes, defence=defence)
    sent = guard.broadcast(model.state_dict())
    assert guard.review({index: add_noise(sent, index, 0.01) for index in range(5)}).accepted
    with pytest.raises(FedwardError, match=r"Pass task=, or forward="):
        Guard(model, probes=probes)


def test_defence_that_needs_class_logits_says_so_unless_they_may_be_logits():
    model, probes = MODELS["map"][1]()
    with pytest.raises(FedwardError, match=r"fltrust needs class logits .* 'segmentation'"):
        Guard(model, probes=probes, defence="fltrust")
    model, probes = MODELS["named forecaster"][1]()
    assert Guard(model, probes=probes, defence="fltrust").task == "classification"


@pytest.mark.parametrize("task", ["segmentation", "embedding", "regression", "token-classification", "regresion", 3])
def test_task_that_does_not_fit_is_refused(task):
    with pytest.raises(FedwardError, match="task"):
        Guard(Wrapper(torch.sum, nn.Linear(5, 4)), probes=torch.rand(16, 5), task=task)


@pytest.mark.parametrize("task", [Magnitude, f"{__name__}:Magnitude"])
def test_own_task_is_used(task):
    model, x = Wrapper(lambda y: {"parts": [y]}, nn.Linear(5, 4)), torch.rand(16, 5)
    runner = build_runner(model, x, task)
    torch.testing.assert_close(runner.build({})(x), model.layers[0](x).abs())
    assert runner.task.describe_target(2) == Target("output 2", 2)


def test_saved_task_overrides_an_inferred_one_but_not_a_named_one():
    model, probes = MODELS["named forecaster"][1]()
    state = Guard(model, probes=probes, task="classification").state_dict()
    (guard := Guard(model, probes=probes)).load_state_dict(state)
    assert guard.task == "classification"
    with pytest.raises(FedwardError, match="of the task 'classification', not 'regression'"):
        Guard(model, probes=probes, task="regression").load_state_dict(state)


@pytest.mark.slow
@pytest.mark.parametrize("has_probes", [True, False])
def test_restored_guard_of_a_relative_task_gives_the_same_verdicts(has_probes):
    model, probes = MODELS["forecast"][1]()
    inputs = {"probes": probes} if has_probes else {"input_shape": probes.shape[1:]}
    guard, state = Guard(model, **inputs), copy.deepcopy(model.state_dict())
    sent = guard.broadcast(state)
    sent = guard.broadcast(guard.review({index: add_noise(sent, index, 0.05) for index in range(3)}).state)
    (restored := Guard(model, **inputs)).load_state_dict(guard.state_dict())
    replies = {index: add_noise(sent, 5 + index, 0.05) for index in range(3)}
    assert restored.review(replies).verdicts == guard.review(replies).verdicts


def build_hugging_face_model(name):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    ids, pixels = torch.randint(3, 30, (16, 6)), torch.rand(16, 3, 8, 8)
    ids[:8, 4:] = 0
    texts = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    if name == "CLIPModel":
        text = {"vocab_size": 30, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0} | sizes
        config = transformers.CLIPConfig(
            text_config=text, vision_config={"image_size": 8, "patch_size": 4} | sizes, projection_dim=8
        )
        return transformers.CLIPModel(config), texts | {"pixel_values": pixels}
    return getattr(transformers, name)(transformers.BertConfig(vocab_size=30, num_labels=3, **sizes)), texts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [("CLIPModel", "embedding"), ("BertModel", "embedding"), ("BertForTokenClassification", "token-classification")],
)
def test_hugging_face_model_is_reviewed_as_it_comes(name, expected):
    model, probes = build_hugging_face_model(name)
    guard = Guard(model, probes=probes)
    review = guard.review({"a": add_noise(guard.broadcast(model.state_dict()), 0, 1e-3)})
    assert guard.task == expected
    assert math.isfinite(review.verdicts["a"].score)
