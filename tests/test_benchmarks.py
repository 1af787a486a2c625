import subprocess
import sys
from pathlib import Path


def test_a_row_of_the_benchmarks_runs_and_its_sides_agree():
    command = [sys.executable, "-m", "benchmarks.speed", "--quick", "argus"]
    printed = subprocess.run(command, cwd=Path(__file__).parents[1], check=True, stdout=subprocess.PIPE, text=True)
    assert "× plain" in printed.stdout
