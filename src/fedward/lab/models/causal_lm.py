"""A pretrained causal language model of which clients train and send only LoRA adapters."""

import copy
import warnings
from functools import lru_cache

from torch import nn

from fedward.core.seeding import seed_global_rng
from fedward.data.pretrained import load_pretrained
from fedward.lab.models.adapters import AdapterModel, add_adapters
from fedward.lab.models.layers import disable_dropout


def build_causal_lm(
    input_shape: tuple[int, ...], classes: int, *, pretrained: str = "distilbert/distilgpt2", rank: int = 8
) -> nn.Module:
    """Add LoRA adapters to a causal language model. All models in a process share its frozen weights.

    Args:
        pretrained: A model name on the Hugging Face Hub, or a directory.
        rank: The rank of the adapters.
    """
    base = load_frozen_base(str(pretrained))
    base = copy.deepcopy(base, {id(weight): weight for weight in base.parameters()})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft detects GPT-2's transposed weights, and says so
        return AdapterModel(add_adapters(base, rank, "CAUSAL_LM"))


@lru_cache(maxsize=1)
def load_frozen_base(source: str) -> nn.Module:
    with seed_global_rng("frozen base"):  # so that the adapters' initial weights do not depend on this cache
        base = load_pretrained("AutoModelForCausalLM", source, dtype="float32")
    return disable_dropout(base.requires_grad_(False))
