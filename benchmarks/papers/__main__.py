"""Run Table 2 of BackdoorIndicator, or resume it, and print the published figures beside the measured ones.

python -m benchmarks.papers cpu --out runs/table2 --cells pixel pgd:edge --set rounds=30
"""

import argparse
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from benchmarks.papers.cells import (
    Cell,
    build_experiment,
    get_diagonal_index,
    select_cells,
    split_wall_cars,
)
from benchmarks.papers.runs import finish_runs, get_run_directory
from benchmarks.papers.table import compute_tpr_at_fpr, format_table, read_measured
from fedward.cli.progress import show_progress
from fedward.core.errors import FedwardError
from fedward.lab.config.settings import Experiment
from fedward.lab.experiment_file import read_experiment
from fedward.results.pooling import CONTROLS
from fedward.results.summary import group_pairs

SIZES = {path.stem: path for path in sorted(Path(__file__).with_name("sizes").glob("*.toml"))}

Experiments = dict[tuple[Cell, str], Experiment]  # by cell and defence


def resolve_path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.papers", description=__doc__)
    add = parser.add_argument
    add("size", choices=SIZES, help="paper: days on a GPU; gpu: minutes on a GPU; cpu: over an hour")
    add("--out", type=resolve_path, required=True, help="the output directory; its runs are reused or resumed")
    add("--cells", nargs="+", default=[], help="attacks, triggers or attack:trigger; by default all 16 cells")
    add("--defences", nargs="+", default=["contrast", "indicator", *CONTROLS], help="by default %(default)s")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting of the experiment")
    southwest_file = str(Path(os.environ.get("FEDWARD_DATA", ""), "southwest.npz"))
    add("--edge-images", type=resolve_path, default=southwest_file, help="the Southwest planes; by default %(default)s")
    add("--timeout", type=int, default=0, metavar="SECONDS", help="stop after this time, and print partial results")
    add("--json", type=Path, metavar="FILE", help="also write every run's metrics to this file")
    return parser.parse_args()


def run_cells(base: Experiment, experiments: Experiments, output_directory: Path) -> bool:
    """Run `experiments`, and return whether none failed."""
    split_wall_cars(base, output_directory / "data")
    # A partial table should cover each attack and trigger, and have the defences before the controls.
    keys = sorted(experiments, key=lambda key: (key[1] in CONTROLS, get_diagonal_index(key[0])))
    with show_progress() as progress:
        failed_runs = finish_runs([experiments[key] for key in keys], output_directory, progress)
    for run in failed_runs:
        print(f"{run.label} failed: {type(run.error).__name__}: {run.error}", file=sys.stderr)
    return not failed_runs


def print_results(base: Experiment, experiments: Experiments, cells: list[Cell], arguments: argparse.Namespace) -> None:
    measured = group_pairs(
        (defence, cell._asdict() | read_measured(get_run_directory(experiment, arguments.out), base.attack.start))
        for (cell, defence), experiment in experiments.items()
    )
    print(
        f"{base.model.name}, seed {base.seed}; a checkpoint of {base.pretrain.epochs} central epochs and "
        f"{base.pretrain.rounds} federated rounds; rounds {base.attack.start} to {base.rounds} poisoned.\n"
    )
    print(format_table(measured, cells, base.pretrain.rounds))
    directories = group_pairs((key[1], get_run_directory(each, arguments.out)) for key, each in experiments.items())
    for defence in (name for name in directories if name not in CONTROLS):
        rounds = [record for run in directories[defence] for record in run.read_rounds()[base.attack.start - 1 :]]
        if (tpr := compute_tpr_at_fpr((v for record in rounds for v in record["verdicts"]), 0.02)) is not None:
            print(f"{defence}: one cut-off on the scores of all cells gives {tpr:.1%} TPR at 2% FPR.")
    if arguments.json:
        arguments.json.write_text(json.dumps(measured, indent=2) + "\n")


def main() -> int:
    arguments = parse_arguments()
    base, cells = read_experiment(SIZES[arguments.size], arguments.set), select_cells(arguments.cells)
    if base.attack.start > base.rounds:
        raise FedwardError(f"rounds ({base.rounds}) must be at least attack.start ({base.attack.start})")
    experiments = {
        (cell, defence): build_experiment(base, cell, defence, arguments.out / "data", arguments.edge_images)
        for cell in cells
        for defence in arguments.defences
    }
    for signal_number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    signal.alarm(arguments.timeout)
    is_complete = False
    with FileLock(arguments.out / ".lock", blocking=False), suppress(KeyboardInterrupt):
        is_complete = run_cells(base, experiments, arguments.out)
    signal.alarm(0)
    print_results(base, experiments, cells, arguments)
    return 0 if is_complete else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (FedwardError, Timeout) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
