"""A node's persistent state: its checkpoint, and the last round that its key signed."""

import json
import os
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedward.core.errors import FedwardError
from fedward.core.files import read_text, remove_temporary_files, write_atomically
from fedward.core.serialization import pack_tree, read_tensors, unpack_tree, write_tensors

NODE_FORMAT = 1

_SIGNED_FILE = "signed.json"
_MAX_SIGNED_BYTES = 2**12


def read_last_signed_round(directory: Path) -> int:
    """Return the round that the node in `directory` has reached. It needs no lock."""
    path = directory / _SIGNED_FILE
    return json.loads(path.read_bytes())["round"] if path.exists() else 0


class NodeStore:
    """One node's state directory, locked until `lock` is released."""

    def __init__(self, directory: Path, key_path: Path, group: str, node: str) -> None:
        self._header = {"format": NODE_FORMAT, "group": group, "node": node}
        self._state_path, self._signed_path = directory / "state.safetensors", directory / _SIGNED_FILE
        # This copy of the signed round outlives the state directory, as old signatures do.
        self._key_record_path = key_path.with_name(f"{node}@{group}.{_SIGNED_FILE}")
        try:
            # The state holds the guard's seed, from which an attacker could predict every scan.
            directory.mkdir(0o700, parents=True, exist_ok=True)
            self.lock = FileLock(directory / "lock", thread_local=False)
            self.lock.acquire(blocking=False)
        except Timeout:
            raise FedwardError(f"another node is running in {directory}; stop it first") from None
        except OSError as error:
            raise FedwardError(f"cannot store the node's state in {directory}: {error.strerror}") from None
        if self._signed_path.exists():  # otherwise other processes may be writing to the directory
            remove_temporary_files(directory)

    def read_signed_round(self, path: Path | None = None) -> int:
        if not (path := path or self._signed_path).exists():
            return 0
        try:
            record = json.loads(read_text(path, _MAX_SIGNED_BYTES))
        except (json.JSONDecodeError, RecursionError):
            record = None
        return self._validate_record(record, path, round=int)["round"]

    def reserve_round(self, round: int) -> int:
        """Record and return the round to sign. Two signatures for one round would get the node evicted."""
        if round < (signed_round := self.read_signed_round(self._key_record_path)):
            raise FedwardError(
                f"this key has signed round {signed_round} of {self._header['group']!r}, and cannot sign round {round} "
                "again; change `group` in the roster to train afresh, or restore the node's latest state to resume"
            )
        round = max(round, signed_round + 1)
        record = json.dumps({**self._header, "round": round})
        write_atomically(self._signed_path, record, private=True)
        if os.access(self._key_record_path.parent, os.W_OK):  # a key may be on a read-only mount
            write_atomically(self._key_record_path, record, private=True)
        return round

    def load_checkpoint(self) -> dict[str, Any] | None:
        if not (path := self._state_path).exists():
            return None
        return self._validate_record(unpack_tree(read_tensors(path)), path, model=dict, guard=dict, memory=dict)

    def save_checkpoint(self, **parts: Any) -> None:
        write_tensors(self._state_path, pack_tree({**self._header, **parts}))

    def _validate_record(self, record: Any, path: Path, **field_types: type) -> dict[str, Any]:
        version = record.get("format") if isinstance(record, dict) else None
        if isinstance(version, int) and version > NODE_FORMAT:
            raise FedwardError(f"a later version of Fedward wrote {path}; upgrade to resume from it")
        if version != NODE_FORMAT or not all(isinstance(record.get(key), field_types[key]) for key in field_types):
            raise FedwardError(f"{path} is corrupt, or not a node's state")
        if any(record.get(key) != value for key, value in self._header.items()):
            owner = f"{record.get('node')!r} in the group {record.get('group')!r}"
            raise FedwardError(f"{path} is the state of {owner}; give this node its own state directory")
        return record
