"""A simulated round, beside pfl, and beside forward and backward passes alone."""

import math
import time
from contextlib import contextmanager
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F

from benchmarks.speed import pfl_rounds
from benchmarks.speed.harness import CORES, Result, require, run_in_process, time_call
from benchmarks.speed.plain.training import iterate_peer_rounds
from fedward.core.state_dicts import compute_distance
from fedward.lab.config.settings import Experiment
from fedward.lab.execution.runner import build_simulation
from fedward.lab.execution.workers import start_workers
from fedward.lab.simulation.context import get_context

# (mode, model, clients, images each, epochs, batch size, timed rounds)
CASES = [
    ("federated", "mlp", 100, 60, 5, 10, 5),
    ("federated", "cnn", 10, 600, 2, 64, 5),
    ("federated", "resnet18", 2 * CORES, 128, 2, 64, 3),
    ("peers", "cnn", 16, 320, 1, 64, 7),
    ("peers", "resnet18", 2 * max(2, CORES), 192, 1, 64, 3),
]


def measure(quick):
    for mode, model, clients, images, epochs, batch_size, rounds in CASES:
        if quick:
            clients, images, rounds = 4, 8, 1
        yield compare_sides(mode, model, clients, images, epochs, batch_size, rounds)


def compare_sides(mode, model, clients, images, epochs, batch_size, rounds):
    changes = {"data.crop": 4, "data.flip": True, "training.batch_size": batch_size}
    real = make_experiment(mode, model, clients, images, epochs).with_overrides(changes)
    # With one batch an epoch and no augmentation, no side's random numbers matter: all must reach one model.
    trial = make_experiment(mode, model, clients, 4, epochs)
    final_state, fedward_seconds, bare_seconds = run_in_process(partial(_run_fedward, trial, real, rounds))
    call = partial(_run_pfl, trial, real, rounds)
    expected_state, pfl_seconds = min(
        pfl_rounds.run_in_one_process(call), pfl_rounds.run_on_each_core(call), key=lambda side: side[1]
    )
    with use_double_precision():
        start = dict(get_context(trial).make_model().named_parameters())
        if mode == "peers":  # pfl has no peers: it does the same local training, and then a single average
            expected_state = next(iterate_peer_rounds(get_context(trial)))
    gap = compute_distance(expected_state, final_state, start) / compute_distance(start, final_state, start)
    require(gap < 1e-4, f"the reference {model} is {gap:.2g} of an update away from Fedward's")
    speed_up, efficiency = pfl_seconds / fedward_seconds, bare_seconds / fedward_seconds
    return Result(
        f"Round, {mode}, `{model}`: {clients} × {images * epochs:,} images in batches of {batch_size}",
        f"Fedward {fedward_seconds:.2f} s, pfl {pfl_seconds:.2f} s, bare {bare_seconds:.2f} s",
        f"{speed_up:.2f}× pfl, {efficiency:.0%} of bare",
        "2× pfl" if model == "mlp" else "faster than pfl, and 90% of bare",
        speed_up >= 2 if model == "mlp" else speed_up > 1 and efficiency >= 0.9,
    )


def make_experiment(mode, model, clients, images, epochs):
    client_image_count = clients * images
    probes = 0 if mode == "peers" else min(128, client_image_count // 3)  # reserved for the server
    settings = {
        "data.train_size": client_image_count + probes,
        "data.alpha": "iid",
        "clients.count": clients,
        "model.name": model,
    }
    settings |= {"training.epochs": epochs, "training.lr": 0.01, "attack.name": "none", "defence.name": "none"}
    if mode == "peers":
        settings |= {"training.momentum": 0, "training.weight_decay": 0}
    return Experiment(mode=mode, rounds=1000, evaluate_every=1000, device="cpu").with_overrides(settings)


def _run_pfl(trial, real, rounds):
    with use_double_precision():
        final_state, _ = pfl_rounds.run_rounds(trial, 1)
    return final_state, median(pfl_rounds.run_rounds(real, rounds)[1])


@contextmanager
def use_double_precision():
    """In single precision, rounding flips enough of a ResNet's ReLUs to move its update by several percent."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def _run_fedward(trial, real, rounds):
    with use_double_precision():
        (trial_simulation := build_simulation(trial, get_context(trial).make_model().state_dict())).run_round()
        final_state = (
            trial_simulation.state_dict()["models"][0] if trial.mode == "peers" else trial_simulation.get_final_model()
        )
    with start_workers(real, real.per_round) as workers:
        simulation = build_simulation(real, get_context(real).make_model().state_dict(), workers)
        images, fedward_seconds, bare = sum(map(len, simulation.context.shards)) * real.training.epochs, [], []
        run, count = (workers.map, workers.get_worker_count()) if workers else (map, 1)
        list(run(_measure_bare_throughput, [real] * count, [1] * count))  # the workers start up
        for _ in range(rounds):
            fedward_seconds.append(time_call(simulation.run_round)[0])
            steps = math.ceil(images / count / real.training.batch_size / 2)
            bare.append(images / sum(run(_measure_bare_throughput, [real] * count, [steps] * count)))
    return final_state, median(fedward_seconds), median(bare)


def _measure_bare_throughput(experiment, steps):
    """Images a second through forward and backward passes, with no data, optimiser or averaging."""
    context, size = get_context(experiment), experiment.training.batch_size
    model, x, y = context.make_model().train(), torch.randn(size, *context.dataset.input_shape), torch.arange(size) % 10
    parameters, start_time = list(model.parameters()), time.perf_counter()
    for _ in range(steps):
        torch.autograd.grad(F.cross_entropy(model(x), y), parameters)
    return size * steps / (time.perf_counter() - start_time)
