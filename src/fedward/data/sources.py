"""Lists directories, archives and single files as one sequence of files.

Archives are read into memory and never extracted, so no member's name or link can reach the disk.
"""

import os
import re
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path, PurePosixPath
from pickle import UnpicklingError
from typing import IO

from fedward.core.errors import FedwardError
from fedward.data.limits import check_file_count, check_unpacked_size

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)


@contextmanager
def wrap_read_errors(source: object) -> Iterator[None]:
    """Convert the exceptions of any decoder to a FedwardError that names the file."""
    try:
        yield
    except FedwardError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise FedwardError(f"cannot read {source}: {error.strerror}; check the path and its permissions") from error
    except UnpicklingError as error:
        raise FedwardError(f"cannot read {source}: {error}") from error
    except Exception as error:  # a decoder may raise any type on damaged bytes
        cause = str(error).partition("\n")[0].rstrip(":.")
        raise FedwardError(
            f"cannot read {source} ({type(error).__name__}: {cause}). "
            "It is damaged, truncated or in another format; replace or remove it"
        ) from error


@dataclass(frozen=True)
class File:
    location: str  # for an archive's member, the archive's path and then the member's
    parts: tuple[str, ...]  # the path below the source
    content: bytes | None = None  # an archive's members only

    def __str__(self) -> str:
        return self.location

    @property
    def name(self) -> str:
        """The lower-case file name, which identifies the format."""
        return self.parts[-1].lower()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with (
            wrap_read_errors(self),
            Path(self.location).open("rb") if self.content is None else BytesIO(self.content) as stream,
        ):
            yield stream


def require_path(path: str | Path) -> Path:
    path = Path(path).expanduser()
    with wrap_read_errors(path):
        path.stat()
    return path


def is_archive(name: str) -> bool:
    return _ARCHIVE.search(name) is not None


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in ("__macosx", "@eadir", "thumbs.db", "desktop.ini")


def list_files(roots: Sequence[Path]) -> list[File]:
    """Return the visible files at or under `roots`, with archives unopened."""
    files = []
    for root in roots:
        prefix = (root.name,) if len(roots) > 1 else ()
        for file in _walk_directory(str(root), prefix) if root.is_dir() else [File(str(root), (root.name,))]:
            files.append(file)
            check_file_count(len(files), root)
    return sorted(files, key=lambda file: file.parts)


def _walk_directory(directory: str, parts: tuple[str, ...], ancestors: frozenset[str] = frozenset()) -> Iterator[File]:
    real = os.path.realpath(directory)
    if real in ancestors:  # a link back to a parent
        return
    with wrap_read_errors(directory), os.scandir(directory) as listing:
        entries = [entry for entry in listing if is_visible(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk_directory(entry.path, (*parts, entry.name), ancestors | {real})
        else:
            yield File(entry.path, (*parts, entry.name))


def expand_archives(files: list[File]) -> list[File]:
    """Return the archives' members if `files` holds only archives and documentation, else `files`."""
    archives = [file for file in files if is_archive(file.name)]
    if not all(is_archive(file.name) or file.name.endswith((".md", ".txt")) for file in files):
        return files
    members: list[File] = []
    for archive in archives:
        with archive.open() as stream:
            members += _read_members(archive, stream, archive.parts if len(archives) > 1 else ())
    return sorted(members, key=lambda file: file.parts)


def _read_members(archive: File, stream: IO[bytes], prefix: tuple[str, ...]) -> Iterator[File]:
    archive_size, total = Path(archive.location).stat().st_size, 0
    entries = _iterate_zip(stream) if archive.name.endswith(".zip") else _iterate_tar(stream)
    for count, (name, size, member) in enumerate(entries, 1):
        total += size
        check_unpacked_size(total, archive_size, archive)
        check_file_count(count, archive)
        parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
        if member and parts and all(map(is_visible, parts)):
            yield File(f"{archive}/{name}", prefix + parts, member.read(size))


def _iterate_zip(stream: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    with zipfile.ZipFile(stream) as archive:
        for entry in archive.infolist():
            yield entry.filename, entry.file_size, None if entry.is_dir() else archive.open(entry)


def _iterate_tar(stream: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    with tarfile.open(fileobj=stream) as archive:
        for entry in archive:
            yield entry.name, entry.size, archive.extractfile(entry) if entry.isfile() else None
        # tarfile takes a missing or garbled header for the end. A complete archive ends in a zero block,
        # and reading on past it makes the decompressor verify its checksum.
        assert archive.fileobj is not None
        trailer = archive.fileobj.read(1 << 20)
        if not trailer or any(trailer):
            raise EOFError("the archive has no end-of-archive marker")


def filter_files(files: list[File], pattern: str) -> list[File]:
    """Return the files whose lower-case name matches `pattern` in full."""
    return [file for file in files if re.fullmatch(pattern, file.name)]
