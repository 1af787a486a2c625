"""Users' files of masks, series and prompts."""

from datetime import datetime, timedelta

import numpy as np
import pytest
import torch

from fedward.core.errors import FedwardError
from fedward.data.dataset import NO_TARGET
from fedward.data.load import load_dataset
from fedward.data.tabular.loaders import read_prompts

IMAGES = np.zeros((10, 5, 6), dtype=np.uint8)


def load_masks(tmp_path, values, **arrays):
    np.savez(tmp_path / "masks.npz", **{"x": IMAGES, "y": np.tile(np.resize(values, 6), (10, 5, 1)), **arrays})
    return load_dataset("scenes", tmp_path / "masks.npz")


def load_series(tmp_path, lines, **options):
    (tmp_path / "series.csv").write_text("\n".join(lines))
    return load_dataset("series", tmp_path / "series.csv", length=4, output_length=2, **options)


@pytest.mark.parametrize(
    ("values", "names", "expected"),
    [
        ([0, 1, 4], (), [0, 1, 2]),
        ([0, 255, 0], (), [0, 1, 0]),
        ([0, 128, 255], (), [0, 1, 2]),
        ([0, 1, 255], (), [0, 1, NO_TARGET]),
        ([0, -1, 1], (), [0, NO_TARGET, 1]),
        ([False, True, True], (), [0, 1, 1]),
        ([0.0, 2.0, 2.0], ("a", "b", "c"), [0, 2, 2]),
    ],
)
def test_mask_values_become_class_indices(values, names, expected, tmp_path):
    dataset = load_masks(tmp_path, values, **({"classes": names} if names else {}))
    assert (len(dataset.train), len(dataset.test)) == (8, 2)
    assert dataset.train.y[0, 0, :3].tolist() == expected


@pytest.mark.parametrize(
    ("values", "arrays", "message"),
    [
        ([0, 0.5], {}, "whole numbers"),
        ([0], {}, "must hold 2 classes, but hold 1"),
        ([0, 1], {"y": np.zeros(10)}, r"a class number per pixel, of shape \(10, 5, 6\)"),
        ([0, 1, 2], {"classes": ["a", "b"]}, "has 2 names, but the masks hold 3"),
    ],
)
def test_invalid_masks_are_rejected(values, arrays, message, tmp_path):
    with pytest.raises(FedwardError, match=message):
        load_masks(tmp_path, values, **arrays)


def test_series_are_sorted_split_in_time_and_standardised_per_site(tmp_path):
    rows = [
        f"2024-01-{day:02},{site},{day * scale}" for day in range(20, 0, -1) for site, scale in (("a", 1), ("b", -9))
    ]
    dataset = load_series(tmp_path, ["Date,Site,Load", *rows])
    days = torch.arange(1.0, 21)
    expected = (days - days[:16].mean()) / days[:16].std(correction=0)
    for group, sign in enumerate((1, -1)):
        train, test = (split[split.groups == group] for split in (dataset.train, dataset.test))
        torch.testing.assert_close(torch.cat([train.x, train.y], 1), sign * expected[:16].unfold(0, 6, 1))
        torch.testing.assert_close(test.y, sign * expected[16:].unfold(0, 2, 1))


def test_each_column_is_a_series_and_windows_with_a_gap_are_dropped(tmp_path):
    dataset = load_series(tmp_path, ["time,north,south", *(f"{n},{n},{'' if n == 2 else n}" for n in range(20))])
    assert dataset.train.groups.bincount().tolist() == [11, 8]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("date,month", "{0:%d/%m/%Y},{0.month}"),
        ("date,remarks", "{0:%m/%d/%Y %H:%M},none so far"),
        ("timestamp", "{0:%d %b %Y}"),
        ("time,day,month,year", "{0:%H:%M},{0.day},{0.month},{0.year}"),
    ],
)
def test_rows_are_sorted_by_any_form_of_time(header, row, tmp_path):
    rows = [f"{row.format(datetime(2023, 12, 20) + timedelta(hours=31 * n))},{n}" for n in range(19, -1, -1)]
    x = load_series(tmp_path, [f"{header},load", *rows]).train.x
    assert len(x) == 11
    assert (x.diff() > 0).all()


def test_single_column_is_a_series(tmp_path):
    assert len(load_series(tmp_path, ["value", *map(str, range(20))]).train) == 11


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["time,shop,value", "1,a,1", "1,b,2"], "two rows with the same"),
        (["when,sales", "May,1", "June,2"], "'when', which is not numeric"),
        (["date,value", "01/02/2024,1", "02/01/2024,1"], "may have the day or the month first"),
        (["date,value", "2024-01-01,1", "soon,1"], "line 3 .* has the date 'soon'"),
        (["time,value", "1,1", "2,2"], "too few consecutive values"),
    ],
)
def test_ambiguous_series_are_rejected(lines, message, tmp_path):
    with pytest.raises(FedwardError, match=message):
        load_series(tmp_path, lines)


@pytest.mark.parametrize(
    ("content", "texts", "answers", "topics"),
    [
        ('text\n"a; b, c"\nd; e', ["a; b, c", "d; e"], None, ("",)),
        ("Topic,Title,Text\nsport,a,b\nNews,c,d", ["a b", "c d"], None, ("News", "sport")),
        ("instruction,input,output\na,b,c\nd,,e", ["a b", "d"], ["c", "e"], ("",)),
        ("question,answer\na,b\nc,d", ["a", "c"], ["b", "d"], ("",)),
    ],
)
def test_prompt_columns(content, texts, answers, topics, tmp_path):
    (tmp_path / "texts.csv").write_text(content)
    corpus = read_prompts(tmp_path / "texts.csv", None, None)
    assert (corpus.texts, corpus.answers, corpus.topics) == (texts, answers, topics)


@pytest.mark.slow
def test_synthetic_masks_cover_exactly_the_garments():
    test = load_dataset("scenes").test
    assert (test.y > 0).equal(test.x[:, 0] >= 16)
    assert test.y.unique().tolist() == [0, 1, 2, 3, 4]
