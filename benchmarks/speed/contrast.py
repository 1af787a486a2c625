"""Contrast's cost per reply, shared work included, relative to training. Each is on one thread."""

from functools import partial
from statistics import mean, median

import torch
import torch.nn.functional as F

from benchmarks.speed.harness import Result, measure_peak_memory, run_in_processes, time_call
from benchmarks.speed.rounds import make_experiment
from fedward import Guard
from fedward.lab.execution.workers import keep_freed_memory, use_deterministic_mode
from fedward.lab.simulation.federated import FederatedSimulation
from fedward.lab.simulation.tasks import pretrain_model, train_client


def measure(quick):
    clients, images, rounds = (3, 64, 2) if quick else (10, 600, 13)
    small = make_experiment("federated", "cnn", clients, images, 2).with_overrides(
        {"defence.name": "contrast", "pretrain.epochs": 2}
    )
    # Training ten ResNets in full would take minutes, so these replies are of one step, from a new model.
    large = small.with_overrides({"model.name": "cnn" if quick else "resnet18", "training.steps": 1, "pretrain": None})
    size, timed_rounds = (32, 1) if quick else (224, 2)
    costs = run_in_processes([partial(_measure_costs, small, rounds), partial(_measure_costs, large, 1 + timed_rounds)])
    for model, target, (first, later, training) in zip(("cnn", "resnet18"), (0.2, 0.1), costs, strict=True):
        yield Result(
            f"`contrast`, `{model}`: for each of {clients} replies",
            f"{later:.3f} s ({first:.3f} s in round 1); training on {images} images for 2 epochs {training:.3f} s",
            f"{later / training:.2f} of training",
            f"at most {target}",
            later <= target * training,
        )
    (seconds, step, memory, step_memory), (many_classes, *_) = run_in_processes(
        [partial(_measure_imagenet_model, size, classes, clients, timed_rounds) for classes in (10, 1000)]
    )
    yield Result(
        f"`contrast`, ResNet-18 at {size} pixels: for each of {clients} replies",
        f"{seconds:.2f} s, {memory / 2**20:.0f} MiB; a step of batch 32 {step:.2f} s, {step_memory / 2**20:.0f} MiB",
        f"{seconds / step:.1f} steps; {memory / step_memory:.2f}× a step's memory",
        "at most 3; at most 1×",
        seconds <= 3 * step and memory <= step_memory,
    )
    yield Result(
        "The same at 1,000 classes",
        f"{many_classes:.2f} s",
        f"{many_classes / seconds:.2f}× its cost at 10",
        "at most 3×",
        many_classes <= 3 * seconds,
    )


def _measure_costs(experiment, rounds):
    """Return the seconds per reply in the first round and in the mean of the others, and those of training."""
    keep_freed_memory()
    with use_deterministic_mode():
        start = pretrain_model(experiment)
        federation = FederatedSimulation(experiment, start)
        first, *later = (federation.run_round()["defence_seconds"] / experiment.per_round for _ in range(rounds))
        train = partial(train_client, experiment.with_overrides({"training.steps": None}), 1, 0, start, {})
        return first, mean(later), median(time_call(train)[0] for _ in range(1 + rounds // 4))


def _measure_imagenet_model(size, classes, reply_count, rounds):
    """Return the seconds per reply and per training step, and the peak memory of a review and of a step."""
    import timm

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, x = timm.create_model("resnet18", num_classes=classes), torch.rand(128, 3, size, size)
    start = {key: value.clone() for key, value in model.state_dict().items()}

    def train_reply(batch_size):
        model.load_state_dict(start)
        optimiser, rows = torch.optim.SGD(model.parameters(), lr=0.01), torch.randperm(len(x))[:batch_size]
        F.cross_entropy(model(x[rows]), torch.randint(classes, (batch_size,))).backward()
        optimiser.step()
        optimiser.zero_grad()
        return {key: value.clone() for key, value in model.state_dict().items()}

    replies = {client: train_reply(8) for client in range(reply_count)}
    step_memory = measure_peak_memory(partial(train_reply, 32))[0]
    step = median(time_call(partial(train_reply, 32))[0] for _ in range(3))
    guard = Guard(model, probes=x, seed=0)

    def review_rounds():
        for _ in range(rounds):
            guard.broadcast(start)
            guard.review(replies)

    memory, (seconds, _) = measure_peak_memory(partial(time_call, review_rounds))
    return seconds / (rounds * reply_count), step, memory, step_memory
