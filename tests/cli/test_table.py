import pytest

from fedward.cli.table import print_table

METRICS = {"accuracy": 0.846, "backdoor_accuracy": 0.72, "defence_seconds": 40.1}
COUNTS = {"poisoned": 9, "poisoned_rejected": 6, "honest": 63, "honest_rejected": 21}
RESULTS = [
    {"defence": defence, "variant": {"attack.trigger": trigger}, **METRICS, **COUNTS}
    for trigger in ("pixel", "warp")
    for defence in ("none", "indicator")
]


@pytest.fixture
def render_table(monkeypatch, capsys):
    def render(width, *, is_terminal):
        monkeypatch.setenv("COLUMNS", str(width))
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
        print_table(RESULTS)
        return capsys.readouterr().out

    return render


def test_narrow_terminal_gets_one_table_per_setting(render_table):
    _, *tables = render_table(80, is_terminal=True).split("attack.trigger=")
    assert [table.split()[0] for table in tables] == ["pixel", "warp"]
    assert [(table.count("indicator"), table.count("(21/63)")) for table in tables] == [(1, 2), (1, 2)]


@pytest.mark.parametrize(("width", "is_terminal"), [(200, True), (80, False)])
def test_wide_terminal_or_pipe_gets_one_line_per_row(render_table, width, is_terminal):
    rows = [line.split()[:2] for line in render_table(width, is_terminal=is_terminal).splitlines() if "%" in line]
    assert rows == [[f"attack.trigger={run['variant']['attack.trigger']}", run["defence"]] for run in RESULTS]
