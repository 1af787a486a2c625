"""Loads a tokenizer or a model with `transformers`, which is an extra."""

import os
from importlib import import_module
from typing import Any

from fedward.core.errors import FedwardError


def import_text_extra(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise FedwardError(f"pretrained models need the extra: pip install 'fedward[text]' ({error})") from None


def load_pretrained(class_name: str, source: str, **options: Any) -> Any:
    """Load from `source`, a directory or a Hugging Face Hub name. Remote code is never run."""
    transformers = import_text_extra("transformers")
    load, logging = getattr(transformers, class_name).from_pretrained, transformers.logging
    # Each worker would report that the new head has no pretrained weights.
    verbosity, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        return load(os.path.expanduser(source), trust_remote_code=False, **options)  # noqa: PTH111 - may be a Hub name
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise FedwardError(
            f"cannot load the pretrained model {source!r} ({cause}); set model.pretrained to a directory, "
            "or to a name on the Hugging Face Hub when online"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()
