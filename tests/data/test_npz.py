import numpy as np
import pytest
import torch
from data.writers import assert_examples_equal, encode_npz, make_images, write_files
from hypothesis import given, settings
from hypothesis import strategies as st

from fedward.core.errors import FedwardError
from fedward.data.arrays import read_array
from fedward.data.load import load_dataset
from fedward.data.splits import make_holdout_mask

X, Y = make_images(12, (3, 6, 5)), np.arange(12) % 3
GREY = make_images(12)
NAMES = np.array(["ant", "bee", "cow"])


def load(root, **arrays):
    return load_dataset("images", write_files(root, {"mine.npz": encode_npz(**arrays)}) / "mine.npz")


@pytest.mark.parametrize(
    ("clean", "saved"),
    [
        (X, {"x": X.transpose(0, 2, 3, 1)}),
        (X, {"x": np.asfortranarray(X)}),
        (X, {"x": X / 255}),
        (X, {"x": (X / 255).astype(np.float16)}),
        (X, {"x": X.astype(">f4")}),
        (X, {"x": X.astype(np.int64)}),
        (X, {"x": X.astype(np.uint16) * 257}),
        (X, {"x": np.concatenate([X, np.full_like(X[:, :1], 255)], axis=1)}),
        (GREY, {"x": GREY[:, 0]}),
        (GREY, {"x": GREY[:, 0, :, :, None]}),
        (GREY, {"x": GREY.reshape(12, 784)}),
        (X, {"y": Y + 1}),
        (X, {"y": Y + 1, "classes": NAMES}),
        (X, {"y": Y[:, None]}),
        (X, {"y": np.eye(3)[Y]}),
        (X, {"y": Y.astype(np.float32)}),
        (X, {"y": NAMES[Y]}),
        (X, {"y": NAMES[Y].astype("S")}),
        (X, {"y": np.array(["2", "10", "11"])[Y]}),
        (X, {"notes": np.array([{}], dtype=object)}),
    ],
)
def test_array_layouts_and_dtypes_give_the_same_examples(root, clean, saved):
    dataset, is_test = load(root, **{"x": clean, "y": Y} | saved), make_holdout_mask(Y)
    assert_examples_equal(dataset.train, clean[~is_test], Y[~is_test])
    assert_examples_equal(dataset.test, clean[is_test], Y[is_test])
    assert len(dataset.classes) == 3


def test_alternative_array_keys(root):
    dataset = load(root, X_train=X[:9], Y_train=Y[:9], val_images=X[9:], val_labels=Y[9:], classes=NAMES)
    assert_examples_equal(dataset.test, X[9:], Y[9:])
    assert dataset.classes == ("ant", "bee", "cow")


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"x": X / 127.5 - 1}, "before normalising"),
        ({"x": np.full(X.shape, np.nan)}, "NaN"),
        ({"x": X.reshape(12, -1)}, r"shape \(12, 90\), which is not a batch of images"),
        ({"x": X[:0]}, "no images"),
        ({"x": X.astype(object)}, "Python objects"),
        ({"x": X.astype(str)}, "pixels must be numbers"),
        ({"y": Y[:5]}, r"12 images but labels of shape \(5,\)"),
        ({"y": Y - 1}, "the label -1"),
        ({"y": Y / 2}, r"the label 0\.5"),
        ({"y": np.ones((12, 3))}, "not one-hot"),
        ({"y": Y * 0}, "only the class '0'"),
        ({"y": np.arange(12)}, "none is left to test on"),
        ({"y": Y * 4, "classes": NAMES}, "labels up to 8, but there are 3 classes"),
        ({"y": NAMES[Y], "classes": NAMES[:2]}, "the label 'cow', which is not among its classes"),
        ({"x_test": X}, "no array 'y_test'"),
        ({"x_test": GREY, "y_test": Y}, "save them at one size"),
        ({"x_test": X, "y_test": Y + 1}, "class '3' in its test split only"),
    ],
)
def test_invalid_array_error_names_the_cause(root, saved, message):
    with pytest.raises(FedwardError, match=message):
        load(root, **{"x": X, "y": Y} | saved)


def test_statistics_are_the_training_images_own(root):
    x = np.zeros((2, 3, 2, 2), np.uint8)
    x[0, 0], x[:, 1] = 255, 51
    dataset = load(root, x_train=x, y_train=[0, 1], x_test=255 - x, y_test=[0, 1])
    assert (dataset.mean, dataset.std) == (
        (0.5, 0.2, 0.0),
        (0.5, 1.0, 1.0),
    )  # a constant channel is not scaled


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=60).map(np.array))
def test_split_takes_a_fifth_of_each_class_and_never_all(labels):
    held_out = np.bincount(labels[make_holdout_mask(labels)], minlength=5)
    assert held_out.tolist() == ((np.bincount(labels, minlength=5) + 3) // 5).tolist()


def test_read_array_converts_nothing(root):
    values = np.array([[-1.5, 300.0]], dtype=">f8")
    np.save(root / "one.npy", values)
    write_files(root, {"two.npz": encode_npz(probes=values, y=NAMES), "cut.npz": encode_npz(x=X)[:-40]})
    expected = torch.tensor([[-1.5, 300.0]], dtype=torch.float64)
    torch.testing.assert_close(read_array(root / "one.npy"), expected)
    torch.testing.assert_close(read_array(root / "two.npz", "probes"), expected)
    for name, key, message in [
        ("two.npz", "x", r"no array 'x', only \['probes', 'y'\]"),
        ("two.npz", "y", "must hold numbers"),
        ("cut.npz", "x", "truncated"),
        ("absent.npz", "x", "No such file"),
    ]:
        with pytest.raises(FedwardError, match=message):
            read_array(root / name, key)
