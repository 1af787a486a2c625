"""Progress on standard error: bars in a terminal, and periodic lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_PRINT_INTERVAL_SECONDS = 15


@contextmanager
def show_progress() -> Iterator[Callable[[str, int, int], None]]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    bars = Progress(*columns, console=console, disable=not console.is_terminal, speed_estimate_period=600)
    tasks = {}
    last_print_time = time.monotonic()

    def update(label: str, done: int, total: int) -> None:
        nonlocal last_print_time
        if label not in tasks:
            tasks[label] = bars.add_task(label, total=total, completed=done)
        bars.update(tasks[label], completed=done)
        if bars.disable and (done == total or time.monotonic() - last_print_time > _PRINT_INTERVAL_SECONDS):
            remaining = bars.tasks[tasks[label]].time_remaining
            console.print(
                f"{label}: {done}/{total}" + (f", about {remaining:.0f} s left" if remaining else ""), soft_wrap=True
            )
            last_print_time = time.monotonic()

    # Standard output is reserved for results, so plug-ins print to standard error.
    with bars, redirect_stdout(sys.stderr):
        yield update
