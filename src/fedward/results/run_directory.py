"""Reads and writes a run's output directory.

run.json            the format version, settings, package versions and the clients' roles
rounds.jsonl        one record for each round
state.safetensors   all that a resume needs, until the run finishes
result.json         the metrics; it is written last, so it marks a finished run
model.safetensors   the final model
pictures.npz        the trigger, and triggers that the defence recovered
"""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedward.core.errors import FedwardError
from fedward.core.files import write_atomically
from fedward.results.summary import TASK_METRICS, Record, summarise_run

RUN_FORMAT = 1

_REQUIRED_KEYS = {
    "run.json": {"identity", "defence", "settings", "attackers", "twins"},
    "study.json": {"settings", "runs"},
    "result.json": {"result"},
}


def read_manifest(path: Path) -> Record:
    """Read `run.json`, `study.json` or `result.json`, and check its format version and keys."""
    try:
        manifest = json.loads(path.read_bytes())
        is_newer = manifest["format"] > RUN_FORMAT
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise FedwardError(f"{path} is damaged, or Fedward did not write it ({error})") from None
    if is_newer:
        raise FedwardError(f"a later version of Fedward wrote {path}; upgrade to read it")
    if missing := _REQUIRED_KEYS.get(path.name, set()) - manifest.keys():
        raise FedwardError(f"{path} is damaged, or Fedward did not write it (it lacks {min(missing)!r})")
    return manifest


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")


def check_output_directory(directory: Path, manifest_name: str) -> None:
    """Raise unless `directory` is absent, is empty or contains `manifest_name`."""
    if directory.exists() and not directory.is_dir():
        raise FedwardError(f"{directory} is a file; pass a directory as --out")
    if (directory / manifest_name).exists():
        read_manifest(directory / manifest_name)
    elif any(not p.name.startswith(".") for p in directory.glob("*")):
        raise FedwardError(f"{directory} already holds other files; pass a new or empty directory as --out")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @cached_property
    def manifest(self) -> Record:
        return read_manifest(self.path / "run.json")

    @property
    def state_file(self) -> Path:
        return self.path / "state.safetensors"

    @property
    def model_file(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def triggers_file(self) -> Path:
        return self.path / "pictures.npz"

    @property
    def is_finished(self) -> bool:
        return (self.path / "result.json").exists()

    def ensure_manifest(self, manifest: Record) -> None:
        """Write `manifest` to a new directory, or check that the stored manifest has the same identity."""
        check_output_directory(self.path, "run.json")
        if not (self.path / "run.json").exists():
            write_json(self.path / "run.json", {"format": RUN_FORMAT, **manifest})
        elif self.manifest["identity"] != manifest["identity"]:
            changed = ", ".join(diff_manifests(self.manifest, manifest)) or "its inputs"
            raise FedwardError(f"{self.path} holds another experiment, which differs in {changed}; use another --out")

    def read_rounds(self) -> list[Record]:
        """Return the stored round records, without a truncated last line."""
        try:
            return [json.loads(line) for line in self._read_lines()]
        except ValueError:
            raise FedwardError(f"{self._rounds_file} is damaged") from None

    def truncate_rounds(self, round_count: int) -> None:
        """Keep the first `round_count` records. Later rounds are not in the saved state, and will run again."""
        if len(lines := self._read_lines()) < round_count:
            raise FedwardError(f"{self._rounds_file} has {len(lines)} of {round_count} rounds; use another --out")
        write_atomically(self._rounds_file, b"".join(line + b"\n" for line in lines[:round_count]))

    def append_rounds(self, records: Sequence[Record]) -> None:
        with self._rounds_file.open("a", encoding="utf-8") as stream:
            stream.writelines(json.dumps(record) + "\n" for record in records)
            stream.flush()
            os.fsync(stream.fileno())

    def read_result(self) -> Record:
        """Return the run's metrics; for an unfinished run, those of the stored rounds."""
        manifest = self.manifest
        task = manifest.get("task", "classification")
        names = {"task": task, "metric": TASK_METRICS[task]}
        if self.is_finished:
            return read_manifest(self.path / "result.json")["result"] | names
        metrics = summarise_run(
            self.read_rounds(), manifest["attackers"], manifest["twins"], manifest["settings"]["attack"]["stop"]
        )
        return {"defence": manifest["defence"], "seed": manifest["settings"]["seed"], **names, **metrics}

    def write_result(self) -> None:
        """Mark the run as finished, and delete the state that a resume would need."""
        write_json(self.path / "result.json", {"format": RUN_FORMAT, "result": self.read_result()})
        self.state_file.unlink(missing_ok=True)

    @property
    def _rounds_file(self) -> Path:
        return self.path / "rounds.jsonl"

    def _read_lines(self) -> list[bytes]:
        return self._rounds_file.read_bytes().split(b"\n")[:-1] if self._rounds_file.exists() else []


def flatten_settings(settings: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested `settings` that is not None, with its dotted key."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten_settings(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def diff_manifests(first: Record, second: Record) -> list[str]:
    """Return the dotted keys of the settings and inputs in which two manifests differ."""

    def diff_part(part: str) -> list[str]:
        a, b = (dict(flatten_settings(manifest.get(part, {}))) for manifest in (first, second))
        return [key for key in sorted(a | b) if a.get(key) != b.get(key) and key not in ("workers", "device")]

    return diff_part("settings") or [f"the content of {key}" for key in diff_part("inputs")]
