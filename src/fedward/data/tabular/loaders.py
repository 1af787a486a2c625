"""Reads the user's files as texts, prompts, images with texts, or a table."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fedward.core.errors import FedwardError
from fedward.data.formats.image_files import decode_images
from fedward.data.kinds import Corpus, TableDataset
from fedward.data.prompts import PromptCorpus
from fedward.data.sources import File
from fedward.data.splits import make_test_mask
from fedward.data.tabular.cells import normalise_name
from fedward.data.tabular.columns import TEXT_COLUMNS, extract_features, extract_groups, extract_labels, extract_texts
from fedward.data.tabular.reader import read_table

_IMAGE_COLUMNS = ("image", "image path", "image name", "file name", "filename", "file", "path")
_PROMPT_COLUMNS = ("instruction", "prompt", "context", "input", "question")
_ANSWER_COLUMNS = ("answer", "response", "completion", "output")
_TOPIC_COLUMNS = ("topic", "label", "category", "class")


def load_texts(path: Path | None, *, label: str | None = None, columns: Sequence[str] | None = None) -> Corpus:
    table = read_table(path, label)
    return Corpus(extract_texts(table, columns), *extract_labels(table))


def read_prompts(path: Path, label: str | None, columns: Sequence[str] | None) -> PromptCorpus:
    """Read prompts with their answers or, without a column of answers, texts to continue."""
    header_names = (*_PROMPT_COLUMNS, *_ANSWER_COLUMNS, *TEXT_COLUMNS, *map(normalise_name, columns or ()))
    table = read_table(path, label, group_names=_TOPIC_COLUMNS, header_names=header_names)
    answer_names = [name for name in _ANSWER_COLUMNS if name in table.input_names][:1]
    prompt_names = columns or [name for name in _PROMPT_COLUMNS if name in table.input_names and answer_names]
    groups, topics = extract_groups(table)
    # Not stratified, because each topic may have one example.
    is_test = make_test_mask(np.zeros_like(groups), table.test_count, path)
    answers = extract_texts(table, answer_names) if answer_names else None
    return PromptCorpus(extract_texts(table, prompt_names, answer_names), answers, groups, topics, is_test)


def load_image_texts(path: Path | None, *, label: str | None = None, columns: Sequence[str] | None = None) -> Corpus:
    table = read_table(path, label)
    column = next((name for name in _IMAGE_COLUMNS if name in table.input_names), "image")
    directory = table.path if table.path.is_dir() else table.path.parent
    names, indices = table.encode_column(column)
    if "" in names:
        raise FedwardError(f"{table.locate_cell(column, '')} has no {column!r}; give a path relative to {directory}")
    images = decode_images([File(str(directory / name.replace("\\", "/")), (name,)) for name in names])
    return Corpus(extract_texts(table, columns, [column]), *extract_labels(table), torch.from_numpy(images[indices]))


def load_table(
    path: Path | None, *, label: str | None = None, columns: Sequence[str] | None = None, decimal: str | None = None
) -> TableDataset:
    table = read_table(path, label)
    x, names = extract_features(table, columns, decimal)
    return TableDataset.of(x, names, *extract_labels(table))
