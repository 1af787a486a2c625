"""States under the names that PEFT and Transformers save."""

import pytest
import torch
from fixtures import add_noise, assert_same_state
from guard.stubs import one_round, server
from safetensors.torch import load_file
from torch import nn

from fedward import FedwardError
from fedward.inference.layout import Layout

pytestmark = pytest.mark.slow


def build_peft_model(adapter_name="default", **options):
    import peft

    base = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 3))
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["0"], modules_to_save=["2"], **options)
    model = peft.get_peft_model(base, config, adapter_name=adapter_name)
    return model, peft.get_peft_model_state_dict(model, adapter_name=adapter_name)


@pytest.mark.parametrize("options", [{}, {"adapter_name": "ours"}, {"use_dora": True}], ids=str)
def test_peft_keys_come_back_as_sent(options):
    model, exported = build_peft_model(**options)
    trainable = {key: value.detach() for key, value in model.named_parameters() if value.requires_grad}
    reply, probes = add_noise(exported, 0), torch.randn(8, 12)
    assert_same_state(one_round(server(model, probes=probes), {0: reply}, exported).state, reply)
    renamed = one_round(server(model, probes=probes), {0: reply}, trainable).state
    assert list(renamed) == list(trainable)
    assert sorted(value.sum() for value in renamed.values()) == sorted(value.sum() for value in reply.values())
    assert [pair.scaling for pair in Layout.from_state(model, exported).adapters] == [3]


def test_key_hint_keeps_the_factor():
    model, _ = build_peft_model()
    with pytest.raises(FedwardError, match=r"did you mean 'base_model.model.0.lora_A.default.weight'"):
        Layout.from_state(model, {"base_model.model.0.lora_A.other.weight": torch.ones(2, 12)})


@pytest.mark.parametrize("family", ["ViT", "Dinov2"])
def test_save_pretrained_keys_come_back_as_sent(family, tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = getattr(transformers, f"{family}Config")(**sizes, intermediate_size=8)
    model = getattr(transformers, f"{family}ForImageClassification")(config)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert saved.keys() != model.state_dict().keys()
    review = one_round(server(model, probes=torch.rand(4, 3, 8, 8)), {0: model.state_dict(), 1: saved}, saved)
    assert review.accepted == [0, 1]
    assert_same_state(review.state, saved)
