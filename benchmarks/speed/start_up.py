"""Commands that must answer without loading torch."""

import re
import subprocess
import sys
from functools import partial

from benchmarks.speed.harness import Result, require, time_call

COMMANDS = {"--help": 0, "list": 0, "run tiny --set rouns=1": 2}  # with their exit codes


def measure(quick):
    times, loading = [], 0
    for command, code in COMMANDS.items():
        arguments = [sys.executable, "-X", "importtime", "-m", "fedward", *command.split()]
        seconds, process = time_call(partial(subprocess.run, arguments, capture_output=True, text=True))
        require(process.returncode == code, f"`fedward {command}` exited with {process.returncode}")
        times.append(f"{seconds:.2f} s")
        loading += bool(re.search(r"\| +torch$", process.stderr, re.MULTILINE))
    work = "`fedward --help`, `list`, a misspelt setting"
    yield Result(work, ", ".join(times), f"{loading} of {len(COMMANDS)} import torch", "none", not loading)
