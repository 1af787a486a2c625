"""The history directory: a description of the model, and a subdirectory for each round. No name holds a client id."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.core.files import read_text, write_atomically
from fedward.core.records import ClientId, State
from fedward.core.serialization import pack_tree, read_tensors, unpack_tree, write_tensors
from fedward.core.state_dicts import move_tensor

HISTORY_FORMAT = 1
DEFAULT_HISTORY_LIMIT = 2**33

_DESCRIPTION, _INDEX = "fedward-history.safetensors", "round.json"
_MODEL, _BROADCAST = "model.safetensors", "broadcast.safetensors"
_ENTRY_NAME = re.compile(r"round-([0-9]{6,})")
# With the temporary files of a writer that was killed.
_OWN_FILE = re.compile(r"(\.)?(round\.json|(model|broadcast|reply-[0-9]+)\.safetensors)(?(1)\.[0-9]+\.draft)")
_MAX_INDEX_BYTES = 2**28
_HEADER_BYTES_PER_TENSOR = 160  # an upper bound for safetensors, besides the key


class StoredReply(BaseModel):
    """A reply that was aggregated. `first_round` is the earliest in which its client may have changed the model."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    client: str | int
    share: float
    first_round: int


class Entry(BaseModel):
    """One round. `start` and `result` are the digests of the model before and after it."""

    model_config = ConfigDict(strict=True)

    round: int
    start: str
    result: str = ""
    replies: list[StoredReply] = Field(default_factory=list)
    removed: list[str | int] = Field(default_factory=list)
    name: str = Field(default="", exclude=True)  # of its subdirectory


