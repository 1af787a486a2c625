import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedward import FedwardError
from fedward.lab.simulation.partition import fill_small_shards, split_by_group, split_dirichlet, split_iid

LABELS = np.arange(200) % 10


def assert_each_once(shards, size=200):
    assert sorted(np.concatenate(shards)) == list(range(size))


def test_skewed_split_is_filled_or_rejected():
    rng = np.random.default_rng(0)
    shards = split_dirichlet(LABELS, 100, 0.01, rng)
    filled = fill_small_shards(shards, 2, rng)
    assert_each_once(filled)
    assert [len(shard) for shard in filled] == [2] * 100
    with pytest.raises(FedwardError, match="need 1000, but there are 200"):
        fill_small_shards(shards, 10, rng)


@given(st.integers(2, 60), st.floats(1e-300, 1e300), st.booleans(), st.integers(0, 99))
def test_every_split_uses_each_example_once(clients, alpha, even_sizes, seed):
    rng = np.random.default_rng(seed)
    shards = fill_small_shards(split_dirichlet(LABELS * 2, clients, alpha, rng, even_sizes=even_sizes), 3, rng)
    assert_each_once(shards)
    assert len(shards) == clients
    assert min(map(len, shards)) >= 3


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_alpha_gives_dirichlet_variance(alpha):
    labels = np.arange(200_000) % 400
    shares = np.array(
        [np.bincount(labels[s], minlength=400) for s in split_dirichlet(labels, 5, alpha, np.random.default_rng(0))]
    )
    assert ((shares / 500) ** 2).sum(0).mean() == pytest.approx((alpha + 1) / (5 * alpha + 1), rel=0.06)


def test_even_sizes_caps_shards():
    shards = split_dirichlet(LABELS, 5, 0.001, np.random.default_rng(0), even_sizes=True)
    assert max(map(len, shards)) < 40 + 20


def test_iid_shards_are_equal_and_shuffled():
    shards = split_iid(200, 3, np.random.default_rng(0))
    assert_each_once(shards)
    assert [len(shard) for shard in shards] == [67, 67, 66]
    assert all(shard.max() > 150 for shard in shards)


def test_group_is_assigned_to_one_client():
    writers = LABELS * 7
    shards = split_by_group(writers, 5, np.random.default_rng(0))
    assert_each_once(shards)
    assert [len(set(writers[shard])) for shard in shards] == [2] * 5
    with pytest.raises(FedwardError, match="10 writers for 11 clients"):
        split_by_group(writers, 11, np.random.default_rng(0))
