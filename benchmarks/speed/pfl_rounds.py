"""A federation in pfl, at its best: tensors in memory, augmentation by batch, no evaluation, tuned malloc."""

import asyncio
import itertools
import socket
import time
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.speed.harness import CORES, run_in_processes
from fedward.lab.execution.workers import WORKER_ENVIRONMENT, keep_freed_memory
from fedward.lab.simulation.context import get_context


def run_in_one_process(call):
    return run_in_processes([call], [{"GLIBC_TUNABLES": WORKER_ENVIRONMENT["GLIBC_TUNABLES"]}])[0]


def run_on_each_core(call):
    """As under torchrun, but with nothing that listens beyond loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = torch.distributed.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    shared = WORKER_ENVIRONMENT | {
        "TORCHELASTIC_RUN_ID": "benchmark",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(CORES),
    }
    return run_in_processes([call] * CORES, [shared | {"RANK": str(rank)} for rank in range(CORES)])[0]


def run_rounds(experiment, rounds):
    """Return the final model, and each round's seconds."""
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics, Weighted
    from pfl.model.pytorch import PyTorchModel

    keep_freed_memory()
    asyncio.set_event_loop(asyncio.new_event_loop())  # pfl expects one, and Python no longer makes it
    context, plan, timestamps = get_context(experiment), experiment.training, []

    class Client(Dataset):
        def __init__(self, client):
            self.loader = context.make_loader(context.shards[client], client)
            super().__init__((self.loader.examples.x, self.loader.examples.y), user_id=client)

        def iter(self, batch_size):
            return self.loader.iterate_inputs(batch_size)

    class Timer(TrainingProcessCallback):
        def on_train_begin(self, *, model):
            timestamps.append(time.perf_counter())
            return Metrics()

        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            return False, self.on_train_begin(model=model)

    module = context.make_model().train()
    module.loss = lambda x, y: F.cross_entropy(module(x), y)
    module.metrics = lambda x, y: {"examples": Weighted(len(y), 1)}  # pfl always evaluates in its first round
    clients = [Client(client) for client in range(experiment.clients.count)]
    FederatedAveraging().run(
        NNAlgorithmParams(
            rounds, evaluation_frequency=rounds + 1, train_cohort_size=len(clients), val_cohort_size=None
        ),
        SimulatedBackend(FederatedDataset(clients.__getitem__, itertools.cycle(range(len(clients))).__next__), None),
        PyTorchModel(
            module,
            partial(torch.optim.SGD, momentum=plan.momentum, weight_decay=plan.weight_decay),
            torch.optim.SGD(module.parameters(), lr=1),
        ),
        NNTrainHyperParams(local_num_epochs=plan.epochs, local_learning_rate=plan.lr, local_batch_size=plan.batch_size),
        NNEvalHyperParams(plan.batch_size),
        callbacks=[Timer()],
        send_metrics_to_platform=False,
    )
    return module.state_dict(), [end - start for start, end in itertools.pairwise(timestamps)]
