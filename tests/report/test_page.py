import pytest

from fedward import FedwardError, Verdict
from fedward.report import write_report


def test_only_earlier_report_is_overwritten(write_log, tmp_path):
    log, notes = write_log([Verdict("a", True, "fine")]), tmp_path / "notes.html"
    notes.write_text("<!DOCTYPE html>mine")
    (link := tmp_path / "link.html").symlink_to(log)
    before = log.read_bytes()
    for out in (log, link, notes, tmp_path):
        with pytest.raises(FedwardError, match="not a Fedward report"):
            write_report(log, out)
    assert (log.read_bytes(), notes.read_text()) == (before, "<!DOCTYPE html>mine")
    assert write_report(log) == tmp_path / "report.html"
    write_log([Verdict("a newcomer", True, "fine")])
    assert "a newcomer" in write_report(log).read_text(encoding="utf-8")


def test_invalid_path_is_named(write_log, tmp_path):
    log = write_log([Verdict("a", True, "fine")])
    with pytest.raises(FedwardError, match=r"no file or directory .*absent"):
        write_report(tmp_path / "absent")
    with pytest.raises(FedwardError, match="holds no run"):
        write_report(tmp_path)
    with pytest.raises(FedwardError, match="cannot write"):
        write_report(log, log / "report.html")


def test_damaged_image_file_is_named(write_study):
    study = write_study({"defence": "a"})
    (study / "runs/0/pictures.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(FedwardError, match=r"pictures\.npz is damaged"):
        write_report(study)


@pytest.mark.slow
def test_long_log_gives_small_page(write_log):
    rounds = [[Verdict(f"{n}/{r}", False, "why" * r, n, 1, evict=True) for n in range(10)] for r in range(500)]
    page = write_report(write_log(*rounds)).read_text(encoding="utf-8")
    assert len(page) < 250_000
    assert "24 of 5,000 clients" in page
    assert "first 100 of 5,000" in page


@pytest.mark.slow
def test_each_chart_has_pdf_file_and_stale_ones_are_removed(write_study, write_log):
    study = write_study({"defence": "../$\\nope{$ 模型"})
    page = write_report(study).read_text(encoding="utf-8")
    files = sorted((study / "charts").iterdir())
    assert [path.stem for path in files][:3] == ["01-attack-success-rate", "02-main-task-accuracy", "03-roc"]
    assert len(files) == page.count('alt="Chart: ') == 5
    assert all(path.read_bytes().startswith(b"%PDF") for path in files)
    (own_file := study / "charts/07-mine.pdf").write_bytes(b"%PDF mine")
    log = write_log([Verdict("a", True, "fine", 1.0)])
    write_report(log, charts=study / "charts")
    assert sorted(path.stem for path in (study / "charts").iterdir()) == ["01-run-1-each-update-s-score", "07-mine"]
    own_file.replace(study / "charts/01-run-1-each-update-s-score.pdf")
    with pytest.raises(FedwardError, match="not a Fedward report"):
        write_report(log, charts=study / "charts")
