import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedward.core.errors import FedwardError
from fedward.data import limits
from fedward.data.load import load_dataset
from fedward.data.tabular.cells import parse_number
from fedward.data.tabular.reader import read_table
from fedward.data.vocabulary import Vocabulary

TABLE = "label,age,income,city\nyes,31,1200.5,Paris\nno,45,980.25,Rome\nyes,22,15000.75,Paris\nno,50,7.5,Rome\n"
ROWS = [[31, 1, 0, 1200.5], [45, 0, 1, 980.25], [22, 1, 0, 15000.75], [50, 0, 1, 7.5]]
TEXTS = [("good film", "pos"), ("bad film", "neg"), ("good, good", "pos"), ("bad", "neg")]
LINES = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in TEXTS)


@pytest.fixture
def load(tmp_path):
    def load(kind, content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(kind, tmp_path / name, **options)

    return load


def list_examples(dataset, read=torch.Tensor.tolist):
    pairs = (pair for part in (dataset.train, dataset.test) for pair in zip(part.x, part.y, strict=True))
    return sorted((read(x), dataset.classes[y]) for x, y in pairs)


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ", "),
        "sep=;\n" + TABLE.replace(",", ";").replace(".", ",").replace("15000", "15.000"),
        TABLE.replace("15000.75", '"$15,000.75"').replace("31", "3.1e1"),
        "Survey, 2024,,\nCategory,Sales\n\n" + TABLE.replace("\nno,45", "\n,,,\n  \nno,45") + "Total,148,17189,\n,,,\n",
        TABLE.replace("label,age,income,city", "Label ,AGE,Income,City\n,(years),(EUR),").replace(
            "Rome\ny", "ROME.\ny"
        ),
        TABLE.replace("no,50", "label,age,income,city\n No ,50"),
        "".join(f"{n or 'id'},{','.join(line.split(',')[::-1])},\n" for n, line in enumerate(TABLE.split())),
        f"```csv\n{TABLE}```\n",
    ],
)
def test_csv_dialects_give_the_same_table(load, content):
    dataset = load("table", content)
    assert dataset.columns == ("age", "city=paris", "city=rome", "income")
    assert list_examples(dataset) == sorted(zip(ROWS, ["yes", "no"] * 2, strict=True))


def test_missing_number_is_imputed_and_features_are_standardised(load):
    dataset = load("table", TABLE.replace("980.25", "n/a"), columns=["Income"])
    assert [row for row, _ in list_examples(dataset)] == [[7.5], [1200.5], [1200.5], [15000.75]]
    assert dataset.normalise(dataset.train.x).abs().flatten().tolist() == pytest.approx([1, 1])


def test_ambiguous_decimal_separator_raises(load):
    content = "label;mass\na;1,250\nb;2,500\na;3,750\nb;12\n"
    with pytest.raises(FedwardError, match=r"'1,250' on line 2 .* may be 1250 or 1\.25; set data\.decimal"):
        load("table", content)
    assert list_examples(load("table", content, decimal=","))[0] == ([1.25], "a")
    assert list_examples(load("table", content, decimal="."))[1] == ([1250], "a")


def test_three_decimals_in_a_comma_separated_file_are_decimals(load):
    assert list_examples(load("table", "label,mass\na,1.250\nb,2.500\na,3.750\nb,12\n"))[0] == ([1.25], "a")


