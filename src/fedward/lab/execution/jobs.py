"""The jobs of a study. Only the calling process stores their results, so a lost worker loses nothing."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fedward.core.files import write_atomically
from fedward.core.records import State
from fedward.core.serialization import read_tensors, unpack_tree, write_tensors
from fedward.lab.config.settings import Experiment
from fedward.lab.execution.identity import PluginSnapshot, describe_run, get_clean_experiment
from fedward.lab.execution.runner import RunSegment, iterate_segments, run_segment
from fedward.lab.simulation.tasks import pretrain_model
from fedward.results.run_directory import RunDirectory

Progress = Callable[[str, int, int], None]  # (label, completed steps, total steps)


@dataclass
class Pretraining:
    """The central training of a clean checkpoint."""

    experiment: Experiment
    model_file: Path
    on_finish: Callable[[], None]
    plugins: PluginSnapshot
    error: Exception | None = None
    dependents: list["Run"] = field(default_factory=list)  # the runs that start from its model

    @property
    def is_finished(self) -> bool:
        return self.model_file.exists()

    def make_task(self, seconds: float) -> Callable[[], Any]:
        return partial(pretrain_model, self.experiment)

    def run_to_end(self, seconds: float, executor: Executor | None) -> None:
        self.store_result(pretrain_model(self.experiment))

    def store_result(self, model: State) -> None:
        self.plugins.check_unchanged()
        write_tensors(self.model_file, model)
        self.on_finish()


@dataclass
class Run:
    """The rounds of one experiment."""

    experiment: Experiment
    directory: RunDirectory
    label: str
    progress: Progress
    plugins: PluginSnapshot
    checkpoint: Path = field(init=False)
    is_started: bool = False
    error: Exception | None = None
    dependents: list["Run"] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.directory.is_finished

    def make_task(self, seconds: float) -> Callable[[], Any]:
        return partial(run_segment, *self._load_arguments(), seconds)

    def run_to_end(self, seconds: float, executor: Executor | None) -> None:
        for segment in iterate_segments(*self._load_arguments(), seconds, executor):
            self.store_result(segment)

    def store_result(self, segment: RunSegment) -> None:
        self.plugins.check_unchanged()
        self.directory.append_rounds(segment.records)
        if segment.trigger_images is None:
            write_tensors(self.directory.state_file, segment.state)
        else:
            write_tensors(self.directory.model_file, segment.state)
            write_atomically(self.directory.triggers_file, segment.trigger_images)
            self.directory.write_result()
        self.progress(self.label, segment.records[-1]["round"], self.experiment.rounds)

    def _load_arguments(self) -> tuple[Experiment, State, State | None]:
        saved = read_tensors(self.directory.state_file) if self.directory.state_file.exists() else None
        if not self.is_started:
            completed_rounds = 0 if saved is None else unpack_tree(saved)["round"]
            self.directory.truncate_rounds(completed_rounds)
            self.progress(self.label, completed_rounds, self.experiment.rounds)
            self.is_started = True
        return self.experiment, read_tensors(self.checkpoint), saved


def plan_jobs(runs: Sequence[Run], directory: Path, progress: Progress) -> list[Pretraining | Run]:
    """Return the jobs that can start now. The others are dependents of the job that trains their checkpoint."""
    ready: list[Run] = []
    pretrainings: dict[str, Pretraining] = {}
    clean_runs: dict[str, Run] = {}

    def add_dependent(parent: Pretraining | Run, run: Run) -> None:
        run.checkpoint = parent.directory.model_file if isinstance(parent, Run) else parent.model_file
        (ready if parent.is_finished else parent.dependents).append(run)

    def report_progress() -> None:
        progress("clean checkpoints", sum(job.is_finished for job in untrained), len(untrained))

    for run in runs:
        clean = get_clean_experiment(run.experiment)
        name = (manifest := describe_run(clean))["identity"]
        pretrainings.setdefault(
            name, Pretraining(clean, directory / f"{name}.safetensors", report_progress, run.plugins)
        )
        if run.experiment.pretrain.rounds and name not in clean_runs:
            label = f"clean rounds, seed {clean.seed}"
            clean_runs[name] = Run(clean, RunDirectory(directory / name), label, progress, run.plugins)
            clean_runs[name].directory.ensure_manifest(manifest)
            if not clean_runs[name].is_finished:
                add_dependent(pretrainings[name], clean_runs[name])
        add_dependent(clean_runs[name] if run.experiment.pretrain.rounds else pretrainings[name], run)
    if untrained := [job for job in pretrainings.values() if job.dependents]:
        report_progress()
    return [*untrained, *ready]
