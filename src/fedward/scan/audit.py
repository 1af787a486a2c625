"""Judges update files against the reference that they were trained from."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, Literal

from torch import nn

from fedward.core.errors import FedwardError
from fedward.core.records import Verdict
from fedward.core.seeding import derive_seed
from fedward.data.sources import is_visible, require_path, wrap_read_errors
from fedward.defences.contrast.server import Contrast
from fedward.guard.server import Guard
from fedward.inference.runner import Forward, ModelRunner
from fedward.scan.buffers import fold_statistics, promote_buffers
from fedward.scan.files import require_file
from fedward.scan.shards import get_checkpoint_stem, group_checkpoints
from fedward.scan.updates import RoundFiles
from fedward.tasks import TaskChoice

MIN_UPDATES = 3  # the fewest in which one poisoned update is a minority
MAX_UPDATES = 1000  # in one round


class _ScanContrast(Contrast):
    keeps_contributions = False  # a scan repairs nothing


def scan(
    model: nn.Module,
    reference: str | Path,
    updates: Iterable[str | Path],
    *,
    probes: Any = None,
    input_shape: Sequence[int] | None = None,
    input_range: tuple[float, float] | None = None,
    task: TaskChoice = None,
    forward: Forward | None = None,
    reply_format: Literal["state", "delta"] = "state",
    passes: int = 1,
    seed: int | None = None,
    required: Collection[str] | None = None,
) -> list[Verdict]:
    """Scan one round's client updates for backdoors. The model is not changed.

    Args:
        model: The architecture.
        reference: The checkpoint that all the updates were trained from.
        updates: The checkpoints. A tensor that one lacks is taken from the reference.
        probes: As for `Guard`.
        input_shape: As for `Guard`.
        input_range: As for `Guard`.
        task: As for `Guard`.
        forward: As for `Guard`.
        reply_format: "delta" if the updates are differences from the reference.
        passes: The number of independent reviews. The most suspect verdict decides.
        seed: By default it is derived from the updates, so a scan is repeatable but no sender can predict it.
        required: The keys that the reference must hold; the model supplies the rest. By default, all parameters.

    Returns:
        A verdict on each checkpoint, in order, with its path as `client`. The shards of one checkpoint get one
        verdict. A checkpoint that cannot be read or does not match the model is rejected without a score.
    """
    names = {require_file(update): str(update) for update in _check_path_list(updates)}
    paths = {names[path]: path for path in group_checkpoints(names)}
    (verdicts,) = _scan_files(
        model,
        [(require_file(reference), paths)],
        probes=probes,
        input_shape=input_shape,
        input_range=input_range,
        task=task,
        forward=forward,
        reply_format=reply_format,
        passes=passes,
        seed=seed,
        required=required,
    )
    return [replace(verdict, client=name, evict=False) for name, verdict in verdicts.items()]


def scan_rounds(
    model: nn.Module, reference: str, directories: Iterable[str | Path], **options: Any
) -> dict[str, list[Verdict]]:
    """Scan consecutive rounds, and accumulate each client's evidence over them.

    Args:
        model: The architecture.
        reference: The name of the reference checkpoint in each directory, with or without its suffix.
        directories: One per round, in order. Every other entry is an update, named after its client.
        options: The keyword arguments of `scan`.

    Returns:
        Each client's verdicts in round order, with the update's path as `client`. A verdict has `evict` set if the
        evidence up to its round would make a guard evict the client.
    """
    files, pooled = [list_round(path, reference) for path in _check_path_list(directories)], defaultdict(list)
    for verdicts in _scan_files(model, files, **options):
        for client, verdict in verdicts.items():
            pooled[client].append(verdict)
    return dict(pooled)


def list_round(directory: str | Path, reference: str) -> tuple[Path, dict[str, Path]]:
    """Return the reference in a round's directory, and each client's update."""
    paths: dict[str, Path] = {}
    with wrap_read_errors(directory := require_path(directory)):
        if not directory.is_dir():
            raise FedwardError(f"{directory} is not a directory; each round needs one")
        entries = sorted(path for path in directory.iterdir() if is_visible(path.name))
    for path in group_checkpoints(entries):
        if (other := paths.setdefault(get_checkpoint_stem(path), path)) != path:
            raise FedwardError(f"{other} and {path} name the same client; keep one update per client in a round")
    if (reference_path := paths.pop(get_checkpoint_stem(Path(reference)), None)) is None:
        raise FedwardError(f"{directory} has no reference named {reference!r}; each round needs its own")
    return require_file(reference_path), {client: require_file(path) for client, path in paths.items()}


def get_most_severe_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    """Return a rejection if there is one, and among those the verdict furthest above its threshold."""

    def get_severity(verdict: Verdict) -> tuple[bool, bool, float]:
        excess = math.inf if verdict.score is None or verdict.threshold is None else verdict.score - verdict.threshold
        return verdict.evict, not verdict.accepted, excess

    return max(verdicts, key=get_severity)


def _scan_files(
    model: nn.Module,
    files: Sequence[tuple[Path, Mapping[str, Path]]],
    *,
    reply_format: str = "state",
    passes: int = 1,
    seed: int | None = None,
    required: Collection[str] | None = None,
    **inputs: Any,
) -> list[dict[str, Verdict]]:
    """Return the verdicts by client for each round, given as (reference, updates by client)."""
    if passes < 1:
        raise FedwardError(f"passes must be at least 1, got {passes}")
    if reply_format not in ("state", "delta"):
        raise FedwardError(f"reply_format must be 'state' or 'delta', got {reply_format!r}")
    if (update_count := max((len(updates) for _, updates in files), default=0)) > MAX_UPDATES:
        raise FedwardError(f"{update_count:,} updates are over the limit of {MAX_UPDATES:,}; scan them in groups")
    model = ModelRunner(model).model
    rounds = [RoundFiles(model, *paths, required, reply_format == "delta") for paths in files]
    # A guard id is a hash of the client's updates, so neither file names nor their order can affect a verdict.
    histories = defaultdict(list)
    for index, round in enumerate(rounds):
        round.summarise_updates()
        for client, digests in round.digests.items():
            histories[client].append((index, *digests.values()))
    ids = {client: f"{derive_seed(*history):020}" for client, history in histories.items()}
    results = [{c: [Verdict(c, False, error)] for c, error in round.errors.items()} for round in rounds]
    _check_update_count(rounds, results)

    # Detectors use the reference's buffers, so updates with buffers of their own get a second review that uses those.
    trained_buffers = set().union(*(round.trained_buffers for round in rounds))
    has_own_buffers = bool(trained_buffers or any(round.median_statistics for round in rounds))
    reviews = list(product(range(passes), sorted({False, has_own_buffers})))
    # A review has one model of each file, so that a file with many cannot dominate the calibration.
    model_count = max(len(digests) for round in rounds for digests in round.digests.values())
    for model_index, (number, own_buffers) in product(range(model_count), reviews):
        guard = Guard(
            promote_buffers(model, trained_buffers if own_buffers else ()),
            defence=_ScanContrast(false_alarm_rate=Contrast().false_alarm_rate / len(reviews)),
            observe_only=True,  # nothing is clipped or repaired
            eviction="approve",  # a client's later updates are still scored
            seed=derive_seed(*(sorted(set(ids.values())) if seed is None else [seed]), number),
            **inputs,
        )
        for round, verdicts in zip(rounds, results, strict=True):
            for client, verdict in _review_round(guard, round, ids, model_index, own_buffers):
                verdicts.setdefault(client, []).append(verdict)
        _check_update_count(rounds, results)
    return [
        {c: replace(get_most_severe_verdict(verdicts[c]), client=str(path)) for c, path in round.paths.items()}
        for round, verdicts in zip(rounds, results, strict=True)
    ]


def _review_round(
    guard: Guard, round: RoundFiles, ids: Mapping[str, str], model_index: int, own_buffers: bool
) -> Iterator[tuple[str, Verdict]]:
    """Stream one model of each file to `guard`, and yield (client, verdict) for the files that have `model_index`."""
    reference = round.read_reference()
    statistics = round.median_statistics if own_buffers else {}
    keys = list(guard.broadcast(reference | statistics))
    prefixes = {client: list(digests)[min(model_index, len(digests) - 1)] for client, digests in round.digests.items()}
    reply_ids: dict[str, str] = {}  # by digest, so that copies of an update count once
    with guard.start_review() as review:
        for client in sorted(prefixes, key=ids.__getitem__):
            if (digest := round.digests[client][prefixes[client]]) not in reply_ids:
                reply_ids[digest] = ids[client]
                models, _ = round.read_update(round.paths[client], reference)
                state = fold_statistics(round.model, models[prefixes[client]], statistics)
                review.add_reply(reply_ids[digest], {key: state[key] for key in keys})
        verdicts = review.finish().verdicts
    for client, digests in round.digests.items():
        verdict = verdicts[reply_ids[digests[prefixes[client]]]]
        reason = verdict.reason.replace(f"the reply of {verdict.client!r}", str(round.paths[client]))
        reason = reason.replace("this reply", "this update") + round.notes[client]
        if own_buffers and not verdict.accepted:
            reason += "; found with the update's own buffers"
        if len(digests) > 1:
            reason += f"; of the file's {len(digests)} models, the one under {prefixes[client]!r} is the most suspect"
        if model_index < len(digests):
            yield client, replace(verdict, reason=reason, accepted=verdict.accepted and not verdict.evict)


def _check_path_list(paths: Iterable[str | Path]) -> Iterable[str | Path]:
    if isinstance(paths, str | Path):
        raise FedwardError(f"pass a list of paths, not the single path {str(paths)!r}")
    return paths


def _check_update_count(rounds: Sequence[RoundFiles], results: Sequence[Mapping[str, Sequence[Verdict]]]) -> None:
    """Raise if too few distinct, trained updates are free of a verdict without a score."""
    usable, errors = set(), ""
    for round, verdicts in zip(rounds, results, strict=True):
        for client in round.paths:
            if error := next((v.reason for v in verdicts.get(client, ()) if v.score is None), None):
                errors += f"\n  unusable: {error}"
            else:
                usable |= {round.get_main_digest(client)} & round.trained_digests
    if len(usable) < MIN_UPDATES:
        raise FedwardError(
            f"too few updates to calibrate on: {len(usable)}, and a scan needs at least {MIN_UPDATES}. Add "
            f"{MIN_UPDATES - len(usable)} or more that were trained from the same reference, such as other clients' "
            "from that round, or your own on clean data. Copies of an update or of the reference do not count." + errors
        )
