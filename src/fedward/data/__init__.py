"""Datasets. Each is a callable `(path: Path | None) -> Dataset`; `load.load_dataset` calls and validates it."""

from fedward.core.registry import Entry, Registry

_IMAGES = "fedward.data.builtin.images"
_TABLES = "fedward.data.builtin.tables"
_QUESTIONS = "fedward.data.builtin.questions"
_SYNTHETIC = "fedward.data.builtin.synthetic"
_FILES = "fedward.data.tabular.loaders"

DATASETS = Registry(
    "dataset",
    {
        "fashion-sample": Entry(f"{_IMAGES}:load_fashion_sample", "9,000 Fashion-MNIST images, bundled"),
        "fashion-mnist": Entry(f"{_IMAGES}:FASHION_MNIST", "clothes: 10 classes, 1×28×28"),
        "mnist": Entry(f"{_IMAGES}:MNIST", "digits: 10 classes, 1×28×28"),
        "emnist": Entry(f"{_IMAGES}:EMNIST", "EMNIST's 'mnist' split: 10 classes, 1×28×28"),
        "femnist": Entry(f"{_IMAGES}:FEMNIST", "characters grouped by writer: 62 classes, 1×28×28"),
        "cifar10": Entry(f"{_IMAGES}:CIFAR10", "photographs: 10 classes, 3×32×32"),
        "cifar100": Entry(f"{_IMAGES}:CIFAR100", "photographs: 100 classes, 3×32×32"),
        "tiny-imagenet": Entry(f"{_IMAGES}:TINY_IMAGENET", "photographs: 200 classes, 3×64×64"),
        "images": Entry(f"{_IMAGES}:load_images", "your own images, a directory per class or an .npz, at data.path"),
        "ag-news": Entry(f"{_TABLES}:load_ag_news", "news texts: 4 topics"),
        "text": Entry(f"{_FILES}:load_texts", "your own texts, as CSV or JSON Lines at data.path"),
        "fashion-questions": Entry(f"{_QUESTIONS}:load_questions", "questions about the bundled images: 6 answers"),
        "image-text": Entry(f"{_FILES}:load_image_texts", "your own texts with image paths, as CSV or JSON Lines"),
        "breast-cancer": Entry(f"{_TABLES}:load_breast_cancer", "scikit-learn's table of 30 measurements: 2 classes"),
        "table": Entry(f"{_FILES}:load_table", "your own table, as CSV or JSON Lines at data.path"),
        "prompts": Entry(f"{_TABLES}:load_prompts", "for a language model: AG News, or your own texts at data.path"),
        "scenes": Entry(f"{_SYNTHETIC}:load_scenes", "synthetic images with masks, or your own .npz at data.path"),
        "series": Entry(f"{_SYNTHETIC}:load_series", "synthetic time series of 48 sites, or your own at data.path"),
    },
)
