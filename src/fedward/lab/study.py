"""Runs one experiment, or a study of many: defences × seeds × varied settings."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.files import remove_temporary_files
from fedward.lab.config.plugins import get_defence_keys
from fedward.lab.config.settings import Experiment
from fedward.lab.execution.identity import PluginSnapshot, describe_run
from fedward.lab.execution.jobs import Progress, Run, plan_jobs
from fedward.lab.execution.runner import build_simulation
from fedward.lab.execution.scheduler import run_jobs
from fedward.lab.execution.workers import start_workers
from fedward.lab.simulation.context import clear_contexts, get_context
from fedward.results.pooling import CONTROLS, read_results
from fedward.results.run_directory import (
    RUN_FORMAT,
    RunDirectory,
    check_output_directory,
    diff_manifests,
    read_manifest,
    write_json,
)
from fedward.results.summary import Record

MAX_RUNS = 10_000

Variant = dict[str, Any]


def _ignore_progress(label: str, done: int, total: int) -> None:
    """The default progress callback."""


def run_experiment(
    experiment: Experiment, out: str | Path, progress: Progress = _ignore_progress, *, scheduler: str | None = None
) -> Record:
    """Run one experiment in the directory `out`, or resume it there, and return its metrics.

    Args:
        progress: Called with a label, the completed steps and the total steps.
        scheduler: The address of a Dask scheduler whose workers train the clients.
    """
    clear_contexts()
    out, manifest = Path(out), _validate_run(experiment)
    run = Run(experiment, RunDirectory(out), experiment.defence_name, progress, PluginSnapshot(experiment))
    with _lock_directory(out, "run.json"):
        run.directory.ensure_manifest(manifest)
        _finish_runs([run], out, progress, scheduler)
    if run.error is not None:
        raise run.error
    return run.directory.read_result()


def run_study(
    experiment: Experiment,
    out: str | Path,
    *,
    defences: Sequence[str] = (),
    seeds: int = 1,
    vary: Mapping[str, Sequence[Any]] | None = None,
    grid: bool = False,
    progress: Progress = _ignore_progress,
    scheduler: str | None = None,
) -> list[Record]:
    """Run each defence and both controls on each seed and variant, and return the metrics of each run.

    Args:
        out: The study's directory. Its finished runs are reused. A run that fails has an `error` among its metrics.
        defences: Their names; by default, the experiment's.
        seeds: The number of seeds, counted from the experiment's.
        vary: The values to try for each dotted key.
        grid: Whether to run every combination of `vary`, instead of one factor at a time.
        progress: Called with a label, the completed steps and the total steps.
        scheduler: The address of a Dask scheduler whose workers execute the runs.
    """
    clear_contexts()
    out, vary = Path(out), dict(vary or {})
    if "defence.name" in vary:
        defences = [*defences, *map(str, vary.pop("defence.name"))]
    named = [
        experiment.with_overrides({"defence.name": name}).defence_name for name in defences or [experiment.defence_name]
    ]
    names = list(dict.fromkeys([*CONTROLS, *named]))
    variants = math.prod(map(len, vary.values())) if grid or not vary else sum(map(len, vary.values()))
    if not 0 < (count := len(names) * seeds * variants) <= MAX_RUNS:
        raise FedwardError(f"a study takes 1 to {MAX_RUNS:,} runs, and this one has {count:,}")
    runs: dict[str, Run] = {}
    manifests: dict[str, Record] = {}
    entries: list[Record] = []
    for variant in _list_variants(vary, grid):
        varied = experiment.with_overrides(variant)
        for defended in _expand_defences(varied, names):
            for seed in range(varied.seed, varied.seed + seeds):
                seeded = defended.with_overrides({"seed": seed})
                manifest = _validate_run(seeded) if seed == varied.seed else describe_run(seeded)
                slug = re.sub(r"[^a-z0-9+-]+", "-", defended.defence_name.lower())[:60]
                name = f"{slug}-{seed}-{manifest['identity'][:10]}"
                label = ", ".join([defended.defence_name, *(f"{k}={v}" for k, v in variant.items()), f"seed {seed}"])
                runs.setdefault(
                    name, Run(seeded, RunDirectory(out / "runs" / name), label, progress, PluginSnapshot(seeded))
                )
                manifests[name] = manifest
                entries.append({"name": name, "variant": _to_json(variant)})
    base = experiment.with_overrides({"seed": None, "defence": None, "defences": None}).model_dump(mode="json")
    study = {"format": RUN_FORMAT, "settings": base, "runs": entries}
    with _lock_directory(out, "study.json"):
        _check_same_study(out / "study.json", study)
        write_json(out / "study.json", study)
        for name, run in runs.items():
            run.directory.ensure_manifest(manifests[name])
        _finish_runs(list(runs.values()), out, progress, scheduler)
        for entry in entries:
            if (error := runs[entry["name"]].error) is not None:
                entry["error"] = str(error) if isinstance(error, FedwardError) else f"{type(error).__name__}: {error}"
        write_json(out / "study.json", study)
    return [metrics for _, metrics in read_results(out)]


def _list_variants(vary: Mapping[str, Sequence[Any]], grid: bool) -> list[Variant]:
    """Return the distinct variants. A duplicate's runs would be counted twice."""
    if grid or not vary:
        variants = [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]
    else:
        variants = [{key: value} for key, values in vary.items() for value in values]
    return list({repr(variant): variant for variant in variants}.values())


