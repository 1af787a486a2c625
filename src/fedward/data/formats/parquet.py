"""Parquet files. An image dataset on the Hugging Face Hub has a column of encoded images and a column of labels."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedward.core.errors import FedwardError
from fedward.data.formats.image_files import decode_images
from fedward.data.formats.image_set import ImageSet
from fedward.data.limits import check_row_count, check_size
from fedward.data.sources import File, filter_files, wrap_read_errors
from fedward.data.splits import get_path_split, select_examples

NAME = r".*\.parquet"

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "fine_label", "character", "labels")
_GROUP_COLUMN = "writer_id"


def read_parquet(file: File) -> tuple[pa.Table, dict[str, tuple[str, ...]]]:
    """Return the table, and the class names of each column that the Hub's metadata declares a ClassLabel."""
    with file.open() as stream:
        reader = pq.ParquetFile(stream, pre_buffer=False)
        check_row_count(reader.metadata.num_rows, file)
        check_size(sum(reader.metadata.row_group(n).total_byte_size for n in range(reader.num_row_groups)), file)
        table = reader.read(use_threads=False)
        features = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
        return table, {name: tuple(spec["names"]) for name, spec in (features or {}).items() if "names" in spec}


def read_images(files: list[File], labelled: bool) -> ImageSet:
    files = filter_files(files, NAME)
    shards, class_names = zip(*map(read_parquet, files), strict=True)
    rows = [(file, index) for file, shard in zip(files, shards, strict=True) for index in range(len(shard))]
    with wrap_read_errors(files[0]):
        table = pa.concat_tables(shards, promote_options="permissive")
        labels, classes = None, ()
        if labelled:
            name = _find_column(table, _LABEL_COLUMNS, files[0])
            labels, classes = table[name].to_pylist(), max((names.get(name, ()) for names in class_names), key=len)
            labels = ["" if label is None else label for label in labels]
        splits = [get_path_split(file.parts) for file, _ in rows]
        indices, test_count = select_examples(splits, labels, files[0], is_hub=bool(classes))
        cells, images = table[_find_column(table, _IMAGE_COLUMNS, files[0])].to_pylist(), []
        for index in indices:
            (file, row), cell = rows[index], cells[index]
            if labels and labels[index] == "":
                raise FedwardError(f"row {row} of {file} has no label; fill it in or remove the row")
            content = cell["bytes"] if isinstance(cell, dict) else cell
            images.append(File(f"row {row} of {file}", file.parts, content or b""))
        y = np.array([labels[index] for index in indices]) if labels else None
        groups = table[_GROUP_COLUMN].to_numpy().astype(str)[indices] if _GROUP_COLUMN in table.column_names else None
        return ImageSet(str(files[0]), decode_images(images), y, groups, classes, test_count)


def _find_column(table: pa.Table, names: Sequence[str], file: File) -> str:
    if found := next((name for name in names if name in table.column_names), None):
        return found
    raise FedwardError(f"{file} has the columns {table.column_names}; name one of them {names[0]!r}")
