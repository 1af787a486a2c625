"""The wrappers pass `history_directory` to their guard."""

import pytest
from integrations.test_flower import build_nodes, build_strategy, run_rounds
from integrations.test_nvflare import Workflow, build_site

from fedward.recovery.history import History

pytestmark = pytest.mark.slow


def count_replies(directory):
    return [(entry.round, len(entry.replies)) for entry in History(directory).read_entries()]


def test_flower_keeps_each_round(tmp_path):
    run_rounds(build_strategy("FedAvg"), build_nodes(), 2, defence="none", history_directory=tmp_path)
    assert count_replies(tmp_path) == [(1, 4), (2, 4)]


def test_nvflare_keeps_each_round(tmp_path):
    workflow = Workflow(tmp_path, history_directory=tmp_path / "history")
    for _ in range(2):
        workflow.run_round({"a": build_site(0.1), "b": build_site(0.2)})
    assert count_replies(tmp_path / "history") == [(1, 2), (2, 2)]
