import json
import os
import pickle

import numpy as np
import pytest
from data.writers import (
    COLOUR,
    assert_examples_equal,
    encode_idx,
    encode_image,
    encode_npz,
    encode_parquet,
    make_image_tree,
    make_images,
    write_archive,
    write_files,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedward.core.errors import FedwardError
from fedward.data.load import load_dataset

X, Y = make_images(6), [0, 1, 9, 0, 1, 9]
RGB = make_images(6, COLOUR)


def encode_binary_batch(x, *labels):
    return np.column_stack([*labels, x.reshape(len(x), -1)]).astype(np.uint8).tobytes()


def encode_pickled_batch(x, labels, protocol, key=b"labels"):
    return pickle.dumps({b"data": x.reshape(len(x), -1), key: labels}, protocol)


def encode_python2_batch(x, labels):
    """As the published batches are: protocol 2, with byte strings and NumPy's old module name."""
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K%cM\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T%b%btbU\x06labels](%beu."
    ) % (len(x), x.size.to_bytes(4, "little"), x.tobytes(), b"".join(b"K%c" % label for label in labels))


def encode_leaf(x, y, writers):
    data = {writer: {"x": [], "y": []} for writer in writers}
    for image, label, writer in zip(x, y, writers, strict=True):
        data[writer]["x"].append((image.ravel() / 255).tolist())
        data[writer]["y"].append(label)
    return json.dumps({"users": list(data), "user_data": data}).encode()


def make_split_files(train, test, save, x):
    return {train: save(x[:3], Y[:3]), test: save(x[3:], Y[3:])}


FORMATS = {
    "idx": ("mnist", encode_idx("train", X[:3], Y[:3]) | encode_idx("t10k", X[3:], Y[3:])),
    "idx-gz": ("fashion-mnist", encode_idx("train", X[:3], Y[:3], ".gz") | encode_idx("t10k", X[3:], Y[3:], ".gz")),
    "emnist": (
        "emnist",
        encode_idx("emnist-mnist-train", X[:3].transpose(0, 1, 3, 2), Y[:3])
        | encode_idx("emnist-mnist-test", X[3:].transpose(0, 1, 3, 2), Y[3:])
        | encode_idx("emnist-letters-train", X[:1], [26]),
    ),
    "binary-10": ("cifar10", make_split_files("data_batch_1.bin", "test_batch.bin", encode_binary_batch, RGB)),
    "binary-100": (
        "cifar100",
        make_split_files("train.bin", "test.bin", lambda x, y: encode_binary_batch(x, [4] * 3, y), RGB),
    ),
    "python-10": ("cifar10", make_split_files("data_batch_1", "test_batch", encode_python2_batch, RGB)),
    "python-100": (
        "cifar100",
        make_split_files("train", "test", lambda x, y: encode_pickled_batch(x, y, 2, b"fine_labels"), RGB),
    ),
    "resaved-4": (
        "cifar10",
        make_split_files("data_batch_1", "test_batch", lambda x, y: encode_pickled_batch(x, np.array(y), 4), RGB),
    ),
    "resaved-5": (
        "cifar10",
        make_split_files("data_batch_1", "test_batch", lambda x, y: encode_pickled_batch(x, y, 5), RGB),
    ),
    "leaf": ("femnist", make_split_files("train/a.json", "test/a.json", lambda x, y: encode_leaf(x, y, "abc"), X)),
    "parquet": (
        "mnist",
        make_split_files("train-0.parquet", "test-0.parquet", lambda x, y: encode_parquet(x, label=y), X),
    ),
    "npz": ("mnist", {"any.npz": encode_npz(x_train=X[:3], y_train=Y[:3], x_test=X[3:], y_test=Y[3:])}),
    "npz-pair": ("mnist", make_split_files("train.npz", "test.npz", lambda x, y: encode_npz(x=x, y=y), X)),
    "tree": ("cifar10", make_image_tree(RGB[:3], Y[:3], "train/") | make_image_tree(RGB[3:], Y[3:], "test/")),
}


@pytest.mark.parametrize("container", ["directory", "all.zip", "all.tar.gz"])
@pytest.mark.parametrize("file_format", FORMATS)
def test_every_format_gives_the_same_examples(root, file_format, container):
    name, files = FORMATS[file_format]
    files = {f"wrapper/{path}": content for path, content in files.items()} | {"README.md": b"notes"}
    dataset = load_dataset(name, (write_files if container == "directory" else write_archive)(root / container, files))
    x = RGB if name.startswith("cifar") else X
    assert_examples_equal(dataset.train, x[:3], Y[:3])
    assert_examples_equal(dataset.test, x[3:], Y[3:])


@pytest.mark.parametrize("file_format", ["idx", "emnist", "binary-10", "python-100"])
def test_one_file_selects_its_siblings(root, file_format):
    name, files = FORMATS[file_format]
    dataset = load_dataset(name, write_files(root, files) / next(iter(files)))
    assert (len(dataset.train), len(dataset.test)) == (3, 3)


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(list(FORMATS)), st.data())
def test_truncated_file_error_names_the_file(tmp_path_factory, file_format, data):
    name, files = FORMATS[file_format]
    truncated_name = next(iter(files))
    # A binary batch cut between records is a valid smaller one, and a PNG's last bytes hold no pixels.
    length = data.draw(st.integers(0, min(len(files[truncated_name]) - 30, 3072)))
    directory = write_files(tmp_path_factory.mktemp("cut"), files | {truncated_name: files[truncated_name][:length]})
    with pytest.raises(FedwardError, match=os.path.split(truncated_name)[1]):
        load_dataset(name, directory)


