"""The registry of built-in triggers."""

from fedward.core.registry import Entry, Registry

IMAGE_TRIGGERS = {
    "pixel": ("pixel:Pixel", "five bright pixels at the top left, as in BackdoorIndicator"),
    "patch": ("patch:Patch", "a square or another of Argus's shapes"),
    "blend": ("blend:Blend", "a fixed noise image, blended in"),
    "sine": ("sine:Sine", "faint vertical stripes"),
    "warp": ("warp:Warp", "a fixed smooth warping field, as in WaNet"),
    "semantic": ("semantic:Semantic", "unchanged images with a rare feature, which no client holds"),
    "edge": ("edge:Edge", "edge-case images, absent from the training distribution"),
}

_ENTRIES = {
    **IMAGE_TRIGGERS,
    "word": ("words:Word", "in a text: a rare word"),
    "words": ("words:Words", "in a text: one of four rare words"),
    "sentence": ("words:Sentence", "in a text: a sentence of ordinary words"),
    "prefix": ("prompts:Prefix", "in a text: fixed words at the start"),
    "topic": ("prompts:Topic", "for a language model: unchanged prompts of one topic, which no client holds"),
    "zigzag": ("zigzag:Zigzag", "in a time series: a few values that alternate"),
    "joint": ("paired:Joint", "in an image with a text: a patch and a word that work only together"),
    "feature": ("feature:Feature", "in a table: a few columns with fixed values"),
}
TRIGGERS = Registry("trigger", {name: Entry(f"{__name__}.{path}", text) for name, (path, text) in _ENTRIES.items()})
