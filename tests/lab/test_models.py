import pytest
import torch
from torch import nn

from fedward.core.errors import FedwardError
from fedward.lab.models import IMAGE_MODELS, MODELS

GREY, COLOUR, LARGE = (1, 28, 28), (3, 32, 32), (3, 64, 64)


def build_on_meta_device(name, shape, classes):
    """Return the model with shapes but no storage."""
    with torch.device("meta"):
        return MODELS.load(name)(shape, classes)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "shape", "classes", "count"),
    [
        ("resnet8", COLOUR, 10, 4_911_754),
        ("resnet18", COLOUR, 10, 2_797_610),
        ("resnet18", COLOUR, 100, 2_820_740),
        ("resnet18", GREY, 10, 2_797_034),
        ("resnet18-wide", LARGE, 200, 11_271_432),
        ("resnet34", COLOUR, 10, 5_326_506),
        ("vgg16", COLOUR, 10, 33_646_666),
        ("femnist-cnn", GREY, 62, 1_689_534),
    ],
)
def test_parameter_counts_match_papers(name, shape, classes, count):
    assert count_parameters(build_on_meta_device(name, shape, classes)) == count


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_last_linear_layer_returns_logits_at_every_size(name):
    for shape in (GREY, COLOUR, LARGE):
        model, outputs = build_on_meta_device(name, shape, 7), []
        classifier = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
        classifier.register_forward_hook(lambda _, __, output, seen=outputs: seen.append(output))
        logits = model(torch.empty(2, *shape, device="meta"))
        assert logits.shape == (2, 7)
        assert logits is outputs[0]


@pytest.mark.parametrize("name", [name for name in IMAGE_MODELS if name.endswith("-gn")])
def test_group_norm_variants_have_same_parameters_and_no_buffers(name):
    variant, original = (build_on_meta_device(each, COLOUR, 10) for each in (name, name.removesuffix("-gn")))
    assert count_parameters(variant) == count_parameters(original)
    assert list(original.buffers())
    assert not list(variant.buffers())


@pytest.mark.parametrize("name", ["resnet8-gn", "resnet18", "femnist-cnn", "vit"])
def test_every_parameter_has_gradient_and_is_contiguous(name):
    torch.manual_seed(0)
    model = MODELS.load(name)(GREY, 3)
    nn.functional.cross_entropy(model(torch.rand(2, *GREY)), torch.tensor([0, 2])).backward()
    for key, parameter in model.named_parameters():
        assert parameter.grad.abs().sum() > 0, key
        assert parameter.is_contiguous(), key


@pytest.mark.parametrize("shape", [GREY, COLOUR])
@pytest.mark.parametrize("name", ["resnet18", "femnist-cnn"])
def test_convolutions_run_channels_last(name, shape):
    model, outputs = MODELS.load(name)(shape, 3), []
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    first.register_forward_hook(lambda _, __, output: outputs.append(output))
    model(torch.rand(2, *shape))
    assert outputs[0].is_contiguous(memory_format=torch.channels_last)


def test_vit_rejects_heads_that_do_not_divide_width():
    with pytest.raises(FedwardError, match="heads=5"):
        MODELS.load("vit")(GREY, 10, heads=5)
