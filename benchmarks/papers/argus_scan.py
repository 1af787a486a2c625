"""Puts each choice of the Argus authors' scan into Fedward's, and counts the findings on the same models."""

import argparse
from collections import Counter
from collections.abc import Iterator
from itertools import permutations, product

import torch

from benchmarks.detection.tables import print_table
from benchmarks.speed.plain.argus import Variant, scan
from fedward.core.records import State
from fedward.core.seeding import make_generator
from fedward.defences.argus.defence import Argus, build_scan_plan
from fedward.defences.argus.trigger_similarity import compare_triggers
from fedward.lab.config.settings import Experiment
from fedward.lab.experiment_file import read_experiment
from fedward.lab.simulation.context import ExperimentContext, get_context
from fedward.lab.simulation.decentralized import DecentralizedSimulation
from fedward.lab.simulation.tasks import pretrain_model, train_client

VARIANTS = {
    "Fedward's": Variant(),
    "Replacing the masked pixels": Variant(replaces_pixels=True),
    "A mask for each channel": Variant(masks_each_channel=True),
    "Summed energy": Variant(sums_energy=True),
    "All three, with their step and their success rate": Variant(*[True] * len(Variant._fields)),
}
_SETTINGS = ["defence.name=oracle", "clients.count=10", "attack.count=4", "data.train_size=30000", "seed=100"]
_SCAN_PERIOD, _JUDGE_COUNT, _SENDER_COUNT = 6, 3, 3


def iterate_models(experiment: Experiment, senders: list[int]) -> Iterator[tuple[int, int, State]]:
    """Run `experiment`, and yield (round, sender, trained model) in every `_SCAN_PERIOD`th round."""
    simulation = DecentralizedSimulation(experiment, pretrain_model(experiment))
    for round in range(1, experiment.rounds + 1):
        for sender in senders if round % _SCAN_PERIOD == 0 else ():
            start = simulation.state_dict()["models"][sender]
            yield round, sender, train_client(experiment, round, sender, start, {}).state
        simulation.run_round()


def count_findings(
    context: ExperimentContext, state: State, judges: list[int], round: int, variant: Variant
) -> tuple[int, int]:
    """Return how many of `judges` find a trigger in `state` that another one confirms, and how many find any."""
    argus, model, findings = Argus(), context.make_model(state).eval().requires_grad_(False), []
    for judge in judges:
        options = context.get_peer_guard_options(judge)
        x, labels = options["probes"], options["labels"]
        plan = build_scan_plan(argus, labels, len(context.dataset.classes), make_generator("scan", round, judge))
        target, success, trigger = scan(model, x, labels, x.max() - x.min(), plan, argus.step_size, variant)
        findings += [(target, trigger)] if success >= argus.threshold else []
    confirmed = set()
    for (index, (target, trigger)), (_, (other_target, other)) in permutations(enumerate(findings), 2):
        similarity, threshold = compare_triggers((trigger, ()), (other, ()))
        if target == other_target and similarity >= threshold:
            confirmed.add(index)
    return len(confirmed), len(findings)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.papers.argus_scan", description=__doc__)
    parser.add_argument("preset", help="such as fashion-peers or cifar10-peers")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    experiment = read_experiment(arguments.preset, [*_SETTINGS, *arguments.set])
    context, counts = get_context(experiment), Counter()
    honest = [node for node in range(experiment.clients.count) if node not in context.attackers]
    judges, senders = honest[:_JUDGE_COUNT], [*list(context.attackers)[:_SENDER_COUNT], *honest[-_SENDER_COUNT:]]
    for (round, sender, state), name in product(iterate_models(experiment, senders), VARIANTS):
        is_poisoned = sender in context.attackers
        confirmed_count, local_count = count_findings(context, state, judges, round, VARIANTS[name])
        counts.update({(name, is_poisoned, "confirmed"): confirmed_count, (name, is_poisoned, "local"): local_count})
    scan_count = experiment.rounds // _SCAN_PERIOD * _JUDGE_COUNT * _SENDER_COUNT
    print(f"Confirmed findings among {scan_count} scans, with the local ones in brackets.\n")
    cells = {key: f"{counts[*key, 'confirmed']} ({counts[*key, 'local']})" for key in product(VARIANTS, (True, False))}
    print_table("Scan | Poisoned | Honest", ([name, cells[name, True], cells[name, False]] for name in VARIANTS))


if __name__ == "__main__":
    main()
