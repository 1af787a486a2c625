"""The verdict log: one JSON object per line."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedward.core.errors import FedwardError
from fedward.core.heat_maps import serialize_plane

if TYPE_CHECKING:  # the records need torch, and a reader of logs does not
    from fedward.core.records import ClientId, Review, Verdict

LOG_FORMAT = 1


def serialize_verdict(verdict: Verdict) -> dict[str, Any]:
    """Return a verdict's JSON-serializable fields. The trigger is omitted."""
    return {
        "client": _serialize_id(verdict.client),
        "accepted": bool(verdict.accepted),
        "reason": verdict.reason,
        "score": _serialize_number(verdict.score),
        "threshold": _serialize_number(verdict.threshold),
        "target": None if verdict.target is None else int(verdict.target),
        "evict": bool(verdict.evict),
        "evidence": {name: _serialize_number(value) for name, value in verdict.evidence.items()},
        "detector": verdict.detector,
        "probes": [int(index) for index in verdict.probes],
        "words": list(map(str, verdict.words)),
        "direction": verdict.direction and int(verdict.direction),
        "forced_text": verdict.forced_text,
        "nearest_probes": [int(index) for index in verdict.nearest_probes],
    }


class VerdictLog:
    """Appends each round's verdicts to a file."""

    def __init__(self, path: str | Path, *, defence: str, enforced: bool, judge: ClientId | None) -> None:
        self._path = Path(path).expanduser().absolute()
        self._common_fields = {
            "format": LOG_FORMAT,
            "defence": defence,
            "enforced": enforced,
            "judge": None if judge is None else _serialize_id(judge),
        }
        self.last_write = range(0)  # the byte offsets of the latest write, which may have failed
        self._write("")  # an invalid path raises before any training

    def append(
        self, review: Review, digests: Mapping[ClientId, str | None], removals: Mapping[ClientId, str] | None = None
    ) -> None:
        """Write one line for each verdict, with the digest of its reply."""
        round_fields = {
            **self._common_fields,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "round": review.round,
        }
        lines = []
        for client, verdict in review.verdicts.items():
            record = {**round_fields, **serialize_verdict(verdict), "sha256": digests[client]}
            record["share"] = _serialize_number(review.weights.get(client, 0))
            if verdict.trigger is not None and not verdict.accepted:
                record["trigger"] = serialize_plane(verdict.trigger.float().numpy(force=True))
            if removals and client in removals:
                record["removal"] = removals[client]
            lines.append(json.dumps(record) + "\n")
        self._write("".join(lines))

    def undo_last_write(self) -> None:
        """Truncate the file to its size before the latest write, unless another writer has appended since."""
        with suppress(OSError):
            if self.last_write.start < self._path.stat().st_size <= self.last_write.stop:
                os.truncate(self._path, self.last_write.start)

    def _write(self, lines: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab+") as stream:
                content = lines.encode()
                if offset := stream.tell():
                    stream.seek(-1, os.SEEK_END)
                    # Terminate a line that a killed process left incomplete, or it would corrupt the next one.
                    content = content if stream.read(1) == b"\n" else b"\n" + content
                self.last_write = range(offset, offset + len(content))
                stream.write(content)
                stream.flush()
        except OSError as error:
            raise FedwardError(f"cannot write the log {self._path}: {error.strerror}") from error


def _serialize_id(client: ClientId) -> ClientId:
    return int(client) if isinstance(client, Integral) else client


def _serialize_number(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