@given(st.integers(-(10**9), 10**9))
def test_grouped_numbers_round_trip(cents):
    english = f"{cents / 100:,.2f}"
    assert parse_number(english) == {".": cents / 100}
    assert parse_number(english.translate(str.maketrans(",.", ".,"))) == {",": cents / 100}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("label,age\n", "no rows"),
        (TABLE.replace("label", "outcome"), r"no column 'label'.*'outcome'.*data\.label"),
        (TABLE.replace("980.25", "#DIV/0!"), "line 3 .* '#DIV/0!' among the numbers of 'income'"),
        (TABLE.replace("980.25", "1e999"), "line 3 .* among the numbers"),
        (TABLE.replace("980.25", '"980,25"'), "decimal point, but '980,25' on line 3"),
        (TABLE.replace("no,45", ",45"), "line 3 .* has no 'label'"),
        (TABLE.replace("Rome\ny", "Rome, Italy\ny"), "line 3 .* more cells than the header"),
        (TABLE.replace("Rome\ny", '"Rome\ny'), "line 3 .* never closed"),
        (TABLE.replace("income", "Label"), "label column 'label' twice"),
        (TABLE.replace("980.25,", ""), "line 3 .* fewer cells than the header's 4"),
        ("a,b,y\n1,2,0\n3,4\n", "line 3 .* fewer cells than the header's 3"),
        ('a,y\n"1\n\n",0\n3,4,5,6,7\n', "line 5 .* more cells than the header's 2"),
        (
            "a,y\n" + "1,-1\n2,0\n3,1\n4,2\n" * 2,
            "label -1 among 4 labels; remove those examples if they are unlabelled",
        ),
        (TABLE.replace("no,", "yes,"), "only the class 'yes'"),
        (TABLE.encode("utf-16"), "not UTF-8"),
        ("label,name\n" + "".join(f"{n % 2},n{n}\n" for n in range(201)), "201 categories, over the limit"),
    ],
    ids=range(17),
)
def test_invalid_table_error_names_the_line(load, content, message):
    with pytest.raises(FedwardError, match=message):
        load("table", content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        (
            "a.JSONL",
            "\ufeff\n" + LINES.replace("\n", "\r\n\r\n").replace('"text"', '"Text"').replace("bad f", "BAD<br>f"),
        ),
        ("a.json", json.dumps([json.loads(line) for line in LINES.splitlines()], indent=2)),
        ("a.csv", "Review;Class;id\n" + "".join(f"{text};{label};7\n" for text, label in TEXTS)),
        ("a.csv", "opinion,label\n" + "".join(f'"{text.replace(" ", chr(10))}",{label}\n' for text, label in TEXTS)),
    ],
)
def test_text_formats_give_the_same_corpus(load, name, content):
    dataset = load("text", content, name)
    decoded = list_examples(dataset, lambda ids: dataset.vocabulary.decode(ids).replace(" ", ""))
    assert decoded == [("bad", "neg"), ("badfilm", "neg"), ("goodfilm", "pos"), ("goodgood", "pos")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (LINES + '{"text": "cut', {}, "line 5 .* not valid JSON"),
        (LINES + '"text"', {}, "line 5 .* not an object"),
        (LINES + '{"text": ' + "[" * 100_000, {}, "line 5 .* not valid JSON"),
        (LINES, {"columns": ["txet"]}, "did you mean 'text'"),
        (LINES, {"decimal": ","}, r"no use for data\.decimal"),
    ],
    ids=range(5),
)
def test_invalid_json_lines_raise(load, content, options, message):
    with pytest.raises(FedwardError, match=message):
        load("text", content, "a.jsonl", **options)


def test_ag_news_reads_from_its_original_files_and_from_the_hubs(tmp_path):
    original, hub = tmp_path / "one" / "ag_news_csv", tmp_path / "two" / "ag_news"
    for directory in (original, hub):
        directory.mkdir(parents=True)
    for part, labels in (("train", [0, 1, 2, 3] * 2), ("test", [3, 1])):
        (original / f"{part}.csv").write_text("".join(f'"{n + 1}","Oil","up\\again"\n' for n in labels))
        pq.write_table(pa.table({"text": ["Oil up again"] * len(labels), "label": labels}), hub / f"{part}-0.parquet")
    for directory in (original, hub):
        dataset = load_dataset("ag-news", directory.parent)
        assert [dataset.classes[label] for label in dataset.test.y] == ["Sci/Tech", "Sports"]
        assert dataset.vocabulary.decode(dataset.train.x[0]) == "oil up again"


def test_image_paths_are_relative_to_the_table(load, tmp_path):
    (tmp_path / "scans").mkdir()
    for shade in (0, 255):
        Image.new("L", (8, 8), shade).save(tmp_path / "scans" / f"{shade}.png")
    rows = [("0", "yes", "train"), ("255", "no", "train"), ("0", "yes", "train"), ("255", "no", "Test")]
    content = "Image,Question,Answer,Split\n" + "".join(f"scans\\{n}.png,dark?,{a},{part}\n" for n, a, part in rows)
    dataset = load("image-text", content)
    (image,), (ids,) = dataset.images(dataset.raw(dataset.test.x)), dataset.tokens(dataset.test.x)
    assert (image.shape, image.min(), dataset.vocabulary.decode(ids)) == ((1, 8, 8), 1, "dark")
    with pytest.raises(FedwardError, match=r"cannot read .*7\.png"):
        load("image-text", content.replace("255", "7"))


def test_out_of_vocabulary_word_is_split_into_bigrams():
    vocabulary = Vocabulary.from_texts(["the cat", "the 猫"])
    assert vocabulary.decode(vocabulary.encode(["The CF zebra 猫 ж"], 8)[0]) == "the cf ze br a 猫 [UNK]"


