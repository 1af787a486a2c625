"""Distributes jobs over workers: a whole run to each, or one run's clients over all."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any

from fedward.lab.execution import runner
from fedward.lab.execution.jobs import Pretraining, Run
from fedward.lab.execution.workers import WorkerPool

_Job = Pretraining | Run


def run_jobs(jobs: Sequence[_Job], workers: WorkerPool | None) -> None:
    """Finish `jobs` and their dependents. A job that fails keeps its `error`, and the others continue."""
    waiting = deque(jobs)
    running: dict[Future[Any], _Job] = {}

    def release_dependents(job: _Job) -> None:
        for run in job.dependents:
            run.error = job.error
            if run.error is None:
                waiting.append(run)
            else:
                release_dependents(run)

    while waiting or running:
        worker_count = workers.get_worker_count() if workers else 1
        if workers is None or (not running and _should_parallelise_clients(waiting, worker_count)):
            with _record_error(job := waiting.popleft()):
                job.run_to_end(runner.SEGMENT_SECONDS, workers)
            release_dependents(job)
            continue
        while waiting and len(running) < worker_count:
            with _record_error(job := waiting.popleft()):
                # Each segment rebuilds its guards, so segments are short only where they balance the last runs.
                seconds = runner.SEGMENT_SECONDS * (5 if len(waiting) > worker_count else 1)
                running[workers.submit(job.make_task(seconds))] = job
            if job.error:
                release_dependents(job)
        for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:  # the timeout detects new workers
            with _record_error(job := running.pop(future)):
                job.store_result(future.result())
            if job.error or job.is_finished:
                release_dependents(job)
            else:
                # Runs finish in order, but the last few are scheduled round-robin so that they end together.
                waiting.insert(len(waiting) if len(waiting) <= worker_count else 0, job)


def _should_parallelise_clients(waiting: Sequence[_Job], worker_count: int) -> bool:
    """Return whether one run per worker would leave most workers idle."""
    job = waiting[0]
    return isinstance(job, Run) and (
        len(waiting) == 1 or 4 * len(waiting) <= min(worker_count, job.experiment.per_round)
    )


@contextmanager
def _record_error(job: _Job) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        job.error = error
