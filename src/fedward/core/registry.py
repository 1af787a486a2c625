"""Finds plug-ins by name without importing them until they are used."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.plugin_code import find_code_files, import_plugin


class Entry(NamedTuple):
    """A built-in plug-in: its import path, as `module:object`, and a summary for `fedward list`."""

    target: str
    summary: str


@dataclass(frozen=True)
class Registry:
    """The built-in plug-ins of one type. A user's own is named as `module:object`."""

    kind: str
    entries: Mapping[str, Entry]

    def check(self, name: str) -> str:
        """Return the name as it is registered, or raise. Imports nothing."""
        if ":" in name:
            return name
        normalized = name.strip().lower().replace("_", "-")
        if normalized not in self.entries:
            remedy = format_suggestion(name, self.entries) if self.entries else "name it as module:object"
            raise FedwardError(f"unknown {self.kind} {name!r}; {remedy}")
        return normalized

    def load(self, name: str) -> Any:
        """Import and return the plug-in `name`."""
        name = self.check(name)
        if name in self.entries:
            return resolve_name(self.entries[name].target)
        # A console script, unlike `python -m`, does not look in the working directory.
        if (working_directory := str(Path.cwd())) not in sys.path:
            sys.path.append(working_directory)
        try:
            import_plugin(name.partition(":")[0])
            return resolve_name(name)
        except Exception as error:  # importing runs the user's code, which may raise anything
            raise FedwardError(f"cannot load the {self.kind} {name!r}: {type(error).__name__}: {error}") from error

    def sources(self, name: str) -> list[Path]:
        """Return the source files of a user's plug-in, its own first; none for a built-in one."""
        if ":" not in name:
            return []
        self.load(name)
        return list(find_code_files(name.partition(":")[0]).values())
