"""Runs the table's experiments. Those of one defence share the rounds before the attack."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedward.core.records import State
from fedward.core.serialization import pack_tree, read_tensors
from fedward.lab.config.settings import Experiment
from fedward.lab.execution.identity import PluginSnapshot, compute_fingerprint, describe_run
from fedward.lab.execution.jobs import Progress, Run, plan_jobs
from fedward.lab.execution.runner import RunSegment, build_simulation
from fedward.lab.execution.scheduler import run_jobs
from fedward.lab.execution.workers import start_workers
from fedward.results.run_directory import RunDirectory
from fedward.results.summary import group_pairs


@dataclass
class WarmUp(Run):
    """The rounds before `attack.start`, which are stored as the first segment of each of `runs`."""

    runs: Sequence[Run] = ()

    @property
    def is_finished(self) -> bool:
        return all(run.directory.state_file.exists() for run in self.runs)

    def make_task(self, seconds: float) -> Callable[[], RunSegment]:
        return partial(run_warm_up, self.experiment, read_tensors(self.checkpoint))

    def run_to_end(self, seconds: float, executor: Executor | None) -> None:
        self.store_result(run_warm_up(self.experiment, read_tensors(self.checkpoint), executor))

    def store_result(self, segment: RunSegment) -> None:
        for run in self.runs:
            run.directory.truncate_rounds(0)
            run.store_result(segment)


def run_warm_up(experiment: Experiment, checkpoint: State, executor: Executor | None = None) -> RunSegment:
    simulation = build_simulation(experiment, checkpoint, executor)
    records = [simulation.run_round() for _ in range(experiment.attack.start - 1)]
    # An evaluation depends on the trigger, so it cannot be shared.
    records = [{key: record[key] for key in ("round", "seconds", "defence_seconds", "verdicts")} for record in records]
    return RunSegment(records, pack_tree(simulation.state_dict()))


def get_run_directory(experiment: Experiment, output_directory: Path) -> RunDirectory:
    """Return the run's directory. Its name has a digest of the settings, so changed settings start a new run."""
    settings = experiment.model_dump(mode="json", exclude_defaults=True, exclude={"workers", "device", "defences"})
    digest = compute_fingerprint([settings, [experiment.defences.get(name) for name in experiment.defence_names]])
    name = f"{experiment.defence_name}-{experiment.attack.name}-{experiment.attack.trigger}-{digest[:8]}"
    return RunDirectory(output_directory / "runs" / name)


def finish_runs(experiments: Sequence[Experiment], output_directory: Path, progress: Progress) -> list[Run]:
    """Run or resume `experiments`, which differ only in attack, trigger and defence. Return the runs that failed."""
    runs = []
    for directory, experiment in {get_run_directory(e, output_directory): e for e in experiments}.items():
        directory.ensure_manifest(describe_run(experiment))
        if not directory.is_finished:
            runs.append(Run(experiment, directory, directory.path.name, progress, PluginSnapshot(experiment)))
    if runs:
        with start_workers(runs[0].experiment, max(len(runs), runs[0].experiment.per_round)) as workers:
            for jobs in (_plan_warm_ups(runs), runs):
                run_jobs(plan_jobs(jobs, output_directory / "checkpoints", progress), workers)
    return [run for run in runs if run.error]


def _plan_warm_ups(runs: Sequence[Run]) -> list[Run]:
    """Return one `WarmUp` for each defence, for its runs that have no saved state."""
    new_runs = [run for run in runs if run.experiment.attack.start > 1 and not run.directory.state_file.exists()]
    return [
        WarmUp(first.experiment, first.directory, first.label, first.progress, first.plugins, runs=[first, *others])
        for first, *others in group_pairs((run.experiment.defence_name, run) for run in new_runs).values()
    ]
