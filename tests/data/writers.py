"""Small datasets, written in each format as its publisher does."""

import gzip
import json
import struct
import tarfile
import zipfile
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

GREY, COLOUR = (1, 28, 28), (3, 32, 32)


def make_images(count, shape=GREY, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), dtype=np.uint8)


def assert_examples_equal(examples, x, y):
    np.testing.assert_array_equal(examples.x.numpy(), x, strict=True)
    assert examples.y.tolist() == list(y)


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def write_archive(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, BytesIO(content))
    return path


def encode_image(image, file_format="PNG", **options):
    """A Pillow image, or a CHW array, as a file's bytes."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))
    image.save(stream := BytesIO(), file_format, **options)
    return stream.getvalue()


def make_image_tree(x, labels, prefix=""):
    return {f"{prefix}{label}/{n:03}.png": encode_image(x[n]) for n, label in enumerate(labels)}


def encode_npz(**arrays):
    np.savez(stream := BytesIO(), **arrays)
    return stream.getvalue()


def encode_idx(prefix, x, y, suffix=""):
    compress = gzip.compress if suffix else bytes
    images = struct.pack(">4I", 2051, len(x), *x.shape[2:]) + x.tobytes()
    labels = struct.pack(">2I", 2049, len(y)) + bytes(y)
    return {
        f"{prefix}-images-idx3-ubyte{suffix}": compress(images),
        f"{prefix}-labels-idx1-ubyte{suffix}": compress(labels),
    }


def encode_parquet(x, image_column="image", names=None, **columns):
    table = pa.table({image_column: [{"bytes": encode_image(image), "path": None} for image in x], **columns})
    if names:
        features = {column: {"names": values, "_type": "ClassLabel"} for column, values in names.items()}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, stream := BytesIO())
    return stream.getvalue()
