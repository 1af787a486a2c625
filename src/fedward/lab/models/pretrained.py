"""A pretrained image classifier from the Hugging Face Hub or a directory, in `transformers` or `timm` format."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.data.pretrained import load_pretrained
from fedward.lab.models.adapters import AdapterModel, add_adapters

PixelStatistics = tuple[Sequence[float], Sequence[float]]  # per-channel mean and standard deviation

_MAX_SIZE = 4096


class ImageClassifier(nn.Module):
    """Resizes and renormalises its inputs for `network`. Broadcasting expands a grey image to all channels."""

    scale: Tensor
    shift: Tensor

    def __init__(
        self, network: nn.Module, size: int | None, source: PixelStatistics, target: PixelStatistics, **options: Any
    ) -> None:
        super().__init__()
        self.network, self.size, self.options = network, size, options
        mean, std, target_mean, target_std = (torch.tensor(v).float().view(-1, 1, 1) for v in (*source, *target))
        self.register_buffer("scale", std / target_std, persistent=False)
        self.register_buffer("shift", (mean - target_mean) / target_std, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = (x * self.scale + self.shift).to(memory_format=torch.channels_last)
        if self.size is not None:
            x = F.interpolate(x, self.size, mode="bilinear", antialias=self.size < max(x.shape[2:]))
        return self.network(pixel_values=x, **self.options).logits


def build_pretrained(
    input_shape: tuple[int, ...],
    classes: int,
    *,
    pixel_statistics: PixelStatistics = ((0.0,), (1.0,)),
    pretrained: str = "timm/resnet18.a1_in1k",
    rank: int | None = None,
    size: int | None = None,
) -> nn.Module:
    """Load a pretrained image model, with a head for `classes` labels.

    Args:
        pixel_statistics: The mean and standard deviation that the inputs were normalised with.
        pretrained: A model name on the Hugging Face Hub, or a directory.
        rank: The rank of LoRA adapters. With None, the whole model is fine-tuned.
        size: The height and width, in pixels, that inputs are resized to. With None, they keep their size.
    """
    if size is not None and not (type(size) is int and 0 < size <= _MAX_SIZE):
        raise FedwardError(f"model.size must be an integer from 1 to {_MAX_SIZE}, got {size!r}")
    try:
        import timm  # noqa: F401  (transformers loads timm's checkpoints with it)
    except ImportError as error:
        raise FedwardError(f"pretrained image models need the extra: pip install 'fedward[vision]' ({error})") from None
    load_options = {"num_labels": classes, "ignore_mismatched_sizes": True, "dtype": "float32"}
    network = load_pretrained("AutoModelForImageClassification", str(pretrained), **load_options)
    timm_config = getattr(network.config, "pretrained_cfg", {})
    if size is None and timm_config.get("fixed_input_size"):
        size = timm_config["input_size"][-1]
    if "mean" in timm_config:
        target = timm_config["mean"], timm_config["std"]
    else:
        target = _read_pixel_statistics(str(pretrained)) or pixel_statistics
    channel_count = getattr(network.config, "num_channels", 3)
    target = list(target[0]) * (channel_count // len(target[0])), target[1]
    options = dict.fromkeys({"interpolate_pos_encoding"} & inspect.signature(network.forward).parameters.keys(), True)
    if rank is None:
        return ImageClassifier(network, size, pixel_statistics, target, **options)
    return AdapterModel(ImageClassifier(add_adapters(network, rank), size, pixel_statistics, target, **options))


def _read_pixel_statistics(source: str) -> PixelStatistics | None:
    """Return the normalisation of the checkpoint's image processor, or None if it has no image processor."""
    from transformers import ImageProcessingMixin

    try:
        config, _ = ImageProcessingMixin.get_image_processor_dict(str(Path(source).expanduser()))
    except OSError:
        return None
    if not config.get("do_normalize", True) or "image_mean" not in config:
        return (0.0,), (1.0,)
    return config["image_mean"], config["image_std"]
