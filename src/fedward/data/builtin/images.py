"""The built-in image datasets: their sources, shapes and classes."""

import string
from dataclasses import dataclass, replace
from pathlib import Path

from fedward.core.errors import FedwardError
from fedward.data.assemble import read_dataset
from fedward.data.builtin.source import DatasetSource, reject_path
from fedward.data.dataset import Dataset
from fedward.data.locate import list_sibling_files


@dataclass(frozen=True)
class ImageDatasetLoader:
    """Loads a public image dataset when called with a path or None."""

    source: DatasetSource
    shape: tuple[int, int, int]
    classes: tuple[str, ...]
    statistics: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # the papers' mean and std

    def __call__(self, path: Path | None) -> Dataset:
        return self.source.load(path, self._read_files)

    def _read_files(self, roots: list[Path]) -> Dataset:
        dataset = read_dataset(self.source.name, roots, self.classes)
        if (dataset.input_shape, len(dataset.classes)) != (self.shape, len(self.classes)):
            raise FedwardError(
                f"{roots[0]} has {len(dataset.classes)} classes of shape {dataset.input_shape}, but "
                f"{self.source.name} has {len(self.classes)} of shape {self.shape}; for other data set data.name=images"
            )
        mean, std = self.statistics or (dataset.mean, dataset.std)
        return replace(dataset, mean=mean, std=std)


_GREY, _COLOUR = (1, 28, 28), (3, 32, 32)
_NUMBERS = tuple(map(str, range(200)))
_CIFAR_FILES = "the files at https://www.cs.toronto.edu/~kriz/cifar.html"
_CIFAR_STATISTICS = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
_EMNIST_FILES = "the emnist-mnist-* files at https://www.nist.gov/itl/products-and-services/emnist-dataset"
_FASHION_FILES = "Debian's dataset-fashion-mnist or the files at https://github.com/zalandoresearch/fashion-mnist"
DEBIAN_FASHION_PATH = Path("/usr/share/datasets/fashion-mnist")

FASHION_MNIST = ImageDatasetLoader(
    DatasetSource("fashion-mnist", "zalando-datasets/fashion_mnist", _FASHION_FILES, DEBIAN_FASHION_PATH),
    _GREY,
    ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
MNIST = ImageDatasetLoader(DatasetSource("mnist", "ylecun/mnist", "its IDX files or mnist.npz"), _GREY, _NUMBERS[:10])
EMNIST = ImageDatasetLoader(DatasetSource("emnist", None, _EMNIST_FILES), _GREY, _NUMBERS[:10], ((0.0,), (1.0,)))
FEMNIST = ImageDatasetLoader(
    DatasetSource("femnist", "flwrlabs/femnist", "the JSON files that https://github.com/TalwalkarLab/leaf builds"),
    _GREY,
    tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase),
    ((0.96374,), (0.15914,)),
)
CIFAR10 = ImageDatasetLoader(
    DatasetSource("cifar10", "uoft-cs/cifar10", _CIFAR_FILES),
    _COLOUR,
    ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    _CIFAR_STATISTICS,
)
CIFAR100 = ImageDatasetLoader(
    DatasetSource("cifar100", "uoft-cs/cifar100", _CIFAR_FILES), _COLOUR, _NUMBERS[:100], _CIFAR_STATISTICS
)
TINY_IMAGENET = ImageDatasetLoader(
    DatasetSource("tiny-imagenet", "zh-plus/tiny-imagenet", "http://cs231n.stanford.edu/tiny-imagenet-200.zip"),
    (3, 64, 64),
    _NUMBERS,
    ((0.4802, 0.4481, 0.3975), (0.2302, 0.2265, 0.2262)),
)


def load_fashion_sample(path: Path | None) -> Dataset:
    reject_path("fashion-sample", path, "images")
    # Not cached: decoding is fast, and a first run then needs no writable directory.
    return read_dataset(None, [Path(__file__).parents[1] / "bundled/fashion-sample.npz"], FASHION_MNIST.classes)


def load_images(path: Path | None) -> Dataset:
    if not path:
        raise FedwardError(
            "the dataset 'images' needs data.path: a directory with a subdirectory per class, or an .npz"
        )
    return read_dataset("images", list_sibling_files(path))
