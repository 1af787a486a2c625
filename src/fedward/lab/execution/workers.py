"""Local worker processes. Each task runs on one thread, so results do not depend on the number of workers."""

import ctypes
import os
import platform
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import cache

import loky
import torch

from fedward.lab.config.devices import select_device
from fedward.lab.config.settings import Experiment
from fedward.lab.execution.pickling import reduce_tensor

_IDLE_TIMEOUT = 60  # seconds; also how long a worker outlives a parent that was killed
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h

WORKER_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"),
    # A worker caches its data and models between tasks. loky would restart it for a memory leak.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
}


class WorkerPool(Executor):
    def get_worker_count(self) -> int:
        """Return how many tasks can run concurrently. On a cluster, the number changes."""
        raise NotImplementedError


class _LocalPool(loky.ProcessPoolExecutor, WorkerPool):
    def get_worker_count(self) -> int:
        return self._max_workers


@contextmanager
def use_deterministic_mode() -> Iterator[None]:
    """Use one thread and, on CUDA, only deterministic convolutions."""
    thread_count, deterministic = torch.get_num_threads(), torch.backends.cudnn.deterministic
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
        torch.backends.cudnn.deterministic = deterministic


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's memory to the kernel, which causes page faults in the next batch."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 2**25)


@contextmanager
def start_workers(experiment: Experiment, max_workers: int) -> Iterator[WorkerPool | None]:
    """Start `experiment.workers` processes, by default one per core. Yield None if this process alone suffices."""
    core_count = loky.cpu_count() if select_device(experiment.device).type == "cpu" else 1
    worker_count = min(experiment.workers or core_count, max_workers)
    keep_freed_memory()
    with use_deterministic_mode():
        if worker_count == 1:
            yield None
            return
        reducers = {torch.Tensor: reduce_tensor}
        pool = _LocalPool(worker_count, reducers, timeout=_IDLE_TIMEOUT, env=WORKER_ENVIRONMENT, initializer=_set_up)
        try:
            yield pool
        finally:
            loky.ProcessPoolExecutor.shutdown(pool, kill_workers=True)


def _set_up() -> None:
    os.dup2(2, 1)  # standard output is reserved for results, so plug-ins print to standard error
    keep_freed_memory()
    torch.backends.cudnn.deterministic = True
