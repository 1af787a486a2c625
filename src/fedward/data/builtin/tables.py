"""The built-in text and tabular datasets."""

from collections.abc import Sequence
from pathlib import Path

from fedward.core.errors import FedwardError
from fedward.data.builtin.source import DatasetSource, reject_path
from fedward.data.kinds import Corpus, TableDataset
from fedward.data.locate import find_named_paths
from fedward.data.prompts import PromptCorpus
from fedward.data.splits import make_holdout_mask
from fedward.data.tabular.columns import extract_labels, extract_texts
from fedward.data.tabular.loaders import read_prompts
from fedward.data.tabular.reader import read_table

_AG_NEWS = DatasetSource("ag-news", "fancyzhx/ag_news", "train.csv and test.csv of Zhang, Zhao and LeCun's ag_news_csv")


def load_ag_news(path: Path | None) -> Corpus:
    def read_files(roots: list[Path]) -> Corpus:
        table = read_table(roots[0] if len(roots) == 1 else roots[0].parent, default_header=("label", "title", "text"))
        texts = [text.replace("\\", " ") for text in extract_texts(table, None)]  # a backslash encodes a line break
        return Corpus(texts, *extract_labels(table, ("World", "Sports", "Business", "Sci/Tech")))

    return _AG_NEWS.load(path, read_files)


def load_prompts(path: Path | None, *, label: str | None = None, columns: Sequence[str] | None = None) -> PromptCorpus:
    if path and (label or columns or not find_named_paths(_AG_NEWS.name, path)):
        return read_prompts(path, label, columns)
    if label or columns:
        raise FedwardError("data.label and data.columns name the columns of a file; set data.path too")
    news = load_ag_news(path)
    return PromptCorpus(news.texts, None, news.y, news.classes, news.is_test)


def load_breast_cancer(path: Path | None) -> TableDataset:
    from sklearn import datasets

    reject_path("breast-cancer", path, "table")
    data = datasets.load_breast_cancer()
    columns, classes = data.feature_names.tolist(), data.target_names.tolist()
    return TableDataset.of(data.data, columns, data.target, classes, make_holdout_mask(data.target))
