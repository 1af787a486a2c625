"""Converts the memory of state format 1, which identifies detectors by index and by column."""

from collections.abc import Sequence
from typing import Any

_DETECTORS = ("patch", "blended", "noise", "absolute", "word", "phrase", "joint")
_COLUMNS_BY_COUNT = {4: _DETECTORS[:4], 2: _DETECTORS[4:6], 7: _DETECTORS}


def migrate_format_1(memory: dict[Any, Any]) -> dict[Any, Any]:
    """Return `memory` in the current format. Format 1 has no round boundaries, so each reply becomes one round."""
    if "history" not in memory:
        return memory
    migrated = {key: value for key, value in memory.items() if key not in ("history", "leads", "norms")}
    migrated["statistics"] = [
        {client: dict(zip(_COLUMNS_BY_COUNT[len(row)], row, strict=True))} for client, row in memory["history"]
    ]
    migrated["norm history"] = [[norm] for norm in memory.get("norms", [])]
    migrated["triggers"] = [_convert_trigger(lead) for lead in memory.get("leads", [])]
    migrated["suspicion"] = {
        client: {
            **{"level": record["level"], "label": record["label"], "first round": 0, "round": 0, "score": index},
            **{"detector": _DETECTORS[record["lead"][0]], "trigger": _convert_trigger(record["lead"]), "probes": ()},
        }
        for index, (client, record) in enumerate(memory.get("suspicion", {}).items())
    }
    return migrated


def _convert_trigger(fields: Sequence[Any]) -> list[Any]:
    return [_DETECTORS[fields[0]], *fields[1:]]
