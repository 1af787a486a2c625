"""The laboratory's models. Each is a callable `(input_shape, classes) -> nn.Module`."""

from fedward.core.registry import Entry, Registry

IMAGE_MODELS = {
    "cnn": ("cnn:cnn", "small CNN with BatchNorm"),
    "cnn-gn": ("cnn:cnn_gn", "small CNN with GroupNorm"),
    "mlp": ("mlp:mlp", "small fully connected network"),
    "resnet8": ("resnet:resnet8", "ResNet-8 at widths 128 to 512, as in Argus"),
    "resnet8-gn": ("resnet:resnet8_gn", "resnet8 with GroupNorm"),
    "resnet18": ("resnet:resnet18", "ResNet-18 at half width, as in BackdoorIndicator"),
    "resnet18-gn": ("resnet:resnet18_gn", "resnet18 with GroupNorm"),
    "resnet18-wide": ("resnet:resnet18_wide", "ResNet-18 at full width, as in Argus"),
    "resnet18-wide-gn": ("resnet:resnet18_wide_gn", "resnet18-wide with GroupNorm"),
    "resnet34": ("resnet:resnet34", "ResNet-34 at half width, as in BackdoorIndicator"),
    "resnet34-gn": ("resnet:resnet34_gn", "resnet34 with GroupNorm"),
    "vgg16": ("vgg:vgg16", "VGG-16 with BatchNorm, as in BackdoorIndicator"),
    "vgg16-gn": ("vgg:vgg16_gn", "vgg16 with GroupNorm"),
    "femnist-cnn": ("femnist_cnn:femnist_cnn", "two convolutions, no normalisation, as in Argus"),
    "vit": ("vit:vit", "tiny vision transformer"),
}

_ENTRIES = {
    **IMAGE_MODELS,
    "pretrained": ("pretrained:build_pretrained", "a pretrained image model, fine-tuned fully or with LoRA"),
    "text-cnn": ("text:text_cnn", "small model of texts, trained from scratch"),
    "lora": ("lora:lora", "a pretrained text model, by default MiniLM, with LoRA adapters"),
    "image-text-net": ("text:ImageTextNet", "small model of an image with a text"),
    "causal-lm": ("causal_lm:build_causal_lm", "a pretrained language model with LoRA adapters"),
    "unet": ("unet:UNet", "small U-Net for segmentation"),
}

MODELS = Registry("model", {name: Entry(f"{__name__}.{path}", text) for name, (path, text) in _ENTRIES.items()})
