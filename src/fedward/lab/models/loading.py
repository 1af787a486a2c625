"""Builds the model that `fedward scan --model` names, to match a reference checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.core.seeding import seed_global_rng
from fedward.inference.runner import ModelRunner
from fedward.lab.models import builder
from fedward.scan.files import read_entries
from fedward.scan.matching import named_entries

_MAX_CLASSES = 100_000


def build_scan_model(
    name: str, options: Mapping[str, Any], shape: tuple[int, ...], reference: Path
) -> tuple[nn.Module, list[str]]:
    """Return the model, and the keys of its randomly initialised tensors, which `reference` must contain.

    `name` is a built-in model, or a `module:callable` that takes no arguments or `(input_shape, classes)`.
    """
    options = dict(options)

    def build(*arguments: Any, seed: int = 0) -> nn.Module:
        with seed_global_rng("scanned model", seed):
            return ModelRunner(builder.build_model(name, *arguments, **options)).model  # unwraps DataParallel

    arguments: tuple[Any, ...] = ()
    if builder.find_signature_error(name, **options):
        classes = options.pop("classes", None)
        if error := builder.find_signature_error(name, shape, 2, **options):
            raise FedwardError(
                f"the model {name!r} must take no arguments, or (input_shape, classes), besides those of --set: {error}"
            )
        if classes is None:
            classes = _infer_class_count(build(shape, 2), build(shape, 3), reference)
        arguments = shape, classes
    model, reseeded = build(*arguments), build(*arguments, seed=1).state_dict()
    return model, [key for key, v in model.state_dict().items() if isinstance(v, Tensor) and not v.equal(reseeded[key])]


def _infer_class_count(two_classes: nn.Module, three_classes: nn.Module, reference: Path) -> int:
    """Read the number of classes from a tensor of `reference` whose shape depends on it."""
    saved = named_entries(two_classes, read_entries(reference), reference)
    others = dict(three_classes.named_parameters())
    for name, weight in two_classes.named_parameters():
        if name in others and isinstance(actual := saved.get(name), Tensor):
            for two, three, size in zip(weight.shape, others[name].shape, actual.shape, strict=False):
                if (two, three) == (2, 3) and 0 < size <= _MAX_CLASSES:
                    return size
    raise FedwardError(f"{reference} does not show how many labels the model has; pass --set classes=NUMBER")
