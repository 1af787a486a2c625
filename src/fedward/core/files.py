"""Reading and writing whole files."""

import os
import secrets
from functools import partial
from pathlib import Path

from fedward.core.errors import FedwardError


def write_atomically(path: Path, content: bytes | str, *, private: bool = False) -> None:
    """Replace `path` with `content`, so that a reader sees either the old file or the complete new one.

    The file has mode 600 from its creation if `private` is set, or if it replaces one that only its owner can read.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = 0o600 if private or (path.is_file() and not path.stat().st_mode & 0o077) else 0o666
    temporary_path = path.with_name(f".{path.name}.{secrets.randbits(48)}.draft")
    try:
        with open(temporary_path, "xb", opener=partial(os.open, mode=mode)) as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files of killed writers. No other process may be writing to `directory`."""
    for temporary_path in directory.rglob(".*.[0-9]*.draft"):
        temporary_path.unlink()


def read_text(path: Path, limit: int) -> str:
    """Return the text of a UTF-8 file of at most `limit` bytes."""
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(limit + 1)
    except UnicodeDecodeError:
        raise FedwardError(f"{path} is not UTF-8 text; save it with the encoding UTF-8") from None
    except OSError as error:
        raise FedwardError(f"cannot read {path}: {error.strerror}") from None
    if len(text.encode()) > limit:
        raise FedwardError(f"{path} is over the limit of {limit:,} bytes")
    return text