class History:
    """Reads a history directory."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).expanduser().absolute()

    def read_description(self) -> dict[str, Any]:
        if not (path := self.directory / _DESCRIPTION).is_file():
            raise FedwardError(f"{self.directory} is not a history; pass the history_directory of a guard")
        description = unpack_tree(read_tensors(path))
        if not isinstance(description, dict) or description.get("format") != HISTORY_FORMAT:
            raise FedwardError(f"a later version of Fedward wrote {path}, or it is damaged; upgrade to read it")
        return description

    def read_entries(self, next_entry: Entry | None = None) -> list[Entry]:
        """Return the rounds that led to the latest model, or to the start of `next_entry`, oldest first.

        This omits the rounds that a rollback or a retry abandoned, and those of other runs.
        """
        paths = (self.directory / name / _INDEX for name in self._list_entry_names())
        entries = [*(_read_entry(path) for path in paths if path.is_file()), *([next_entry] if next_entry else [])]
        parents: list[int] = []
        producers: dict[str, int] = {}  # the index of the round that produced a model, or -1, by the model's digest
        for index, entry in enumerate(entries):
            # Without a matching digest, the caller changed the model between two consecutive rounds.
            is_consecutive = index and entries[index - 1].round + 1 == entry.round
            parents.append(producers.setdefault(entry.start, index - 1 if is_consecutive else -1))
            producers[entry.result] = index
        ancestors, index = [], parents[-1] if next_entry else len(entries) - 1
        while index >= 0:
            ancestors.append(entries[index])
            index = parents[index]
        return ancestors[::-1]

    def get_model_path(self, entry: Entry) -> Path:
        """Return the file of the model after a round, which has the keys that the caller broadcast."""
        return self.directory / entry.name / _MODEL

    def read_state(self, entry: Entry, index: int | None, like: State) -> dict[str, Tensor]:
        """Return the reply at `index`, or with None the broadcast, on the device and with the shapes of `like`."""
        path = self.directory / entry.name / (_BROADCAST if index is None else _get_reply_name(index))
        state, device = read_tensors(path), next(iter(like.values())).device
        if any(key in like and tensor.shape != like[key].shape for key, tensor in state.items()):
            raise FedwardError(f"{path} does not have the shapes of the model")
        return {key: move_tensor(tensor, device) for key, tensor in state.items()}

    def _list_entry_names(self) -> list[str]:
        paths = (path for path in self.directory.glob("round-*") if path.is_dir() and not path.is_symlink())
        return sorted((path.name for path in paths if _ENTRY_NAME.fullmatch(path.name)), key=_get_entry_number)


class HistoryWriter(History):
    """Appends rounds, and deletes the oldest to stay within `limit` bytes. It counts and deletes only its own files."""

    def __init__(self, directory: str | Path, limit: int) -> None:
        super().__init__(directory)
        self.limit = limit
        try:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise FedwardError(f"cannot create history_directory {self.directory}: {error.strerror}") from error
        if (self.directory / _DESCRIPTION).exists():
            self.read_description()
        elif names := self._list_entry_names():
            raise FedwardError(
                f"{self.directory} holds {names[0]} but is not a history; pass another history_directory"
            )
        else:
            self.write_description({})
        self._sizes: dict[str, int] = {}

    def write_description(self, description: dict[str, Any]) -> None:
        write_tensors(self.directory / _DESCRIPTION, pack_tree({**description, "format": HISTORY_FORMAT}))

    def append_entry(self, entry: Entry, model: State, broadcast: State, replies: Iterable[State]) -> bool:
        """Write a round, one reply at a time, and return whether it fits within the limit."""
        index = json.dumps(entry.model_dump())
        size = len(index) + estimate_size(model) + (1 + len(entry.replies)) * estimate_size(broadcast)
        try:
            available = self.limit - size - (self.directory / _DESCRIPTION).stat().st_size
            if available < 0:
                return False
            names = self._list_entry_names()
            self._sizes = {name: self._sizes.get(name) or self._measure_entry(name) for name in names}
            excess = sum(self._sizes.values()) - available
            for name in names:
                if excess <= 0:
                    break
                excess -= self._sizes.pop(name)
                self._delete_entry(name)
            # The number is the round's, unless a restart or a retry has repeated it.
            name = f"round-{max(entry.round, _get_entry_number(names[-1]) + 1 if names else 0):06}"
            (path := self.directory / name).mkdir(0o700)
            try:
                write_tensors(path / _MODEL, model)
                write_tensors(path / _BROADCAST, broadcast)
                for number, reply in enumerate(replies):
                    write_tensors(path / _get_reply_name(number), reply)
                write_atomically(path / _INDEX, index, private=True)  # this commits the round
            except BaseException:
                self._delete_entry(name)
                raise
        except OSError as error:
            raise FedwardError(f"cannot write to history_directory {self.directory}: {error.strerror}") from error
        return True

    def _list_files(self, name: str) -> list[Path]:
        """Return a round's own files, with the index first."""
        paths = (
            path for path in (self.directory / name).iterdir() if _OWN_FILE.fullmatch(path.name) and path.is_file()
        )
        return sorted(paths, key=lambda path: path.name != _INDEX)

    def _measure_entry(self, name: str) -> int:
        return sum(path.stat().st_size for path in self._list_files(name))

    def _delete_entry(self, name: str) -> None:
        for path in self._list_files(name):
            path.unlink()
        with suppress(OSError):  # it holds other files
            (self.directory / name).rmdir()


def find_replies(entries: Sequence[Entry], client: ClientId) -> list[tuple[Entry, int]]:
    """Return each round and index of a client's replies that no later round has removed from the model."""
    start = max((number for number, entry in enumerate(entries) if client in entry.removed), default=0)
    return [
        (each, index) for each in entries[start:] for index, reply in enumerate(each.replies) if reply.client == client
    ]


def estimate_size(state: State) -> int:
    """Return an upper bound on the size of a state's file, in bytes."""
    return sum(tensor.nbytes + len(key.encode()) + _HEADER_BYTES_PER_TENSOR for key, tensor in state.items())


def _get_entry_number(name: str) -> int:
    return int(name.removeprefix("round-"))


def _get_reply_name(index: int) -> str:
    return f"reply-{index}.safetensors"


def _read_entry(path: Path) -> Entry:
    try:
        return Entry.model_validate(json.loads(read_text(path, _MAX_INDEX_BYTES)) | {"name": path.parent.name})
    except (ValueError, TypeError, RecursionError):
        raise FedwardError(
            f"{path} is damaged; restore it, or delete it to omit that round and all before it"
        ) from None
