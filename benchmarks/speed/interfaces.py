"""The CPU time of each interface that users call, relative to a plain `Guard.review` of the same replies.

Each `prepare_*` function converts a workload to its interface's input format, and returns the call to time. That call
constructs the guard and runs one round.
"""

import copy
import json
import logging
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import networkx as nx
import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContextManager
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.app_constant import AppConstants
from safetensors.torch import save_file
from torch import nn

from benchmarks.speed.aggregation import build_flower_reply
from benchmarks.speed.harness import Result, require, run_in_process
from fedward import Guard, PeerGuard, run_self_test
from fedward.data.load import load_dataset
from fedward.defences import DEFAULT_DEFENCE
from fedward.integrations.flower import GuardedStrategy
from fedward.integrations.nvflare import GuardedAggregator
from fedward.lab.models.builder import build_model
from fedward.network import Node
from fedward.network.founding import write_group
from fedward.report import write_report
from fedward.scan import scan

NODE_COUNT = 3  # of the networked group, in which all nodes are neighbours
LOG_ROUNDS = 100


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    probes: torch.Tensor
    replies: dict[int, dict[str, torch.Tensor]]
    logged_clients: int  # per round, in the verdict log of `report`
    defence: str = DEFAULT_DEFENCE

    @property
    def options(self):
        return {"probes": self.probes, "defence": self.defence, "seed": 0}


