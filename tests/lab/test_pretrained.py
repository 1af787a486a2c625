"""Pretrained models, on tiny checkpoints that are built here."""

import json
from types import SimpleNamespace

import pytest
import timm
import torch
import transformers
from lab.small import small
from safetensors.torch import save_file

from fedward.core.errors import FedwardError
from fedward.lab.experiment_file import read_experiment
from fedward.lab.models.lora import lora
from fedward.lab.models.pretrained import build_pretrained
from fedward.lab.simulation.context import ExperimentContext
from fedward.lab.study import run_experiment

pytestmark = pytest.mark.slow

MEAN, STD = [0.4, 0.5, 0.6], [0.1, 0.2, 0.3]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A directory with a `timm` ResNet of three classes, and with `transformers` backbones that have no head."""
    root = tmp_path_factory.mktemp("checkpoints")
    arguments = {"layers": [1, 1, 1, 1], "channels": [4, 4, 4, 4]}
    config = {"architecture": "resnet18", "num_classes": 3, "model_args": arguments}
    (root / "resnet").mkdir()
    (root / "resnet/config.json").write_text(json.dumps(config | {"pretrained_cfg": {"mean": MEAN, "std": STD}}))
    save_file(timm.create_model("resnet18", num_classes=3, **arguments).state_dict(), root / "resnet/model.safetensors")
    for name in ("dinov2", "vit"):
        config = transformers.AutoConfig.for_model(name, image_size=32, patch_size=4, **TINY)
        transformers.AutoModel.from_config(config).save_pretrained(root / name)
    (root / "dinov2/preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return root


@pytest.mark.parametrize(
    ("name", "mean", "std"), [("resnet", MEAN, STD), ("dinov2", MEAN, STD), ("vit", [0.25], [0.2])]
)
def test_inputs_are_resized_expanded_and_renormalised(checkpoints, name, mean, std):
    model = build_pretrained((1, 8, 8), 3, pixel_statistics=((0.25,), (0.2,)), pretrained=checkpoints / name, size=16)
    inputs = []
    model.network.register_forward_pre_hook(lambda _, __, named: inputs.append(named["pixel_values"]), with_kwargs=True)
    assert model.eval()(torch.full((2, 1, 8, 8), (0.7 - 0.25) / 0.2)).shape == (2, 3)
    expected = (0.7 - torch.tensor(mean)) / torch.tensor(std)
    torch.testing.assert_close(inputs[0], expected.view(-1, 1, 1).expand(2, 3, 16, 16))


def test_timm_weights_are_loaded(checkpoints):
    expected = timm.create_model(f"local-dir:{checkpoints / 'resnet'}", pretrained=True).eval()
    model = build_pretrained((3, 8, 8), 3, pixel_statistics=(MEAN, STD), pretrained=checkpoints / "resnet").eval()
    x = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(model(x), expected(x))


@pytest.mark.parametrize("name", ["resnet", "dinov2", "vit"])
def test_lora_state_is_all_that_training_changes(checkpoints, name):
    context = ExperimentContext(small(model={"name": "pretrained", "pretrained": str(checkpoints / name), "rank": 2}))
    model, x = context.make_model().train(), torch.randn(4, 1, 8, 8)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    model(x).square().sum().backward()
    optimiser.step()
    assert all("lora_" in key or "modules_to_save" in key for key in model.state_dict())
    assert not model.eval()(x).equal(context.make_model().eval()(x))
    torch.testing.assert_close(context.make_model(model.state_dict()).eval()(x), model(x))


@pytest.mark.parametrize(("name", "options"), [("resnet", {}), ("dinov2", {"rank": 2, "size": 12})])
def test_guarded_experiment_runs(checkpoints, tmp_path, name, options):
    model = {"name": "pretrained", "pretrained": str(checkpoints / name), **options}
    result = run_experiment(small(model=model, rounds=1, defence__name="contrast"), tmp_path)
    assert 0 <= result["accuracy"] <= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [("model.size=0", "model.size must be"), ("model.rank=-1", "model.rank must be"), ("model.siez=1", "'size'")],
)
def test_invalid_options_are_rejected(checkpoints, change, message):
    changes = ["model={name='pretrained'}", f"model.pretrained={checkpoints / 'vit'}", change]
    with pytest.raises(FedwardError, match=message):
        ExperimentContext(read_experiment("tiny", changes))


@pytest.mark.parametrize(
    ("architecture", "options", "adapted", "heads"),
    [
        ("distilbert", {"hidden_dim": 8}, {"q_lin", "v_lin"}, {"pre_classifier", "classifier"}),
        ("mpnet", {}, {"q", "v"}, {"classifier"}),
        ("fnet", {}, {"projection", "dense"}, {"classifier"}),  # it has no attention
    ],
)
def test_text_architectures_without_peft_defaults_get_adapters(tmp_path, architecture, options, adapted, heads):
    config = transformers.AutoConfig.for_model(architecture, vocab_size=20, **TINY, **options)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    model = lora((6,), 3, vocabulary=SimpleNamespace(pad=1), pretrained=str(tmp_path), rank=2)
    assert model(torch.randint(2, 20, (2, 6))).shape == (2, 3)
    for marker, expected in ((".lora_A", adapted), (".modules_to_save", heads)):
        assert {key.partition(marker)[0].rpartition(".")[2] for key in model.state_dict() if marker in key} == expected