def _to_json(variant: Variant) -> Variant:
    """Convert paths and infinity to strings, because strict JSON has neither."""
    return json.loads(json.dumps(variant, default=str), parse_constant=str)


def _expand_defences(experiment: Experiment, names: Sequence[str]) -> Iterator[Experiment]:
    """Yield an experiment per defence, with the keys of `defence` that it has. Controls have none, so are shared."""
    keys = {name: get_defence_keys(experiment.with_overrides({"defence.name": name})) for name in names}
    shared, valid_keys = experiment.defence.options.keys(), set().union(*keys.values())
    for key in shared - valid_keys:
        raise FedwardError(f"no defence here has the setting defence.{key}; {format_suggestion(key, valid_keys)}")
    for name in names:
        changes = dict.fromkeys(f"defence.{key}" for key in shared - keys[name])
        if name in CONTROLS and experiment.probes <= experiment.default_probes:
            changes["defence.probes"] = None
        yield experiment.with_overrides({"defence.name": name, **changes})


def _validate_run(experiment: Experiment) -> Record:
    """Build the run's guards, so that an invalid setting raises before any training, and return its manifest."""
    build_simulation(experiment, get_context(experiment).make_model().state_dict())
    return describe_run(experiment)


def _check_same_study(path: Path, study: Record) -> None:
    if path.exists():
        # Validating fills in the defaults of settings that were added after the study was written.
        saved = Experiment(**read_manifest(path)["settings"]).model_dump(mode="json")
        if changed := diff_manifests({"settings": saved}, study):
            raise FedwardError(
                f"{path.parent} holds another experiment, which differs in {', '.join(changed)}; use another --out"
            )


@contextmanager
def _lock_directory(out: Path, manifest: str) -> Iterator[None]:
    check_output_directory(out, manifest)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout:
        raise FedwardError(f"another Fedward process is working in {out}") from None
    except OSError as error:
        raise FedwardError(f"cannot write to {out}: {error.strerror}") from None
    with lock:
        remove_temporary_files(out)
        yield


def _finish_runs(runs: Sequence[Run], out: Path, progress: Progress, scheduler: str | None) -> None:
    if not (runs := [run for run in runs if not run.is_finished]):
        return
    if scheduler is None:
        pool = start_workers(runs[0].experiment, max(len(runs), runs[0].experiment.per_round))
    else:
        from fedward.lab.execution.cluster import connect_cluster

        pool = connect_cluster(scheduler, progress)
    with pool as workers:
        run_jobs(plan_jobs(runs, out / "checkpoints", progress), workers)
    # A worker that dies, as for lack of memory, breaks the pool for every run. Each is retried in isolation.
    for run in runs if len(runs) > 1 else ():
        if isinstance(run.error, BrokenExecutor):
            run.error, run.is_started = None, False
            _finish_runs([run], out, progress, scheduler)