def build_workload(*, is_large, reply_count):
    """Return the `cnn`, or an MLP of 11 million parameters, with replies that were trained on the bundled sample."""
    torch.manual_seed(0)
    dataset = load_dataset("fashion-sample").train
    x, y = dataset.x / 255, dataset.y
    if is_large:
        hidden = [layer for _ in range(4) for layer in (nn.Linear(1560, 1560), nn.ReLU())]
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, 1560), nn.ReLU(), *hidden, nn.Linear(1560, 10))
    else:
        model = build_model("cnn", x.shape[1:], 10)

    def train_copy(start, step_count):
        trained = copy.deepcopy(start)
        optimizer = torch.optim.Adam(trained.parameters(), 3e-4, fused=True)
        for rows in torch.randint(len(x), (step_count, 32)):
            nn.functional.cross_entropy(trained(x[rows]), y[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return trained

    model = train_copy(model, 40)
    replies = {client: train_copy(model, 3).state_dict() for client in range(2, 2 + reply_count)}
    return Workload(model, x[:128], replies, logged_clients=1000 if is_large else 10)


def prepare_guard(workload, directory, **options):
    def run_round():
        guard = Guard(workload.model, **workload.options, **options)
        guard.broadcast(workload.model.state_dict())
        return guard.review(workload.replies).verdicts

    return run_round


def prepare_streaming(workload, directory):
    def run_round():
        guard = Guard(workload.model, **workload.options)
        guard.broadcast(workload.model.state_dict())
        with guard.start_review(spool_directory=directory) as round_review:
            for client, reply in workload.replies.items():
                round_review.add_reply(client, reply)
            return round_review.finish().verdicts

    return run_round


def prepare_flower(workload, directory):
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1  # Flower creates messages only in a run
    arrays, grid = ArrayRecord(workload.model.state_dict()), SimpleNamespace(get_node_ids=workload.replies.keys)
    messages = [build_flower_reply(client, reply, 1) for client, reply in workload.replies.items()]

    def run_round():
        strategy = GuardedStrategy(FedAvg(), workload.model, **workload.options)
        strategy.configure_train(1, arrays, ConfigRecord(), grid)
        strategy.aggregate_train(1, messages)
        return strategy.verdicts

    return run_round


def prepare_nvflare(workload, directory):
    def encode_state(state):
        return {key: value.numpy().copy() for key, value in state.items()}

    np.save(probes := directory / "probes.npy", workload.probes.numpy())
    log, context = directory / "verdicts.jsonl", FLContextManager(None, "server", "job").new_context()
    context.set_prop(AppConstants.GLOBAL_MODEL, make_model_learnable(encode_state(workload.model.state_dict()), {}))
    replies = [
        FLModel(ParamsType.FULL, encode_state(reply), meta={"client_name": str(client)})
        for client, reply in workload.replies.items()
    ]

    def run_round():
        aggregator = GuardedAggregator(workload.model, probes=probes, defence=workload.defence, log=log)
        aggregator.handle_event(EventType.START_RUN, context)
        aggregator.reset_stats()
        for reply in replies:
            aggregator.accept_model(reply)
        aggregator.aggregate_model()
        return log.read_text().splitlines()

    return run_round


def prepare_scan(workload, directory):
    states = [workload.model.state_dict(), *workload.replies.values()]
    paths = [directory / f"{index}.safetensors" for index in range(len(states))]
    for state, path in zip(states, paths, strict=True):
        save_file(state, path)
    return partial(scan, workload.model, paths[0], paths[1:], probes=workload.probes)


def prepare_peer_guard(workload, directory):
    def run_round():
        guard = PeerGuard(
            workload.model, node=0, neighbours=nx.complete_graph([0, *workload.replies]), **workload.options
        )
        guard.inspect(guard.broadcast(workload.model.state_dict()), workload.replies)
        return guard.review().verdicts

    return run_round


def prepare_neighbourhood(workload, directory):
    """Prepare a `PeerGuard` with as many neighbours as a networked node has."""
    replies = dict(list(workload.replies.items())[: NODE_COUNT - 1])
    return prepare_peer_guard(replace(workload, replies=replies), directory)


def prepare_network(workload, directory):
    models = {str(client): copy.deepcopy(workload.model) for client in list(workload.replies)[:NODE_COUNT]}
    roster = write_group(directory, list(models), deadline=3600)
    for name, model in models.items():
        model.load_state_dict(workload.replies[int(name)])

    def run_round():
        with ThreadPoolExecutor(NODE_COUNT) as pool, ExitStack() as stack:
            nodes = [
                stack.enter_context(Node(model, roster=roster, key=directory / f"{name}.key", **workload.options))
                for name, model in models.items()
            ]
            return [verdict for review in pool.map(Node.exchange, nodes) for verdict in review.verdicts]

    return run_round


def prepare_report(workload, directory):
    """Prepare a log that repeats one real round's verdicts for `LOG_ROUNDS` rounds of `logged_clients` clients."""
    prepare_guard(workload, directory, log=(log := directory / "verdicts.jsonl"))()
    records = [json.loads(line) for line in log.read_text().splitlines()]
    lines = [
        json.dumps(records[(round + client) % len(records)] | {"round": round, "client": client})
        for round in range(1, LOG_ROUNDS + 1)
        for client in range(workload.logged_clients)
    ]
    log.write_text("\n".join(lines))
    return lambda: write_report(log) and lines


def prepare_self_test(workload, directory):
    def run_test():
        result = run_self_test(workload.model, rounds=1, shard_size=32, **workload.options)
        return range(sum(group.attempt_count for group in (*result.backdoors.values(), *result.honest.values())))

    return run_test


# Interface: (its call, the base's name, the base's call, the maximum ratio).
INTERFACES = {
    "`start_review` (streaming)": (prepare_streaming, "`Guard.review`", prepare_guard, 1.25),
    "Flower's `GuardedStrategy`": (prepare_flower, "`Guard.review`", prepare_guard, 1.25),
    "NVFlare's `GuardedAggregator`": (prepare_nvflare, "`Guard.review`", prepare_guard, 1.25),
    "`scan`": (prepare_scan, "`Guard.review`", prepare_guard, 1.25),
    "`PeerGuard`": (prepare_peer_guard, "`Guard.review`", prepare_guard, 1.25),
    "A networked `Node`": (prepare_network, "`PeerGuard`", prepare_neighbourhood, 1.25),
    "`self-test`, with its clients' training": (prepare_self_test, "`Guard.review`", prepare_guard, 2),
    "`report` on a verdict log": (prepare_report, "`Guard.review`", prepare_guard, 0.05),
}


def measure(quick):
    small, large = run_in_process(partial(_time_interfaces, quick))
    for name, (prepare, base_name, prepare_base, max_ratio) in INTERFACES.items():
        ratios = [seconds[prepare] / seconds[prepare_base] for seconds in (small, large)]
        yield Result(
            f"{name}, per reply: small and large",
            "; ".join(f"{s[prepare]:.3g} s, base {s[prepare_base]:.3g} s" for s in (small, large)),
            f"{ratios[0]:.3g}× and {ratios[1]:.3g}× {base_name}",
            f"at most {max_ratio}×",
            max(ratios) <= max_ratio,
        )


def time_interface(prepare, workload):
    """Return the CPU seconds per verdict of one call."""
    with tempfile.TemporaryDirectory() as directory:
        call = prepare(workload, Path(directory))
        start_time = time.process_time()
        verdicts = call()
        seconds = time.process_time() - start_time
    require(verdicts, f"{prepare.__name__} gave no verdict")
    return seconds / len(verdicts)


def _time_interfaces(quick):
    torch.set_num_threads(1)  # idle threads spin, which would count as CPU time
    logging.disable(logging.WARNING)
    preparers = dict.fromkeys(prepare for own, _, base, _ in INTERFACES.values() for prepare in (base, own))
    results = []
    # The small workload's second pass excludes the time of lazy imports.
    for is_large, reply_count, pass_count in [(False, 3, 1)] * 2 if quick else [(False, 10, 2), (True, 4, 1)]:
        workload = build_workload(is_large=is_large, reply_count=reply_count)
        passes = [{prepare: time_interface(prepare, workload) for prepare in preparers} for _ in range(pass_count)]
        results.append({prepare: min(seconds[prepare] for seconds in passes) for prepare in preparers})
    return results
