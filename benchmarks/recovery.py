"""Measures `repair`, `evict` and `trace` after 10 and 40 poisoned rounds, among 100 clients.

An observing guard keeps the history. The attacker and an honest twin with the same data and training settings take part
in every poisoned round. The oracle is the same federation without the attacker's poisoned replies.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks.detection.rows import build_experiment
from benchmarks.detection.tables import print_table
from fedward import Guard, repair_model, trace_inputs
from fedward.core.records import State
from fedward.lab.config.settings import Experiment
from fedward.lab.simulation.context import ExperimentContext, get_context
from fedward.lab.simulation.tasks import evaluate_model, iterate_triggered_tests, pretrain_model, train_client

CLEAN_ROUNDS, INPUT_COUNT = 5, 5
_COMMON = {"clients.count": 100, "clients.per_round": 10, "attack.start": CLEAN_ROUNDS + 1, "rounds": 45}
_COMMON |= {"attack.epochs": 3, "attack.share": 0.3, "attack.milestones": []}
_TEXT = _COMMON | {"attack.examples": 200, "attack.lr": 0.02}
_IMAGES = _COMMON | {"data.train_size": 15_000, "data.test_size": 2000, "data.alpha": 0.5, "pretrain.epochs": 1}
_IMAGES |= {"training.lr": 0.03, "training.epochs": 1, "training.batch_size": 32}
_IMAGES |= {"attack.examples": 256, "attack.lr": 0.03}
DEFAULT_CASES = ["fashion-cnn/patch", "fashion-cnn/edge-case", "text/word", "fashion-mlp/semantic"]


def build_guard(context: ExperimentContext, defence: str, **options: Any) -> Guard:
    inputs = context.get_guard_inputs(context.server_rows)
    return Guard(context.make_model(), **inputs, defence=defence, seed=context.experiment.seed, **options)


def run_rounds(
    experiment: Experiment, guard: Guard, ends: list[int], *, is_oracle: bool
) -> Iterator[tuple[int, State]]:
    """Yield the number and the model of each round in `ends`."""
    context, state = get_context(experiment), pretrain_model(experiment)
    for number in range(1, max(ends) + 1):
        fixed = [*context.attackers, *context.twins] if number > CLEAN_ROUNDS else []
        sampled = context.make_rng("sampling", number).permutation(experiment.clients.count).tolist()
        clients = list(dict.fromkeys(fixed + sampled))[: experiment.per_round]
        clients = [client for client in clients if not (is_oracle and context.is_poisoning(client, number))]
        sent = guard.broadcast(state)
        state = guard.review({c: train_client(experiment, number, c, sent, {}).state for c in clients}).state
        if number in ends:
            yield number, state


def measure_case(case: str, seed: int, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield a record for each number of poisoned rounds. Training that `options.cache` holds is not repeated."""
    row, backdoor = case.split("/")
    experiment = build_experiment(row, seed, backdoor, **(_TEXT if row == "text" else _IMAGES), device=options.device)
    context, ends = get_context(experiment), [CLEAN_ROUNDS + count for count in options.poisoned_rounds]
    directory = options.cache / f"{row}-{backdoor}-{options.defence}-{seed}"
    # A semantic backdoor withholds images from the honest clients, so its oracle is another.
    oracle_directory = options.cache / f"{row}-{'semantic-' * (backdoor == 'semantic')}oracle-{seed}"
    if not all((directory / f"{end}.safetensors").exists() for end in ends):
        shutil.rmtree(directory, ignore_errors=True)
        guard = build_guard(context, options.defence, observe_only=True, history_directory=directory / "history")
        for end, _ in run_rounds(experiment, guard, ends, is_oracle=False):
            shutil.copytree(directory / "history", directory / str(end), copy_function=os.link)
            guard.save(directory / f"{end}.safetensors")
    if not options.trace_only and not all((oracle_directory / f"{end}.safetensors").exists() for end in ends):
        oracle_directory.mkdir(exist_ok=True)
        for end, state in run_rounds(experiment, build_guard(context, "none"), ends, is_oracle=True):
            save_file(
                {key: value.contiguous() for key, value in state.items()}, oracle_directory / f"{end}.safetensors"
            )

    for end in ends:
        history, [attacker] = directory / str(end), context.attackers
        states = {"poisoned": load_file(history / f"round-{end:06}" / "model.safetensors", str(context.device))}
        model = context.make_model(states["poisoned"]).eval()
        if not options.trace_only:
            states["oracle"] = load_file(oracle_directory / f"{end}.safetensors")
            states["repair"] = repair_model(history, attacker, model=model).state
            if options.defence == "contrast":
                states["evict"] = evict_client(context, directory / f"{end}.safetensors", states["poisoned"])
        record = {name: evaluate_model(experiment, state) for name, state in states.items()}
        record = {name: [result["accuracy"], result["backdoor_accuracy"]] for name, result in record.items()}
        ranking = [each.client for each in trace_inputs(history, select_inputs(context, model), model=model).clients]
        yield {"case": case, "rounds": end - CLEAN_ROUNDS, "seed": seed, **record, "rank": ranking.index(attacker) + 1}


