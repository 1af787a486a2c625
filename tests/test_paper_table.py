import pytest
import torch

from benchmarks.papers.cells import CELLS, Cell, get_diagonal_index, select_cells
from benchmarks.papers.runs import finish_runs, get_run_directory
from benchmarks.papers.table import compute_tpr_at_fpr, format_table, read_measured, read_published
from fedward.core.errors import FedwardError
from fedward.core.serialization import read_tensors
from fedward.lab.experiment_file import read_experiment
from fedward.lab.study import run_experiment
from fedward.results.run_directory import RunDirectory


def test_cells_are_selected_by_attack_trigger_or_both():
    assert len(select_cells([])) == 16
    assert select_cells(["pgd:edge", "vanilla:pixel"]) == [("vanilla", "pixel"), ("pgd", "edge")]
    assert len(select_cells(["pgd", "edge"])) == 7
    with pytest.raises(FedwardError, match="'edge:pgd' matches no cell"):
        select_cells(["edge:pgd"])


def test_first_diagonal_has_each_attack_and_trigger():
    attacks, triggers = zip(*sorted(CELLS, key=get_diagonal_index)[:4], strict=True)
    assert len(set(attacks)) == len(set(triggers)) == 4


def test_published_figures_have_the_papers_means():
    assert "| mean |  | 63.5 | 72.4 / 24.1 / 15.2 |" in format_table({}, CELLS, clean_rounds=0)
    assert read_published(Cell("vanilla", "pixel"), clean_rounds=1200)["tpr"] == pytest.approx(0.992)


def test_tpr_at_fpr_uses_the_margin_over_the_threshold():
    def build_verdict(poisoned, score, threshold=0):
        return {"poisoned": poisoned, "score": score, "threshold": threshold, "accepted": False}

    honest = [build_verdict(False, score) for score in range(100)]
    poisoned = [
        build_verdict(True, 97),
        build_verdict(True, 97.5),
        build_verdict(True, 99, 5),
        build_verdict(True, None),
    ]
    assert compute_tpr_at_fpr(honest + poisoned, 0.02) == 0.5
    assert compute_tpr_at_fpr(honest, 0.02) is None


def test_unfinished_run_is_marked_and_counts_only_poisoned_rounds(tmp_path):
    def make_record(*verdicts):
        keys = ("client", "poisoned", "accepted")
        verdicts = [dict(zip(keys, verdict, strict=True), judge=None, evict=False) for verdict in verdicts]
        return {"seconds": 0, "defence_seconds": 0, "verdicts": verdicts}

    directory = RunDirectory(tmp_path)
    directory.append_rounds([make_record((1, False, False)), make_record((0, True, False), (1, False, True))])
    records = [read_measured(directory, attack_start=2), read_measured(RunDirectory(tmp_path / "absent"), 2)]
    rows = format_table({"indicator": records}, CELLS[:2], clean_rounds=0).splitlines()[2:5]
    assert [row.split(" | ")[2] for row in rows] == ["100.0 / 0.0 / – *", "– / – / – *", "100.0 / 0.0 / – *"]


@pytest.mark.slow
def test_shared_warm_up_gives_the_same_run_as_its_own(tmp_path):
    changes = ["rounds=3", "attack.start=3", "workers=1", "pretrain.epochs=0", "training.steps=1", "attack.epochs=1"]
    changes += ["defence.name=indicator", "defence.passes=1", "defence.ood_size=40", "data.test_size=20"]
    first = read_experiment("tiny", changes)
    second = first.with_overrides({"attack.name": "pgd", "attack.trigger": "blend", "trigger": None})
    assert finish_runs([first, second], tmp_path / "table", lambda *_: None) == []
    run_experiment(second, tmp_path / "single")
    shared, single = get_run_directory(second, tmp_path / "table"), RunDirectory(tmp_path / "single")
    assert [r["verdicts"] for r in shared.read_rounds()] == [r["verdicts"] for r in single.read_rounds()]
    torch.testing.assert_close(read_tensors(shared.model_file), read_tensors(single.model_file), rtol=0, atol=0)
