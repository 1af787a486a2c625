"""Indicator's planting and scoring, beside the paper's 200 passes, on the same clients and OOD images."""

from functools import partial

from benchmarks.speed.harness import Result, run_in_process
from benchmarks.speed.plain.indicator import IndicatorServer
from fedward import Guard
from fedward.core.seeding import make_generator
from fedward.defences.indicator import Indicator
from fedward.lab.config.settings import Experiment
from fedward.lab.execution.workers import start_workers
from fedward.lab.simulation.federated import FederatedSimulation
from fedward.lab.simulation.tasks import pretrain_model
from fedward.modalities.textures import generate_images
from fedward.results.summary import summarise_run

SETTINGS = {
    "rounds": 6,
    "evaluate_every": 100,
    "data": {"alpha": 0.2},
    "clients": {"count": 13},
    "pretrain": {"epochs": 5},
    "attack": {"count": 3, "start": 3, "examples": 640, "epochs": 10, "lr": 0.01, "milestones": [2, 4, 6, 8]},
    "defence": {"name": "none"},  # each side brings its own server
}
QUICK = {"rounds": 1, "data.train_size": 400, "attack.start": 1, "attack.epochs": 1}


def measure(quick):
    experiment = Experiment(**SETTINGS, device="cpu").with_overrides(QUICK if quick else {})
    fedward, plain = run_in_process(partial(_run_both, experiment, 2 if quick else 200))
    ratio = plain["defence_seconds"] / fedward["defence_seconds"]
    yield Result(
        f"Indicator's work in a round, `cnn`: mean of the first {experiment.rounds}",
        f"Fedward {_format_metrics(fedward)}; plain {_format_metrics(plain)}",
        f"{ratio:.1f}× plain; {plain['last_seconds'] / fedward['last_seconds']:.0f}× in the last",
        "10×, with both rates at most 5 points worse",
        ratio >= 10 and fedward["tpr"] >= plain["tpr"] - 0.05 and fedward["fpr"] <= plain["fpr"] + 0.05,
    )


def _format_metrics(run):
    true_positives, false_positives = (f"{run[f'{group}_rejected']}/{run[group]}" for group in ("poisoned", "honest"))
    return f"{run['defence_seconds'] / run['rounds']:.2f} s, TPR {true_positives}, FPR {false_positives}"


def _run_both(experiment, passes):
    metrics = []
    import torch._dynamo  # noqa: F401  (the first optimiser would import it, on one side's clock)

    with start_workers(experiment, experiment.per_round) as workers:
        start = pretrain_model(experiment)
        for is_plain in (False, True):
            federation = FederatedSimulation(experiment, start, workers)
            context = federation.context
            x = context.dataset.normalise(generate_images(800, context.dataset.input_shape, make_generator("ood")))
            if is_plain:
                federation.guard = IndicatorServer(context.make_model(), x, len(context.dataset.classes), passes)
            else:
                inputs = context.get_guard_inputs(context.server_rows)
                defence = Indicator(ood=x, damping=False)  # so that both sides take the same step
                federation.guard = Guard(context.make_model(), **inputs, defence=defence, seed=0, executor=workers)
            rounds = [federation.run_round() for _ in range(experiment.rounds)]
            metrics.append(
                summarise_run(rounds, context.attackers, []) | {"last_seconds": rounds[-1]["defence_seconds"]}
            )
    return metrics
