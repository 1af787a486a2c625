import csv

import pytest

from fedward.report import write_tables


def read_tables(study):
    write_tables(study)
    with (study / "results.csv").open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream)), (study / "results.tex").read_text(encoding="utf-8").splitlines()


def test_csv_lists_each_run_and_latex_pools_them(write_study):
    runs = [{"seed": 0, "backdoor": 0.1}, {"seed": 1, "backdoor": 0.3}, {"seed": 2, "round_count": 1, "error": "died"}]
    lines, latex = read_tables(write_study(*({"defence": "a", "variant": {"shift": -1}, **run} for run in runs)))
    assert [[line[key] for key in ("shift", "seed", "status", "backdoor_accuracy", "error")] for line in lines] == [
        ["-1", "0", "finished", "0.1", ""],
        ["-1", "1", "finished", "0.3", ""],
        ["-1", "2", "failed", "", "died"],
    ]
    assert latex[-3] == (
        r"shift=-1 & a & 2 & 90.0\% $\pm$ 0.0 & 20.0\% $\pm$ 14.1 & 50.0\% (2/4) & 0.0\% (0/28) & 2.0 s"
        r" & failed: died \\"
    )


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1"])
def test_no_csv_cell_is_formula(write_study, formula):
    [line], _ = read_tables(write_study({"defence": formula, "variant": {formula: formula}}))
    assert line["defence"] == line["'" + formula] == "'" + formula


def test_latex_commands_are_escaped(write_study):
    _, latex = read_tables(write_study({"defence": "[a_b]\\input{x}$%&#~^\n"}))
    assert latex[-3].startswith(
        r"{[}a\_b]\textbackslash{}input\{x\}\$\%\&\#\textasciitilde{}\textasciicircum{}\textbackslash{}n & 90.0\%"
    )


def test_csv_has_auroc_of_each_finished_run(write_study):
    records, _ = read_tables(write_study({"defence": "a"}, {"defence": "a", "seed": 1, "round_count": 3}))
    # One poisoned score is above all 14 honest ones, and the other is above 10.
    assert float(records[0]["auroc"]) == pytest.approx(24 / 28)
    assert records[1]["auroc"] == ""


def test_matrix_has_row_for_each_attack_and_column_for_each_defence(write_study):
    success_rates = {"pgd": (0.9, 0.02, 0.25), "vanilla": (0.1, 0.02, 0.05)}
    study = write_study(
        *(
            {"defence": defence, "backdoor": rate, "variant": {"attack.name": attack}, "attack": {"name": attack}}
            for attack, rates in success_rates.items()
            for defence, rate in zip(("none", "oracle", "multi-krum+flame"), rates, strict=True)
        )
    )
    write_tables(study)
    markdown, latex = ((study / name).read_text("utf-8").splitlines() for name in ("matrix.md", "matrix.tex"))
    note = "the attack did not work (Multi-Krum + FLAME)"
    assert markdown[2:6] == [
        "| Attack | Trigger | No defence | Oracle | Multi-Krum + FLAME | Note |",
        "| --- | --- | ---: | ---: | ---: | --- |",
        "| PGD | Pixel | 90.0 / 90.0 | 2.0 / 90.0 | 25.0 / 90.0 |  |",
        f"| Vanilla | Pixel | 10.0 / 90.0 | 2.0 / 90.0 | 5.0 / 90.0 | {note} |",
    ]
    assert markdown[-2] == "| PGD | Pixel | 50.0 / 0.0 | 50.0 / 0.0 | 50.0 / 0.0 |  |"
    assert latex[5] == r"PGD & Pixel & 90.0 / 90.0 & 2.0 / 90.0 & 25.0 / 90.0 &  \\"


def test_matrix_escapes_markdown_and_keeps_other_settings(write_study):
    write_tables(study := write_study({"defence": "m:a|<b>", "variant": {"data.alpha": "[x](y)\n"}, "round_count": 1}))
    assert (study / "matrix.md").read_text("utf-8").splitlines()[2:5:2] == [
        r"| Attack | Trigger | Setting | m:a\|\<b\> | Note |",
        r"| Vanilla | Pixel | data.alpha=\[x\](y)\\n | – / – | 1 of 1 runs unfinished (m:a\|\<b\>) |",
    ]
