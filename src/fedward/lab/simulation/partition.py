"""Partitions the training examples among clients. No example goes to more than one."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.data.dataset import Examples
from fedward.lab.config.settings import Experiment


def partition_examples(
    experiment: Experiment,
    train: Examples,
    excluded_rows: Tensor,
    new_class_client: int | None,
    make_rng: Callable[[str], np.random.Generator],
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the row indices of the server's probes, of the pretraining data, and of each client's shard."""
    data, client_count = experiment.data, experiment.clients.count
    # Masks, forecasts and answers are no labels, so their groups are skewed instead.
    groups = torch.zeros(len(train), dtype=torch.int64) if train.groups is None else train.groups
    labels = (train.y if train.y.ndim == 1 else groups).cpu().numpy()
    rows = make_rng("train").permutation(len(train))
    rows = rows[~np.isin(rows, excluded_rows.cpu().numpy())][: data.train_size]
    new_class_rows, rows = rows[labels[rows] == data.new_class], rows[labels[rows] != data.new_class]
    # The server's probes belong to no client. Their number is the same for every defence.
    probe_count = min(max(experiment.probes, experiment.default_probes), len(rows) // 4)
    server_rows, rows = np.split(rows, [probe_count if experiment.mode == "federated" else 0])
    rng = make_rng("split")
    if data.alpha == "iid" or (data.alpha != "writers" and train.y.ndim > 1 and not np.ptp(labels)):
        shards = split_iid(len(rows), client_count, rng)
    elif data.alpha != "writers":
        shards = split_dirichlet(labels[rows], client_count, data.alpha, rng, even_sizes=data.even_sizes)
    elif train.groups is None:
        raise FedwardError(f"data.alpha='writers' needs data with writers, such as femnist; {data.name} has none")
    else:
        shards = split_by_group(train.groups.cpu().numpy()[rows], client_count, rng)
    shards = [rows[shard] for shard in fill_small_shards(shards, experiment.clients.min_size, rng)]
    if new_class_client is not None:
        extended = np.concatenate([shards[new_class_client], new_class_rows[: len(rows) // client_count]])
        shards[new_class_client] = rng.permutation(extended)
    return torch.from_numpy(server_rows), torch.from_numpy(rows), list(map(torch.from_numpy, shards))


def split_iid(size: int, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
    return np.array_split(rng.permutation(size), clients)


def split_by_group(groups: np.ndarray, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Assign whole groups, such as writers, evenly and at random."""
    names, group_indices = np.unique(groups, return_inverse=True)
    if len(names) < clients:
        raise FedwardError(f"the data has {len(names)} writers for {clients} clients; lower clients.count")
    return _group_indices((rng.permutation(len(names)) % clients)[group_indices], clients)


def split_dirichlet(
    labels: np.ndarray, clients: int, alpha: float, rng: np.random.Generator, *, even_sizes: bool = False
) -> list[np.ndarray]:
    """Split each class in proportions drawn from Dirichlet(`alpha`). A lower `alpha` is more non-IID."""
    owners = np.empty(len(labels), dtype=np.int64)
    sizes = np.zeros(clients, dtype=np.int64)
    for members in _group_indices(labels, 0):
        eligible = np.flatnonzero(sizes < len(labels) / clients) if even_sizes else np.arange(clients)
        if len(members):
            counts = rng.multinomial(len(members), rng.dirichlet(np.full(len(eligible), alpha)))
            owners[rng.permutation(members)] = np.repeat(eligible, counts)
            sizes[eligible] += counts
    return _group_indices(owners, clients)


def fill_small_shards(shards: list[np.ndarray], min_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Move examples from larger shards until each has `min_size`. Resampling the split might not terminate."""
    total, needed = sum(map(len, shards)), min_size * len(shards)
    if total < needed:
        raise FedwardError(
            f"{len(shards)} clients with at least {min_size} examples each need {needed}, but there are {total}; "
            "lower clients.count or clients.min_size"
        )
    shards = [rng.permutation(shard) for shard in shards]
    missing = np.array([max(0, min_size - len(shard)) for shard in shards])
    moved = rng.choice(np.concatenate([shard[min_size:] for shard in shards]), missing.sum(), replace=False)
    is_moved = np.zeros(max(shard.max(initial=0) for shard in shards) + 1, dtype=bool)
    is_moved[moved] = True
    additions = np.split(moved, missing.cumsum()[:-1])
    return [np.concatenate([shard[~is_moved[shard]], added]) for shard, added in zip(shards, additions, strict=True)]


def _group_indices(owners: np.ndarray, clients: int) -> list[np.ndarray]:
    return np.split(np.argsort(owners, kind="stable"), np.bincount(owners, minlength=clients).cumsum()[:-1])
