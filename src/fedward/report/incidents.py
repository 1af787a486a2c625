"""Summarises what a guard's log says happened: who was flagged, since when, and whether it entered the model."""

import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from markupsafe import Markup

from fedward.core.heat_maps import deserialize_plane
from fedward.report.images import encode_heat_map
from fedward.results.summary import Record, group_pairs

MAX_INCIDENTS = 4
_MAX_COMMAND_ID_LENGTH = 72
_TARGET_FIELDS = ("target", "direction", "forced_text", "nearest_probes")


def summarise_incidents(runs: Sequence[list[Record]]) -> Record:
    """Summarise the latest run, with the earlier ones whose rounds it continues, as after a switch to enforcing."""
    verdicts = runs[-1]
    for run in reversed(runs[:-1]):
        if max(verdict["round"] for verdict in run) >= min(verdict["round"] for verdict in verdicts):
            break
        verdicts = run + verdicts
    by_client = group_pairs((v["client"], v) for v in sorted(verdicts, key=lambda verdict: verdict["round"]))
    incidents = [_summarise_client(records) for records in by_client.values() if any(map(_is_flagged, records))]
    incidents.sort(key=lambda each: (each["is_evicted"], each["is_repeated"], each["flagged_count"]), reverse=True)
    repeated = [incident for incident in incidents if incident["is_repeated"]]
    return {
        "shown": (repeated or incidents)[:MAX_INCIDENTS],
        "flagged_count": len(incidents),
        "repeated_count": len(repeated),
        "client_count": len(by_client),
        "first_round": min(verdict["round"] for verdict in verdicts),
        "last_round": max(verdict["round"] for verdict in verdicts),
        "is_enforced": verdicts[-1]["enforced"],
        "is_server": verdicts[-1]["judge"] is None,
    }


def _is_flagged(verdict: Record) -> bool:
    """Return whether a defence rejected the reply. An invalid reply, or an evicted client's, has no score."""
    return not verdict["accepted"] and (verdict["score"] is not None or verdict["evict"] or bool(verdict["detector"]))


def _was_aggregated(verdict: Record) -> bool:
    if verdict["share"] is None:  # a log of release 0.1
        return verdict["accepted"] or (not verdict["enforced"] and _is_flagged(verdict))
    return verdict["share"] > 0


def _summarise_client(verdicts: Sequence[Record]) -> Record:
    flagged = list(filter(_is_flagged, verdicts))
    first_round, is_evicted = flagged[0]["round"], any(verdict["evict"] for verdict in flagged)
    [(target, _)] = Counter(repr([v[name] for name in _TARGET_FIELDS]) for v in flagged).most_common(1)
    agreeing = [v for v in flagged if repr([v[name] for name in _TARGET_FIELDS]) == target]
    example = max(agreeing, key=lambda v: (bool(v["trigger"] or v["words"]), v["score"] or 0))
    aggregated = [verdict["round"] for verdict in verdicts if _was_aggregated(verdict)]
    since_flagged = [number for number in aggregated if number >= first_round]
    by_judge = group_pairs((verdict["judge"], _is_flagged(verdict)) for verdict in verdicts)
    client = example["client"]
    # The page truncates long text, which would leave a quote in a command open.
    is_plain_id = len(str(client)) <= _MAX_COMMAND_ID_LENGTH and str(client).isprintable()
    return {
        "client": client,
        "shell_id": shlex.quote(str(client)) if is_plain_id else "CLIENT",
        "python_id": repr(client) if is_plain_id else "client",
        "example": example,
        "image": _draw_trigger(example["trigger"]),
        "first_round": first_round,
        "last_round": flagged[-1]["round"],
        "flagged_count": len(flagged),
        "verdict_count": len(verdicts),
        "is_evicted": is_evicted,
        "is_repeated": is_evicted or any(all(pair) for flags in by_judge.values() for pair in pairwise(flags)),
        "is_cleared": verdicts[-1]["accepted"],
        "admitted_count": len(since_flagged),
        "first_admitted_round": min(since_flagged, default=None),
        "first_aggregated_round": min(aggregated, default=None),
        "removal": next((verdict for verdict in reversed(verdicts) if verdict["removal"]), None),
    }


def _draw_trigger(record: Record | None) -> Markup | None:
    with suppress(ValueError, TypeError, KeyError):  # there is none, or it is damaged
        return encode_heat_map(deserialize_plane(record or {}))
    return None
