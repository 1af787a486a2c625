import numpy as np
import pytest
import torch
from data.writers import (
    assert_examples_equal,
    encode_image,
    encode_npz,
    make_image_tree,
    make_images,
    write_archive,
    write_files,
)
from PIL import Image

from fedward.core.errors import FedwardError
from fedward.data import limits
from fedward.data.formats import image_files
from fedward.data.images import read_image_splits, read_images, resize_images
from fedward.data.load import load_dataset

X = make_images(10, (3, 8, 8))
TREE = make_image_tree(X[:2], ["car", "train"], "Train/") | make_image_tree(X[2:4], ["car", "train"], "Val/")


def make_solid_image(mode, colour, size=(4, 4)):
    return Image.new(mode, size, colour)


@pytest.mark.parametrize(
    ("image", "file_format", "pixel"),
    [
        (make_solid_image("L", 77), "JPEG", [77]),
        (make_solid_image("1", 1), "BMP", [255]),
        (make_solid_image("I;16", 100 * 257), "PNG", [100]),
        (make_solid_image("F", 0.2), "TIFF", [51]),
        (make_solid_image("RGB", (9, 8, 7)).quantize(), "GIF", [9, 8, 7]),
        (make_solid_image("RGBA", (9, 8, 7, 0)), "PNG", [255, 255, 255]),
        (make_solid_image("LA", (0, 51)), "PNG", [204]),
        (make_solid_image("CMYK", (255, 0, 0, 0)), "TIFF", [0, 255, 255]),
    ],
)
def test_every_mode_becomes_grey_or_rgb(root, image, file_format, pixel):
    images = read_images(
        write_files(root, {f"one.{file_format}": encode_image(image, file_format)}) / f"one.{file_format}"
    )
    assert images[0, :, 0, 0].tolist() == pixel


def test_exif_rotation_is_applied(root):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise
    write_files(root, {"a.png": encode_image(np.array([[[1, 2]]], np.uint8), exif=exif)})
    assert read_images(root).tolist() == [[[[1], [2]]]]


def test_images_are_resized_to_the_most_common_size(root):
    images = [
        make_solid_image("L", 5, (9, 20)),
        make_solid_image("RGB", (1, 2, 3), (6, 4)),
        make_solid_image("L", 7, (6, 4)),
    ]
    mixed = read_images(write_files(root / "a", {f"{n}/{n}.png": encode_image(each) for n, each in enumerate(images)}))
    assert mixed.shape == (3, 3, 4, 6)
    assert mixed[:, :, 2, 2].tolist() == [[5, 5, 5], [1, 2, 3], [7, 7, 7]]
    write_files(root / "b", {"photo.jpg": encode_image(make_solid_image("RGB", 0, (1000, 500)), "JPEG")})
    assert read_images(root / "b").shape == (1, 3, 112, 224)


@pytest.mark.parametrize("container", ["directory", "photos.zip"])
def test_system_files_are_ignored(root, container):
    system_files = [".DS_Store", "__MACOSX/Train/car/._0.png", "Train/car/._0.png", "Train/car/Thumbs.db"]
    system_files += ["Train/.ipynb_checkpoints/0.png", "notes.json", "mean.npy"]
    files = TREE | dict.fromkeys(system_files, b"junk")
    dataset = load_dataset(
        "images", (write_files if container == "directory" else write_archive)(root / container, files)
    )
    assert dataset.classes == ("car", "train")
    assert_examples_equal(dataset.train, X[:2], [0, 1])
    assert_examples_equal(dataset.test, X[2:4], [0, 1])


def test_splits_may_be_separate_archives(root):
    write_archive(root / "train.zip", make_image_tree(X[:2], "ab", "train/"))
    write_archive(root / "test.tar", make_image_tree(X[2:4], "ab"))
    assert_examples_equal(load_dataset("images", root).test, X[2:4], [0, 1])


def test_train_may_be_a_class_and_a_link_may_loop(root):
    write_files(root, make_image_tree(X, ["car", "train"] * 5))
    (root / "car" / "up").symlink_to(root)
    dataset = load_dataset("images", root)
    assert (dataset.classes, len(dataset.train), dataset.test.y.tolist()) == (("car", "train"), 8, [0, 1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("Train/car/empty.JPG", b"", r"cannot read .*empty\.JPG"),
        ("Train/car/phone.heic", b"....ftypheic", r"cannot read .*phone\.heic"),
        ("Train/loose.png", encode_image(X[0]), r"loose\.png has no class"),
        ("extra/a.png", encode_image(X[0]), r"a\.png is beside the train and test directories"),
        ("Val/Car/a.png", encode_image(X[0]), "'Car' in its test split only"),
    ],
)
def test_invalid_image_error_names_the_file(root, name, content, message):
    with pytest.raises(FedwardError, match=message):
        load_dataset("images", write_files(root, TREE | {name: content}))


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [(image_files, "MAX_IMAGE_PIXELS", "is 8×8, over the limit"), (limits, "MAX_BYTES", "4 images like")],
)
def test_limits_are_stated(root, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 63)
    with pytest.raises(FedwardError, match=message):
        load_dataset("images", write_files(root, TREE))


def test_source_keeps_its_splits(root):
    write_files(root, {"parts.npz": encode_npz(x_train=X[:2], x_test=X[2:4])})
    for source in (root / "parts.npz", write_files(root / "tree", TREE)):
        assert [part.tolist() for part in read_image_splits(source)] == [X[:2].tolist(), X[2:4].tolist()]
        assert read_images(str(source)).tolist() == X[:2].tolist()


def test_holdout_is_disjoint_from_training_images(root):
    np.save(root / "all.npy", X)
    train, test = read_image_splits(root / "all.npy")
    assert (len(train), len(test)) == (8, 2)
    assert sorted(train.tolist() + test.tolist()) == sorted(X.tolist())
    with pytest.raises(FedwardError, match="holds one image"):
        read_image_splits(write_files(root / "one", {"a.png": encode_image(X[0])}))


def test_source_may_be_a_name(root):
    assert read_images("fashion-sample").shape == (7500, 1, 28, 28)
    with pytest.raises(FedwardError, match="did you mean 'cifar100'"):
        read_images("cifar-100")
    with pytest.raises(FedwardError, match=r"absent\.npz does not exist"):
        read_images("absent.npz")
    with pytest.raises(FedwardError, match="no data in a known format"):
        read_images(root)


def test_resize_images():
    red = torch.tensor([255, 0, 0], dtype=torch.uint8).reshape(1, 3, 1, 1).expand(2, 3, 8, 8)
    torch.testing.assert_close(resize_images(red, (1, 3, 5)), torch.full((2, 1, 3, 5), 0.299))
    stripes = torch.tensor([[[[0.0, 1.0]]]], dtype=torch.float64)
    assert resize_images(stripes, (3, 1, 1)).tolist() == [[[[0.5]]] * 3]
    with pytest.raises(FedwardError, match="before normalising"):
        resize_images(stripes - 1, (1, 1, 2))
    with pytest.raises(FedwardError, match="cannot fit"):
        resize_images(red, (784,))
