"""Builds a model by name, for the laboratory, `fedward scan` and `fedward peer run`."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from fedward.core.errors import FedwardError
from fedward.lab.models import MODELS


def load_factory(name: str) -> Callable[..., Any]:
    """Return the function or class of a built-in model, or of `module:object`."""
    factory = MODELS.load(name)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise FedwardError(f"the model {name!r} must be a function or class that builds a torch.nn.Module")
    return factory


def find_signature_error(name: str, /, *arguments: Any, **options: Any) -> str | None:
    """Return why the model's factory cannot be called with these arguments, or None if it can."""
    factory = load_factory(name)
    try:
        inspect.signature(factory).bind(*arguments, **options)
    except TypeError as error:
        return str(error)
    except ValueError:
        pass  # a callable from a C extension has no signature
    return None


def build_model(name: str, /, *arguments: Any, **options: Any) -> nn.Module:
    """Call the model's factory. The initial weights come from PyTorch's global generator."""
    factory = load_factory(name)
    try:
        model = factory(*arguments, **options)
    except Exception as error:  # the user's code may raise anything
        cause = error if isinstance(error, FedwardError) else f"{type(error).__name__}: {error}"
        raise FedwardError(f"cannot build the model {name!r}: {cause}") from error
    if not isinstance(model, nn.Module):
        raise FedwardError(f"the model {name!r} must give a torch.nn.Module, not {type(model).__name__}")
    return model