def test_repeated_column_names_are_numbered_and_infinity_is_clipped(load):
    content = " Rate, Length, Length, Label\n1,10,11,a\nInfinity,20,21,b\n-inf,30,31,a\n5,40,41,b\nNaN,50,51,b\n"
    dataset = load("table", content)
    assert dataset.columns == ("length", "length.1", "rate")
    expected = [[10, 11, 1], [20, 21, 5], [30, 31, 1], [40, 41, 5], [50, 51, 3]]
    assert [row for row, _ in list_examples(dataset)] == expected


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_row_limit_error_counts_rows(load, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    pq.write_table(pa.table({"text": list("abcd"), "label": [0, 1] * 2}), stream := io.BytesIO())
    with pytest.raises(FedwardError, match="over 3 rows"):
        load("text", {"a.csv": TABLE, "a.jsonl": LINES, "a.parquet": stream.getvalue()}[name], name)


def read_rows(path, content):
    path.write_text(content, encoding="utf-8")
    rows = read_table(path).rows
    return list(zip(rows["text"].to_pylist(), rows["label"].to_pylist(), strict=True))


@pytest.mark.parametrize("separator", ["\t", "|", ",", ";"])
def test_leading_quote_in_unquoted_file_consumes_no_rows(tmp_path, separator):
    rows = [(f'"text {index}', str(index % 2)) for index in range(100)]
    content = "".join(f"{text}{separator}{label}\n" for text, label in [("text", "label"), *rows])
    assert read_rows(tmp_path / "a.tsv", content) == rows


@pytest.mark.slow
@given(st.lists(st.text('ab" ,', min_size=1).filter(lambda text: text.strip('" ')), min_size=1), st.booleans())
def test_unquoted_tsv_keeps_every_row(tmp_path_factory, texts, is_label_first):
    rows = [("text", "label"), *((text, f"class{index}") for index, text in enumerate(texts))]
    content = "".join("\t".join(row[::-1] if is_label_first else row) + "\n" for row in rows)
    actual = read_rows(tmp_path_factory.getbasetemp() / "unquoted.tsv", content)
    assert [(text.replace('"', "").strip(), label) for text, label in actual] == [
        (text.replace('"', "").strip(), label) for text, label in rows[1:]
    ]


@given(
    st.lists(st.text('ab" ,;\n'), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_quoted_file_round_trips(tmp_path_factory, texts, separator, quoting):
    rows = [(f"<{text}>", f"class{index}") for index, text in enumerate(texts)]
    writer = csv.writer(stream := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n")
    writer.writerows([("text", "label"), *rows])
    assert read_rows(tmp_path_factory.getbasetemp() / "quoted.csv", stream.getvalue()) == rows


def test_rows_that_resemble_a_header_or_totals_are_kept(load):
    dataset = load("text", "text,y\ngood,y\nbad,n\nfine,y\nunsure,maybe\npoor,n\nodd,maybe\naverage,n\n")
    assert (len(dataset.train) + len(dataset.test), dataset.classes) == (7, ("maybe", "n", "y"))


def write_splits(directory, suffix, class_names=None, **splits):
    """Write one file per split. A split of None labels has no label column."""
    for split, labels in splits.items():
        table = pa.table({"sentence": [split] * len(labels)} | ({"label": labels} if set(labels) != {None} else {}))
        if class_names:
            metadata = {"info": {"features": {"label": {"names": class_names}}}}
            table = table.replace_schema_metadata({"huggingface": json.dumps(metadata)})
        path = directory / f"{split}{suffix}"
        if suffix == ".parquet":
            pq.write_table(table, path)
        elif suffix == ".jsonl":
            path.write_text("\n".join(map(json.dumps, table.to_pylist())))
        else:
            rows = [["idx", *table.column_names], *([7, *row.values()] for row in table.to_pylist())]
            path.write_text("\n".join("\t".join(map(str, row)) for row in rows))
    return directory


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".tsv"])
@pytest.mark.parametrize("hidden_label", [-1, -1.0, "", None])
@pytest.mark.parametrize("validation_name", ["validation", "dev"])
def test_validation_split_replaces_unlabelled_test_split(root, suffix, hidden_label, validation_name):
    splits = {"train": [0, 1, 1, 0], validation_name: [1, 0], "test": [hidden_label] * 3, "unsupervised": [-1] * 2}
    dataset = load_dataset("text", write_splits(root, suffix, **splits))
    assert (dataset.classes, dataset.train.y.tolist(), dataset.test.y.tolist()) == (("0", "1"), [0, 1, 1, 0], [1, 0])


def test_holdout_replaces_unlabelled_test_split(root):
    dataset = load_dataset("text", write_splits(root, ".jsonl", train=[0, 1, -1] * 5, test=[-1] * 3))
    assert (dataset.classes, len(dataset.train), len(dataset.test)) == (("0", "1"), 8, 2)


def test_unlabelled_rows_of_a_hub_class_label_are_dropped(root):
    dataset = load_dataset("text", write_splits(root, ".parquet", ["a", "b"], train=[0, -1, 1, 0], test=[-1, 1]))
    assert (dataset.classes, dataset.train.y.tolist(), dataset.test.y.tolist()) == (("0", "1"), [0, 1, 0], [1])


@pytest.mark.parametrize("labels", [[-1, 1], [-1, 0, 1], [-2, -1, 0, 1, 2]])
def test_minus_one_is_a_class_on_a_symmetric_scale(root, labels):
    dataset = load_dataset("text", write_splits(root, ".tsv", train=labels * 2, test=labels))
    assert [int(dataset.classes[index]) for index in dataset.test.y] == labels


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("submission.csv", "id,label\n1,pos\n", r"line 2 of .*submission\.csv lacks the column 'text'"),
        ("test.csv", "text,label\na,0\nb,1\n" + "c,1\n" * 4, "share no label"),
    ],
)
def test_inconsistent_files_raise(root, name, content, message):
    (root / "train.jsonl").write_text(LINES)
    (root / name).write_text(content)
    with pytest.raises(FedwardError, match=message):
        load_dataset("text", root)
