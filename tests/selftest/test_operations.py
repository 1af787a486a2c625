"""The operations page runs from top to bottom, and removes the backdoor that it plants."""

import re
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fedward.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"


@pytest.mark.slow
def test_page_takes_a_federation_from_self_test_to_recovery(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, outputs, success_rates = {}, {}, []

    def measure_attack_success():
        triggered = names["add_trigger"](names["probes"][names["y"][:128] != 0])
        return (names["model"](triggered).argmax(1) == 0).float().mean()

    for language, code in re.findall(r"```(python|sh)\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        if language == "python":
            exec(code, names)
            success_rates.append(measure_attack_success())
            continue
        for arguments in map(str.split, code.splitlines()):
            capsys.readouterr()
            monkeypatch.setattr(sys, "argv", arguments)
            with pytest.raises(SystemExit, match=r"^0$"):
                main()
            outputs[arguments[1]] = capsys.readouterr().out

    initial, _, observed, enforced = success_rates
    assert (tmp_path / "self-test.html").exists()
    assert re.search(r"^1 +c3 ", outputs["trace"], re.MULTILINE)
    assert observed > initial + 0.5
    assert enforced < initial + 0.15
    names["model"].load_state_dict(load_file("repaired.safetensors"))
    assert measure_attack_success() < initial + 0.15
