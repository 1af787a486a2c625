"""Submits tasks to the workers of a Dask scheduler."""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from fedward.core.errors import FedwardError
from fedward.lab.execution.pickling import serialize
from fedward.lab.execution.uploads import InputUploader
from fedward.lab.execution.workers import WorkerPool, keep_freed_memory, use_deterministic_mode

try:
    import dask
    import distributed

    from fedward.lab.execution.remote import ArchivePlugin, find_stale_plugins, get_versions, run_task
except ImportError as error:
    raise FedwardError(f"--scheduler needs the extra: pip install 'fedward[cluster]' ({error})") from None

CONNECT_TIMEOUT = 10  # seconds

_ADDRESS = re.compile(r"(\w+://|)((?:[\w.-]+|\[[\da-f:]+\]):\d{1,5})/*", re.IGNORECASE)


class _ClusterPool(WorkerPool):
    def __init__(self, client: distributed.Client) -> None:
        self._client, self._executor = client, client.get_executor(pure=False)
        self._session, self._uploader = f"fedward-{uuid.uuid4().hex}", InputUploader(self._upload)
        self._unfinished: set[Future[Any]] = set()

    def get_worker_count(self) -> int:
        return max(1, len(self._client.nthreads()))

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        task = serialize(partial(fn, *args, **kwargs), self._uploader.rewrite)
        uploads = frozenset(self._uploader.modules), dict(self._uploader.relocations)
        future = self._executor.submit(partial(run_task, self._session, get_versions(), *uploads), task)
        self._unfinished = {future, *(other for other in self._unfinished if not other.done())}
        return future

    def map(self, fn: Callable[..., Any], *iterables: Iterable[Any], **unused: Any) -> Iterator[Any]:
        """Limit the unfinished tasks to three per worker, because the scheduler holds a copy of each one's model.

        With at most one task per worker, each waits for an idle worker, or the scheduler may queue two on the same.
        """
        calls, futures, worker_count = list(zip(*iterables, strict=False)), [], self.get_worker_count()
        for arguments in calls:
            while len(self._unfinished) >= worker_count * (1 if len(calls) <= worker_count else 3):
                self._unfinished = wait(self._unfinished, return_when=FIRST_COMPLETED).not_done
            futures.append(self.submit(fn, *arguments))
        return (future.result() for future in futures)

    def _upload(self, archive: bytes) -> None:
        name = f"fedward/{self._client.id}/{uuid.uuid4().hex}"
        self._client.register_plugin(ArchivePlugin(self._session, archive), name=name)


class _Client(distributed.Client):
    def start(self, **options: Any) -> None:
        try:
            super().start(**options)
        except Exception:
            self.close()  # Dask leaves it open, and closing it at exit hangs
            raise


@contextmanager
def connect_cluster(address: str, progress: Callable[[str, int, int], None]) -> Iterator[WorkerPool]:
    """Yield the workers of the scheduler at `address`, once it has one. TLS comes from Dask's configuration."""
    if not (match := _ADDRESS.fullmatch(address.strip())):  # with no address, Dask would start its own cluster
        raise FedwardError(f"--scheduler takes an address such as tcp://host:8786, got {address!r:.100}")
    try:
        client = _Client(match[1].lower() + match[2], timeout=CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise FedwardError(
            f"cannot reach a Dask scheduler at {address} ({error}); start one with `dask scheduler`, "
            "and for tls:// name your certificates in Dask's configuration"
        ) from None
    keep_freed_memory()
    # Models go through the scheduler, unlike scattered data, so that it can retry the task of a lost worker.
    with client, use_deterministic_mode(), dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
        _remove_uploads(client, address)
        try:
            while not client.nthreads():
                progress("waiting for a worker", 0, 1)
                with suppress(TimeoutError):
                    client.wait_for_workers(1, timeout=5)
            yield _ClusterPool(client)
        finally:
            _remove_uploads(client, address)


def _remove_uploads(client: distributed.Client, address: str) -> None:
    """Remove the uploads of this client, and of clients that were killed."""
    try:
        if client.status != "running":
            raise ConnectionError
        for name in client.run_on_scheduler(find_stale_plugins, client.id):
            with suppress(ValueError, KeyError):  # another client has removed it
                client.unregister_worker_plugin(name)
    except OSError:
        raise FedwardError(f"the scheduler at {address} was lost; the same command resumes") from None