def evict_client(context: ExperimentContext, state_file: Path, state: State) -> State:
    """Return the model after an enforcing guard with no history evicts the attacker, in a round with no replies."""
    guard = build_guard(context, "contrast")
    guard.load(state_file)
    with warnings.catch_warnings(action="ignore"):  # of honest replies from before the attack, which it has dropped
        guard.evict(context.attackers[0])
    guard.broadcast(state)
    return guard.review({}).state


@torch.no_grad()
def select_inputs(context: ExperimentContext, model: torch.nn.Module) -> torch.Tensor:
    """Return the first triggered test inputs that the model gives the attacker's label."""
    target = context.experiment.attack.target
    x = context.dataset.normalise(next(iterate_triggered_tests(context, context.test.x[context.test.y != target], ())))
    return x[(model(x).argmax(1) != target).byte().argsort(stable=True)[:INPUT_COUNT]]


def format_row(records: list[dict[str, Any]]) -> list[str]:
    cells = [records[0]["case"], str(records[0]["rounds"])]
    for name in ("poisoned", "oracle", "repair", "evict"):
        means = [100 * statistics.mean(r[name][index] for r in records) for index in (0, 1) if name in records[0]]
        cells.append(" / ".join(f"{mean:.1f}" for mean in means))
    passes = [
        r["repair"][1] <= r["oracle"][1] + 0.05 and r["repair"][0] >= r["poisoned"][0] - 0.02
        for r in records
        if "repair" in r
    ]
    firsts = [record["rank"] == 1 for record in records]
    return [*cells, *(f"{sum(flags)}/{len(flags)}" if flags else "" for flags in (passes, firsts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, help="ROW/BACKDOOR, of the detection benchmark")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the method was tuned on 100 to 103")
    parser.add_argument("--poisoned-rounds", type=int, nargs="+", default=[10, 40])
    parser.add_argument("--defence", choices=["none", "contrast"], default="none", help="contrast adds evict")
    parser.add_argument("--trace-only", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cache", type=Path, help="keeps the histories, about 250 MB a run")
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    groups = defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary_directory:
        options.cache = options.cache or Path(temporary_directory)
        for seed in options.seeds:
            for case in options.cases:
                for record in measure_case(case, seed, options):
                    print(json.dumps(record), flush=True)
                    groups[case, record["rounds"]].append(record)
    print(
        "\nAccuracy / attack success rate, in percent. The target is the oracle's rate + 5, for 2 points of accuracy.\n"
    )
    header = "Case | Poisoned rounds | Poisoned | Oracle | Repair | Evict | Repairs on target | Attacker ranked first"
    print_table(header, map(format_row, groups.values()))


if __name__ == "__main__":
    main()
