"""Runs on Dask workers. The scheduler imports this module too, so torch is imported only by a task."""

import hashlib
import io
import os
import pickle
import shutil
import sys
import threading
import zipfile
from contextlib import chdir
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distributed import Scheduler, Worker, WorkerPlugin, get_worker

import fedward
from fedward.core.errors import FedwardError
from fedward.core.plugin_code import import_plugin

_task_lock = threading.Lock()  # tasks seed the global generator and change the working directory


class ArchivePlugin(WorkerPlugin):
    """Extracts a zip archive on each worker, including those that join or restart later."""

    def __init__(self, session: str, archive: bytes) -> None:
        self._session, self._archive = session, archive

    def setup(self, worker: Worker) -> None:
        zipfile.ZipFile(io.BytesIO(self._archive)).extractall(Path(worker.local_directory, self._session))
        self._archive = b""

    def teardown(self, worker: Worker) -> None:
        shutil.rmtree(Path(worker.local_directory, self._session), ignore_errors=True)


@dataclass
class _Pickled:
    """A pickle that Dask's own deserialization turns into its value."""

    content: bytes

    def __reduce__(self) -> Any:
        return pickle.loads, (self.content,)


def find_stale_plugins(closing_client: str, dask_scheduler: Scheduler) -> list[str]:
    """Return the plug-in names, each `fedward/CLIENT/ID`, whose client has disconnected or is `closing_client`."""
    connected = dask_scheduler.clients.keys() - {closing_client}
    names = [name for name in dask_scheduler.worker_plugins if name.startswith("fedward/")]
    return [name for name in names if name.split("/")[1] not in connected]


def read_dataset(path: Path) -> Any:
    """Unpickle the dataset that the caller uploaded. Outside a worker, or for another file, raise ValueError."""
    path.resolve().relative_to(Path(get_worker().local_directory).resolve())
    return pickle.loads(path.read_bytes())


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of the packages that determine a run's results."""
    sources = "".join(file.read_text("utf-8") for file in sorted(Path(fedward.__file__).parent.rglob("*.py")))
    versions = {
        name: version(name).partition("+")[0] for name in ("torch", "numpy", "scipy", "scikit-learn", "networkx")
    }
    return {"fedward": f"{version('fedward')} ({hashlib.sha256(sources.encode()).hexdigest()[:8]})", **versions}


def run_task(
    session: str, versions: dict[str, str], modules: frozenset[str], relocations: dict[Any, Any], task: bytes
) -> Any:
    """Run a pickled `task` in the directory of the `session`'s uploads, which include the source of `modules`."""
    worker = get_worker()
    for package, actual in get_versions().items():
        if actual != (expected := versions[package]):
            raise FedwardError(
                f"the worker at {worker.address} has {package} {actual}, not {expected}; install that and restart it"
            )
    from fedward.lab.execution.pickling import serialize
    from fedward.lab.execution.uploads import relocate_defence
    from fedward.lab.execution.workers import use_deterministic_mode

    directory = Path(worker.local_directory, session).resolve()
    inverse = {(field, copy): value for (field, value), copy in relocations.items()}
    with _task_lock, chdir(directory), use_deterministic_mode():
        _activate_session(directory, modules)
        try:
            return _Pickled(serialize(pickle.loads(task)(), partial(relocate_defence, inverse)))
        except FedwardError as error:
            raise FedwardError(f"on the worker at {worker.address}: {error}") from error
        finally:
            for module in modules & sys.modules.keys():
                import_plugin(module)  # records the source of a module that only unpickling has imported


@lru_cache(maxsize=1)
def _activate_session(directory: Path, modules: frozenset[str]) -> None:
    """All sessions import through one link, so that another session's plug-in is reloaded like an edited one."""
    from fedward.lab.execution.workers import keep_freed_memory
    from fedward.lab.simulation.context import clear_contexts

    link = directory.with_name("active-session")
    link.unlink(missing_ok=True)
    link.symlink_to(directory)
    sys.path[:] = dict.fromkeys([str(link), *sys.path])
    os.environ["FEDWARD_CACHE"] = str(directory / "fedward-cache")  # so that decoded copies are removed too
    keep_freed_memory()
    clear_contexts()
