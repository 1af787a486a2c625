"""The Indicator paper's round on a GPU, beside the plain baseline. With no GPU there is no row."""

from functools import partial
from statistics import median

import torch

from benchmarks.speed.harness import Result, require, run_in_process, time_call
from benchmarks.speed.plain.training import iterate_federated_rounds
from benchmarks.speed.rounds import make_experiment, use_double_precision
from fedward.core.state_dicts import compute_distance
from fedward.lab.execution.runner import build_simulation
from fedward.lab.execution.workers import start_workers
from fedward.lab.simulation.context import get_context
from fedward.lab.simulation.tasks import evaluate_model

CLIENTS, IMAGES, EPOCHS = 10, 500, 2
# (name, settings, target speed-up)
CASES = [
    ("float32", {}, 5),
    ("bfloat16", {"training.precision": "bfloat16"}, 10),
    ("float32, unequal shards", {"data.alpha": 0.9}, 5),
]
_ROUNDS = 16
_ACCURACY_TOLERANCE = 0.02


def measure(quick):
    if not torch.cuda.is_available():
        return
    plain_seconds, measurements = run_in_process(partial(_time_sides, 8 if quick else IMAGES))
    for (name, changes, target), (seconds, accuracy) in zip(CASES, measurements, strict=True):
        is_accurate = "training.precision" not in changes or accuracy >= measurements[0][1] - _ACCURACY_TOLERANCE
        yield Result(
            f"Round on {torch.cuda.get_device_name()}, `resnet18`, {name}: {CLIENTS} × {IMAGES * EPOCHS:,} images",
            f"Fedward {seconds:.2f} s, plain {plain_seconds:.2f} s; {accuracy:.1%} accuracy after {_ROUNDS} rounds",
            f"{plain_seconds / seconds:.1f}× plain",
            f"{target}×",
            plain_seconds >= target * seconds and is_accurate,
        )


def _time_sides(images):
    with use_double_precision():
        context = get_context(_make_gpu_experiment(4))
        start = context.make_model().state_dict()
        (simulation := build_simulation(context.experiment, start)).run_round()
        final_state, keys = simulation.get_final_model(), dict(context.make_model().named_parameters())
        gap = compute_distance(next(iterate_federated_rounds(context)), final_state, keys) / compute_distance(
            start, final_state, keys
        )
    require(gap < 1e-4, f"the plain baseline's model is {gap:.2g} of an update away from Fedward's")
    experiment = _make_gpu_experiment(images).with_overrides({"data.crop": 4, "data.flip": True})
    plain_seconds = _measure_median_seconds(partial(next, iterate_federated_rounds(get_context(experiment))), 4)
    return plain_seconds, [_time_fedward(experiment.with_overrides(changes)) for _, changes, _ in CASES]


def _time_fedward(experiment):
    """Return the seconds of a round, and the final accuracy."""
    with start_workers(experiment, CLIENTS) as workers:
        simulation = build_simulation(experiment, get_context(experiment).make_model().state_dict(), workers)
        seconds = _measure_median_seconds(simulation.run_round, _ROUNDS)
    return seconds, evaluate_model(experiment, simulation.get_final_model())["accuracy"]


def _make_gpu_experiment(images):
    experiment = make_experiment("federated", "resnet18", CLIENTS, images, EPOCHS)
    return experiment.with_overrides({"device": "cuda", "data.name": "benchmarks.speed.data:load_colour"})


def _measure_median_seconds(run_round, rounds):
    def run_and_synchronize():
        run_round()
        torch.cuda.synchronize()

    run_and_synchronize()
    return median(time_call(run_and_synchronize)[0] for _ in range(rounds - 1))
