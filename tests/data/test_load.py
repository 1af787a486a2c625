import sys
from dataclasses import replace
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from data.writers import (
    COLOUR,
    assert_examples_equal,
    encode_idx,
    encode_npz,
    make_image_tree,
    make_images,
    write_archive,
    write_files,
)

from fedward.core.errors import FedwardError
from fedward.data import assemble
from fedward.data.builtin.images import DEBIAN_FASHION_PATH
from fedward.data.dataset import Dataset, Examples
from fedward.data.load import load_dataset

X, RGB = make_images(4), make_images(4, COLOUR)


def encode_splits(x, label):
    return encode_npz(x_train=x[:2], y_train=[0, label], x_test=x[2:], y_test=[0, label])


@pytest.fixture
def dataset_directory(root):
    """Several datasets side by side, told apart by their second label."""
    write_files(
        root,
        {"mnist.npz": encode_splits(X, 1), "cifar100-2k.npz": encode_splits(RGB, 2), "other.npz": encode_splits(X, 3)},
    )
    write_files(root / "FashionMNIST/raw", encode_idx("train", X[:2], [0, 4]) | encode_idx("t10k", X[2:], [0, 4]))
    write_files(root, encode_idx("emnist-mnist-train", X[:2], [0, 5]) | encode_idx("emnist-mnist-test", X[2:], [0, 5]))
    classes = ["airplane", "frog"]
    tree = make_image_tree(RGB[:2], classes, "train/") | make_image_tree(RGB[2:], classes, "test/")
    write_archive(root / "cifar10-png.tar.xz", tree)
    return root


@pytest.mark.parametrize(
    ("name", "label"), [("mnist", 1), ("cifar100", 2), ("fashion-mnist", 4), ("emnist", 5), ("cifar10", 6)]
)
def test_each_dataset_finds_its_own_files(dataset_directory, monkeypatch, name, label):
    assert load_dataset(name, dataset_directory).test.y.tolist() == [0, label]
    monkeypatch.setenv("FEDWARD_DATA", str(dataset_directory))
    assert load_dataset(name).test.y.tolist() == [0, label]


@pytest.mark.parametrize(
    ("name", "path", "message"),
    [
        ("femnist", "", "and not femnist"),
        ("cifar10", "cifar100-2k.npz", "holds cifar100 and not cifar10"),
        ("cifar10", "other.npz", r"shape \(1, 28, 28\), but cifar10 has"),
        ("mnist", "absent", "No such file"),
        ("images", "", "different datasets"),
        ("images", None, r"needs data\.path"),
        ("fashion-sample", "mnist.npz", r"reads no data\.path"),
        ("emnist", None, "has no download; get the emnist-mnist"),
    ],
)
def test_other_datasets_files_are_rejected(dataset_directory, name, path, message):
    with pytest.raises(FedwardError, match=message):
        load_dataset(name, None if path is None else dataset_directory / path)


def test_second_load_decodes_nothing_until_the_files_change(root, monkeypatch, cache):
    write_files(root, {"a.npz": encode_splits(X, 1)})
    first = load_dataset("images", root)
    with monkeypatch.context() as patch:
        patch.delattr(assemble, "read_image_set")
        load_dataset("images", root).train.x.zero_()  # must not reach the cache
        second = load_dataset("images", root)
    assert_examples_equal(second.train, X[:2], [0, 1])
    assert (second.classes, second.mean, second.std) == (first.classes, first.mean, first.std)
    write_files(root, {"a.npz": encode_splits(RGB, 1)})
    assert_examples_equal(load_dataset("images", root).train, RGB[:2], [0, 1])
    assert len(list((cache / "decoded").iterdir())) == 1


def test_damaged_or_unwritable_cache_is_no_error(root, monkeypatch, cache):
    load_dataset("images", write_files(root, {"a.npz": encode_splits(X, 1)}))
    (entry,) = (cache / "decoded").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert_examples_equal(load_dataset("images", root).test, X[2:], [0, 1])
    monkeypatch.setenv("FEDWARD_CACHE", str(entry))  # a file, so nothing can be made under it
    assert_examples_equal(load_dataset("images", root).test, X[2:], [0, 1])


EXAMPLES = Examples(torch.from_numpy(X), torch.tensor([0, 1, 0, 1]))
DATASET = Dataset(EXAMPLES, EXAMPLES, ("no", "yes"))


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ((X, X), "must return a .*Dataset, not tuple"),
        (replace(DATASET, classes=2), "two or more names"),
        (replace(DATASET, test=None), "test must be a .*Examples"),
        (replace(DATASET, train=replace(EXAMPLES, x=EXAMPLES.x / 255)), r"train\.x must be a uint8"),
        (
            replace(DATASET, train=replace(EXAMPLES, x=EXAMPLES.x.permute(0, 2, 3, 1))),
            r"\(n, channels, height, width\)",
        ),
        (replace(DATASET, test=EXAMPLES[:0]), "test is empty"),
        (replace(DATASET, test=replace(EXAMPLES, y=np.arange(4))), r"test\.y must be an int64 tensor"),
        (replace(DATASET, test=replace(EXAMPLES, y=EXAMPLES.y + 1)), "runs from 1 to 2"),
        (replace(DATASET, train=replace(EXAMPLES, groups=EXAMPLES.y[:2])), r"train\.groups"),
        (replace(DATASET, test=replace(EXAMPLES, x=torch.from_numpy(RGB))), r"training images are \(1, 28, 28\)"),
        (replace(DATASET, mean=0.5), "tuples of one number"),
        (replace(DATASET, std=(0.0,)), "std positive"),
    ],
)
def test_plugin_dataset_is_validated(monkeypatch, returned, message):
    monkeypatch.setitem(sys.modules, "own", SimpleNamespace(good=lambda _: DATASET, bad=lambda _: returned))
    assert load_dataset("own:good") is DATASET
    with pytest.raises(FedwardError, match=f"'own:bad' cannot be used: .*{message}"):
        load_dataset("own:bad")


def test_bundled_sample_is_small_and_balanced():
    sample = load_dataset("fashion-sample")
    assert (sample.train.y.bincount().tolist(), sample.test.y.bincount().tolist()) == ([750] * 10, [150] * 10)
    assert [sample.classes[label] for label in sample.train.y[:2]] == ["Ankle boot", "T-shirt/top"]
    assert len((files("fedward.data") / "bundled/fashion-sample.npz").read_bytes()) <= 4_000_000


@pytest.mark.slow
@pytest.mark.skipif(not DEBIAN_FASHION_PATH.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_package_is_found_and_is_the_samples_source():
    whole, sample = load_dataset("fashion-mnist"), load_dataset("fashion-sample")
    assert (len(whole.train), len(whole.test), whole.mean, whole.std) == (60_000, 10_000, (0.286,), (0.353,))
    assert torch.equal(whole.test.x[whole.test.y == 3][:150], sample.test.x[sample.test.y == 3])


def test_real_mnist_has_its_well_known_statistics(real_data):
    mnist = load_dataset("mnist", real_data)
    assert (len(mnist.train), len(mnist.test), mnist.mean, mnist.std) == (
        60_000,
        10_000,
        (0.1307,),
        (0.3081,),
    )