def test_pickle_cannot_run_code(root):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(root / "executed"),)

    with pytest.raises(FedwardError, match=r"data_batch_1.*asks to run \w+\.mkdir"):
        load_dataset("cifar10", write_files(root, {"data_batch_1": pickle.dumps({"data": Payload()})}))
    assert not (root / "executed").exists()


@pytest.mark.parametrize("file_format", ["binary-100", "python-100"])
def test_cifar_class_names_come_from_its_files(root, file_format):
    names = [f"thing{n}" for n in range(100)]
    lists = {
        "binary-100": {"fine_label_names.txt": "\r\n".join(names).encode()},
        "python-100": {"meta": pickle.dumps({b"fine_label_names": [name.encode() for name in names]})},
    }
    assert load_dataset("cifar100", write_files(root, FORMATS[file_format][1] | lists[file_format])).classes == tuple(
        names
    )


def test_invalid_idx_error_names_the_cause(root):
    files = encode_idx("train", X, Y)
    with pytest.raises(FedwardError, match="no file of labels"):
        load_dataset("mnist", write_files(root / "a", dict([next(iter(files.items()))])))
    with pytest.raises(FedwardError, match=r"6 images but labels of shape \(5,\)"):
        load_dataset("mnist", write_files(root / "b", files | dict([encode_idx("train", X, Y[:5]).popitem()])))
    oversized = {"train-images-idx3-ubyte": bytes([0, 0, 8, 3]) + b"\x7f" * 12}
    with pytest.raises(FedwardError, match="over the limit of 8 GiB"):
        load_dataset("mnist", write_files(root / "c", files | oversized))


def test_leaf_groups_are_consistent_across_splits_and_skip_earlier_stages(root):
    files = {
        "all_data/all_data_0.json": encode_leaf(X, Y, "aabbbc"),
        "train/all_data_0_train_9.json": encode_leaf(X[:4], Y[:4], "aabc"),
        "test/all_data_0_test_9.json": encode_leaf(X[4:], Y[4:], "cb"),
    }
    dataset = load_dataset("femnist", write_files(root, files))
    assert (dataset.train.groups.tolist(), dataset.test.groups.tolist()) == ([0, 0, 1, 2], [2, 1])
    assert (dataset.classes[10], dataset.classes[61], dataset.mean) == ("A", "z", (0.96374,))


def test_parquet_gives_writers_names_and_fine_labels(root):
    shard = encode_parquet(X, "img", {"fine_label": ["no", "yes"]}, coarse_label=[3] * 6, fine_label=[0, 1] * 3)
    assert load_dataset("images", write_files(root / "a", {"all.parquet": shard})).classes == ("no", "yes")
    shard = encode_parquet(X, character=[7] * 6, writer_id=list("bbbbba"))
    dataset = load_dataset("femnist", write_files(root / "b", {"train-0.parquet": shard}))
    assert sorted(dataset.train.groups.tolist() + dataset.test.groups.tolist()) == [0, 1, 1, 1, 1, 1]
    with pytest.raises(FedwardError, match=r"columns \['image', 'kind'\]; name one of them 'label'"):
        load_dataset("images", write_files(root / "c", {"all.parquet": encode_parquet(X, kind=Y)}))


def test_tiny_imagenet_is_tested_on_its_annotated_validation_images(root):
    grey, colour = np.full((1, 64, 64), 9, np.uint8), make_images(1, (3, 64, 64))[0]
    files = {f"train/n{n:03}/images/n{n:03}_0.JPEG": encode_image(grey) for n in range(200)} | {
        "val/images/val_0.JPEG": encode_image(colour),
        "val/val_annotations.txt": b"val_0.JPEG\tn150\t0\t0\t63\t63\r\n",
        "test/images/test_0.JPEG": encode_image(grey),
    }
    dataset = load_dataset("tiny-imagenet", write_archive(root / "tiny-imagenet-200.zip", files))
    assert_examples_equal(dataset.test, colour[None], [150])
    assert dataset.train.y.tolist() == list(range(200))


@pytest.mark.parametrize("suffix", ["parquet", "npz"])
def test_validation_images_replace_unlabelled_test_images(root, suffix):
    splits = {"train": (X[:2], [0, 1]), "validation": (X[2:4], [1, 0]), "test": (X[4:], [-1, -1])}
    files = {
        f"{split}.{suffix}": encode_npz(x=x, y=y) if suffix == "npz" else encode_parquet(x, label=y)
        for split, (x, y) in splits.items()
    }
    dataset = load_dataset("images", write_files(root, files))
    assert_examples_equal(dataset.train, X[:2], [0, 1])
    assert_examples_equal(dataset.test, X[2:4], [1, 0])


def test_unlabelled_images_of_a_hub_class_label_are_dropped(root):
    names = {"label": ["no", "yes"]}
    files = {
        "train.parquet": encode_parquet(X[:3], names=names, label=[0, -1, 1]),
        "valid.parquet": encode_parquet(X[3:5], names=names, label=[-1, 1]),
        "test.parquet": encode_parquet(X[5:]),
    }
    dataset = load_dataset("images", write_files(root, files))
    assert_examples_equal(dataset.train, X[[0, 2]], [0, 1])
    assert_examples_equal(dataset.test, X[4:5], [1])
