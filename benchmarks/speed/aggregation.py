"""Checks and aggregation of large replies, beside Flower's strategies. Each side gets them in its own form."""

import logging
from functools import partial
from statistics import median

import torch
from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower_strategies

from benchmarks.speed.harness import Result, measure_peak_memory, require, run_in_process, time_call
from fedward import Guard
from fedward.core.seeding import seed_global_rng
from fedward.core.state_dicts import compute_distance
from fedward.defences.baselines.multi_krum import MultiKrum
from fedward.lab.models.resnet import resnet18_wide

SHAPE = (3, 32, 32)


def measure(quick):
    count, outliers = (5, 1) if quick else (100, 5)
    (fedward, copies), flower = (
        run_in_process(partial(side, count, outliers)) for side in (_time_fedward, _time_flower)
    )
    start = dict(_build_model().named_parameters())
    description = f"{count} replies of {sum(map(torch.numel, start.values())) / 1e6:.0f} million parameters"
    for name, work, target in [
        ("mean", f"Checks, trial passes and averaging, {description}", 2),
        ("krum", "Checks, trial passes and Multi-Krum, the same replies", 5),
    ]:
        (seconds, state), (flower_seconds, expected) = fedward[name], flower[name]
        gap = compute_distance(state, expected, start) / compute_distance(start, expected, start)
        require(gap < 0.01, f"{work}: Flower's result is {gap:.1%} of an update away")
        measured = f"Fedward {seconds:.2f} s, Flower {flower_seconds:.2f} s"
        yield Result(
            work, measured, f"{flower_seconds / seconds:.1f}× Flower", f"{target}×", flower_seconds >= target * seconds
        )
    yield Result("Extra memory of that averaging", "peak resident", f"{copies:.1f} models", "at most 4", copies <= 4)


def _build_model():
    with seed_global_rng("aggregation"):
        return resnet18_wide(SHAPE, 10)


def _generate_replies(model, count, outliers):
    """Yield (state, example count) for each client. The first `outliers` are far from the rest."""
    with seed_global_rng("noise"):
        noise = {key: 1e-3 * torch.randn_like(value) for key, value in model.named_parameters()}
    for client in range(count):
        size, state = 10 if client < outliers else 1, model.state_dict()
        moved = {key: state[key].add(value.roll(client), alpha=size) for key, value in noise.items()}
        yield {key: moved[key] if key in moved else value.clone() for key, value in state.items()}, 500 + client


def _time_median(repeats, work):
    runs = [time_call(work) for _ in range(repeats)]
    return median(seconds for seconds, _ in runs), runs[0][1]


def _time_fedward(count, outliers):
    model = _build_model()
    replies, weights = (
        dict(enumerate(column)) for column in zip(*_generate_replies(model, count, outliers), strict=True)
    )

    def make_round(defence):
        # Given the input shape, a guard also runs the aggregate and each unusual reply. Flower has no such check.
        guard = Guard(model, defence=defence, input_shape=SHAPE)

        def run_round():
            guard.broadcast(model.state_dict())
            return guard.review(replies, weights=weights).state

        return run_round

    run_mean, run_krum = make_round("none"), make_round(MultiKrum(attackers=outliers, keep=count - outliers))
    results = {"mean": _time_median(3, run_mean), "krum": _time_median(3, run_krum)}
    return results, measure_peak_memory(run_mean)[0] / sum(tensor.nbytes for tensor in model.state_dict().values())


def build_flower_reply(node, state, example_count):
    return Message(
        content=RecordDict({"arrays": ArrayRecord(state), "metrics": MetricRecord({"num-examples": example_count})}),
        metadata=Metadata(1, f"reply {node}", node, 1, f"order {node}", "1", 0.0, 3600.0, "train"),
    )


def _time_flower(count, outliers):
    logging.getLogger("flwr").setLevel(logging.WARNING)
    messages = [
        build_flower_reply(client + 2, state, examples)
        for client, (state, examples) in enumerate(_generate_replies(_build_model(), count, outliers))
    ]
    krum = flower_strategies.MultiKrum(num_malicious_nodes=outliers, num_nodes_to_select=count - outliers)
    results = {}
    for name, strategy, repeats in (("mean", flower_strategies.FedAvg(), 3), ("krum", krum, 1)):
        seconds, (arrays, _) = _time_median(repeats, partial(strategy.aggregate_train, 1, messages))
        results[name] = seconds, arrays.to_torch_state_dict()
    return results
