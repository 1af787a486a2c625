"""What every row shares: fresh processes, clocks, and the form of a result."""

import ctypes
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import loky

CORES = loky.cpu_count()


class Result(NamedTuple):
    work: str
    measured: str
    ratio: str
    target: str
    is_met: bool


class ResultMismatchError(Exception):
    """Two sides did not reach the same result, so their times cannot be compared."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ResultMismatchError(message)


def time_call(work: Callable[[], Any]) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = work()
    return time.perf_counter() - start_time, result


def run_in_process(call: Callable[[], Any]) -> Any:
    """Call in a fresh process, which no other side's threads, caches or allocator settings have touched."""
    return run_in_processes([call])[0]


def run_in_processes(calls: Sequence[Callable[[], Any]], environments: Sequence[Mapping[str, str]] = ()) -> list[Any]:
    """Call each in a fresh process, all at once."""
    with tempfile.TemporaryDirectory() as directory:
        files, processes = [Path(directory, str(index)) for index in range(len(calls))], []
        try:
            for file, call, environment in zip(files, calls, environments or [{}] * len(calls), strict=True):
                file.write_bytes(pickle.dumps(call))
                command = [sys.executable, "-m", __name__, file]
                processes.append(subprocess.Popen(command, env={**os.environ, **environment}, stdout=sys.stderr))
            for process in processes:
                if process.wait():
                    raise subprocess.CalledProcessError(process.returncode, process.args)
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads(file.read_bytes()) for file in files]


def measure_peak_memory(work: Callable[[], Any]) -> tuple[int, Any]:
    """The most bytes that `work` adds to this process's resident memory. It needs Linux."""

    def read_status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, result = read_status("VmRSS"), work()
    return read_status("VmHWM") - before, result


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps(pickle.loads(file.read_bytes())()))
