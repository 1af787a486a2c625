"""Finds a public dataset on disk, or downloads it once from the Hugging Face Hub."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from huggingface_hub import HfApi

from fedward.core.errors import FedwardError
from fedward.data.cache import get_cache_directory
from fedward.data.limits import check_size
from fedward.data.locate import find_named_paths, locate_dataset

_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class DatasetSource:
    """The locations of a public dataset's files."""

    name: str
    repository: str | None  # on the Hugging Face Hub
    original_files: str  # a description, for error messages
    system_path: Path | None = None  # where an operating system package installs it

    def load[T](self, path: Path | None, read: Callable[[list[Path]], T]) -> T:
        """Call `read` on the files at `path`, else in FEDWARD_DATA, else at `system_path`, else downloaded."""
        if path:
            return read(locate_dataset(self.name, path))
        for parent in (os.environ.get("FEDWARD_DATA"), self.system_path):
            if parent and (roots := find_named_paths(self.name, Path(parent).expanduser())):
                return read(roots)
        remedy = f"get {self.original_files}, and set data.path, or FEDWARD_DATA to a directory holding {self.name}/"
        if self.repository is None:
            raise FedwardError(f"{self.name} is not on this machine and has no download; {remedy}")
        directory = get_cache_directory() / "downloads" / self.name
        try:
            if not directory.is_dir():
                _download_parquet(self.repository, directory)
        except Exception as error:  # the Hub's client raises its HTTP library's errors, which vary by release
            cause = str(error).partition("\n")[0].rstrip(".")
            raise FedwardError(
                f"{self.name} is not on this machine, and downloading {self.repository} from the Hugging Face Hub "
                f"failed ({type(error).__name__}: {cause}). Try again when online, or {remedy}"
            ) from error
        try:
            return read([directory])
        except FedwardError as error:
            shutil.rmtree(directory, ignore_errors=True)
            raise FedwardError(
                f"the download of {self.name} was unusable and is removed; try again, or {remedy}. Cause: {error}"
            ) from error


def reject_path(name: str, path: Path | None, alternative: str) -> None:
    """Raise if the bundled dataset `name` was given a `path`, which it would ignore."""
    if path:
        raise FedwardError(f"{name} is bundled and reads no data.path; to read {path}, set data.name={alternative}")


def _download_parquet(repository: str, directory: Path) -> None:
    """Download the repository's Parquet files. `directory` is created atomically, once they are complete."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")), TemporaryDirectory(dir=directory.parent) as temporary:
        if directory.exists():  # another process held the lock and downloaded it
            return
        hub, target = HfApi(endpoint=os.environ.get("HF_ENDPOINT"), token=False), Path(temporary, "files")
        # Unlike the downloads, this call is not retried, so it fails immediately when offline.
        info = hub.dataset_info(repository, files_metadata=True, timeout=_TIMEOUT_SECONDS)
        shards = [file for file in info.siblings or () if file.rfilename.endswith(".parquet")]
        if not shards:
            raise FileNotFoundError("it has no Parquet files")
        check_size(sum(shard.size or 0 for shard in shards), repository)
        for shard in shards:
            hub.hf_hub_download(repository, shard.rfilename, repo_type="dataset", revision=info.sha, local_dir=target)
        target.rename(directory)
