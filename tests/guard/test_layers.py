"""The layers, wrappers and training modes of torch can be guarded, or are refused at construction."""

import copy
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fixtures import add_noise
from guard.stubs import one_round, server
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from fedward import FedwardError, Guard
from fedward.inference.runner import ModelRunner

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")


class Apply(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


class ClampedLinear(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class MergingLinear(nn.Linear):
    """Writes to its weight in `eval()`, as adapter layers that merge do."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -0.125 if mode else 0.125
        return super().train(mode)


class StatefulLinear(nn.Linear):
    step_count = 0

    def forward(self, x):
        self.step_count += self.training
        return super().forward(x)

    def get_extra_state(self):
        return {"steps": set(range(self.step_count))}

    def set_extra_state(self, state):
        self.step_count = len(state["steps"])


class SelfCopyingLinear(nn.Linear):
    def __deepcopy__(self, memo):
        layer = SelfCopyingLinear(4, 4).requires_grad_(False)
        layer.load_state_dict(self.state_dict())
        return layer


class UnusualBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("adjacency", torch.eye(4).to_sparse())
        self.register_buffer("phases", torch.polar(torch.ones(4), torch.arange(4.0)))

    def forward(self, x):
        return (x @ self.adjacency.to_dense() * self.phases).real


def build_classifier(*layers, width=16):
    """A model of (inputs, 4, 4) sequences, or of (inputs, 4) token ids."""
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 3))


def build_recurrent(layer_type):
    return build_classifier(Apply(layer_type(4, 4, 2, batch_first=True, dropout=0.3), lambda layer, x: layer(x)[0]))


def build_transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    padding = torch.tensor([False, False, False, True])
    return build_classifier(Apply(encoder, lambda layer, x: layer(x, src_key_padding_mask=padding.expand(len(x), 4))))


def build_modified(modify, *args, **kwargs):
    return build_classifier(modify(nn.Linear(4, 4), *args, **kwargs))


def build_quantization_aware(calibrated):
    from torch.ao import quantization

    model = build_classifier(quantization.QuantStub(), nn.Linear(4, 4), nn.ReLU())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)
    if calibrated:
        model(torch.randn(32, 4, 4))
    return model


def build_initialized_lazy():
    model = build_classifier(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    model(torch.randn(8, 4, 4))
    return model


def build_opacus():
    from opacus import GradSampleModule

    return GradSampleModule(build_classifier(nn.Linear(4, 4), nn.GroupNorm(2, 4)))


def build_mlp():
    return build_classifier(nn.Linear(4, 4), nn.Tanh())


def build_checkpointed(reentrant):
    return build_classifier(nn.Linear(4, 4), Apply(nn.Linear(4, 4), partial(checkpoint, use_reentrant=reentrant)))


MODELS = {
    "RNN": partial(build_recurrent, nn.RNN),
    "LSTM": partial(build_recurrent, nn.LSTM),
    "GRU": partial(build_recurrent, nn.GRU),
    "MultiheadAttention": lambda: build_classifier(
        Apply(nn.MultiheadAttention(4, 2, 0.1, batch_first=True), lambda layer, x: layer(x, x, x)[0])
    ),
    "TransformerEncoder": build_transformer,
    "Embedding with max_norm": lambda: build_classifier(nn.Embedding(12, 4, max_norm=0.5)),
    "Embedding with sparse gradients": lambda: build_classifier(nn.Embedding(12, 4, sparse=True)),
    "EmbeddingBag": lambda: build_classifier(nn.EmbeddingBag(12, 4, sparse=True), width=4),
    "spectral norm": partial(build_modified, parametrizations.spectral_norm),
    "hook spectral norm": partial(build_modified, nn.utils.spectral_norm),
    "weight norm": partial(build_modified, parametrizations.weight_norm),
    "orthogonal": partial(build_modified, parametrizations.orthogonal),
    "pruning": partial(build_modified, prune.l1_unstructured, "weight", 0.5),
    "InstanceNorm": lambda: build_classifier(nn.InstanceNorm1d(4, affine=True, track_running_stats=True)),
    "SyncBatchNorm": lambda: build_classifier(nn.SyncBatchNorm(4)),
    "cumulative BatchNorm": lambda: build_classifier(nn.BatchNorm1d(4, momentum=None)),
    "other norms": lambda: build_classifier(nn.LayerNorm(4), nn.RMSNorm(4), nn.LocalResponseNorm(2), nn.PReLU()),
    "stochastic layers": lambda: build_classifier(nn.RReLU(), nn.AlphaDropout(), nn.Dropout1d()),
    "lazy": build_initialized_lazy,
    "AveragedModel": lambda: torch.optim.swa_utils.AveragedModel(build_mlp()),
    "DataParallel": lambda: nn.DataParallel(build_mlp()).cpu(),
    "uncalibrated QAT": partial(build_quantization_aware, False),
    "calibrated QAT": partial(build_quantization_aware, True),
    "checkpointing": partial(build_checkpointed, False),
    "compiled": lambda: torch.compile(build_mlp(), backend="eager"),
    "compiled submodule": lambda: build_classifier(torch.compile(nn.Linear(4, 4), backend="eager")),
    "fx": lambda: torch.fx.symbolic_trace(build_mlp()),
    "bfloat16": lambda: build_mlp().bfloat16(),
    "Opacus": build_opacus,
    "extra state": lambda: build_classifier(StatefulLinear(4, 4)),
    "sparse and complex buffers": lambda: build_classifier(UnusualBuffers()),
    "write in forward": lambda: build_classifier(ClampedLinear(4, 4)),
}


def train_client(build_model, state, x):
    model = build_model()
    model.load_state_dict(state)
    with torch.compiler.set_stance("force_eager"):
        F.cross_entropy(model(x), torch.randint(3, (len(x),))).backward()
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad.to_dense()
    return model.state_dict()


def assert_same_values(actual, expected):
    assert list(actual) == list(expected)
    for key, value in actual.items():
        assert (
            torch.equal(value.to_dense(), expected[key].to_dense())
            if torch.is_tensor(value)
            else value == expected[key]
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_default_defence_scores_trained_replies_and_changes_no_tensor(name):
    model = MODELS[name]()
    dtype = next(model.parameters()).dtype
    probes = torch.randint(12, (32, 4)) if name.startswith("Embedding") else torch.randn(32, 4, 4, dtype=dtype)
    original = copy.deepcopy(model.state_dict())
    guard = Guard(model, probes=probes, observe_only=True)
    sent = guard.broadcast(model.state_dict())
    guard.load_state_dict(guard.state_dict())
    replies = {client: train_client(MODELS[name], sent, probes[client::2]) for client in range(2)}
    original_replies = copy.deepcopy(replies)
    review = guard.review(replies)
    assert [verdict.reason for verdict in review.verdicts.values() if verdict.score is None] == []
    assert_same_values(model.state_dict(), original)
    assert_same_values(replies[0], original_replies[0])
    key = [key for key in sent if key.endswith("bias")][-1]
    torch.testing.assert_close(review.state[key], (replies[0][key] + replies[1][key]) / 2, rtol=0.01, atol=1e-3)
    model.load_state_dict(review.state)


@pytest.mark.parametrize("name", [name for name in MODELS if "Embedding" not in name and "QAT" not in name])
def test_replica_computes_the_model_with_the_replys_weights(name):
    model, x = MODELS[name](), torch.randn(8, 4, 4)
    runner = ModelRunner(model)
    runner.validate_outputs(x)
    parameters = add_noise(dict(runner.model.named_parameters()), 0, 0.1)
    replica = runner.build(parameters)
    predicted, differentiable = replica.predict(x), replica(x.clone().requires_grad_())
    for key, parameter in runner.model.named_parameters():
        parameter.data.copy_(parameters[key])
    with torch.compiler.set_stance("force_eager"):
        expected = model.float().eval()(x)
    torch.testing.assert_close((predicted, differentiable), (expected, expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer_type", [ClampedLinear, MergingLinear])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frozen_base_is_shared_except_for_weights_that_are_written(layer_type, dtype):
    model = build_classifier(nn.Linear(4, 4), layer_type(4, 4)).to(dtype)
    original, x = copy.deepcopy(model.state_dict()), torch.randn(8, 4, 4)
    (runner := ModelRunner(model)).validate_outputs(x)
    first, second = runner.build({}), runner.build({})
    assert torch.equal(first.predict(x), second.predict(x))
    assert first.module[0].weight.data_ptr() == second.module[0].weight.data_ptr()
    assert first.module[1].weight.data_ptr() != second.module[1].weight.data_ptr()
    assert_same_values(model.state_dict(), original)


def test_replica_keeps_the_models_memory_format():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten())
    contiguous = []
    model[0].register_forward_hook(lambda layer, inputs, output: contiguous.append(output.is_contiguous()))
    weight = model[0].weight.detach().contiguous(memory_format=torch.channels_last)
    one_round(server(model, probes=torch.rand(4, 3, 5, 5)), {0: {"0.weight": weight}}, {"0.weight": weight})
    assert set(contiguous) == {True}


def test_recurrent_replica_is_in_the_mode_that_cudnn_can_differentiate():
    layer = ModelRunner(build_recurrent(nn.LSTM)).build({}).module[0].layer
    assert (layer.training, layer.dropout) == (True, 0)


def test_extra_state_keeps_its_broadcast_value_and_may_be_omitted():
    model = build_classifier(StatefulLinear(4, 4))
    state = model.state_dict()
    without = {key: value for key, value in state.items() if key != "0._extra_state"}
    replies = {"changed": state | {"0._extra_state": torch.ones(7)}, "omitted": without}
    for broadcast in (state, without):
        review = one_round(server(model, probes=torch.randn(8, 4, 4)), replies, broadcast)
        assert review.rejected == []
        assert_same_values(review.state, broadcast)


def build_with_attribute(name, make_value):
    model = build_mlp()
    setattr(model, name, make_value(model))
    return model


REFUSED_MODELS = {
    "deepcopy": partial(build_with_attribute, "lock", lambda model: threading.Lock()),
    "closure": partial(build_with_attribute, "forward", lambda model: lambda x: nn.Sequential.forward(model, x)),
    "ignores the memo": lambda: build_classifier(SelfCopyingLinear(4, 4)),
    "meta device": lambda: build_mlp().to("meta"),
    "view_as_complex": lambda: nn.Linear(4, 4, dtype=torch.complex64),
    "one batch first": lambda: build_classifier(nn.LazyBatchNorm1d(affine=False)),
    "use_reentrant=True": partial(build_checkpointed, True),
}


@pytest.mark.parametrize(("message", "build_model"), REFUSED_MODELS.items(), ids=REFUSED_MODELS)
def test_unguardable_model_is_refused_at_construction(message, build_model):
    with pytest.raises(FedwardError, match=message):
        Guard(build_model(), probes=torch.randn(32, 4, 4))
