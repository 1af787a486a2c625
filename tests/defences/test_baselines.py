"""Each baseline on small inputs with hand-computed results."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from fixtures import add_noise
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cityblock, cosine, euclidean, mahalanobis
from scipy.stats import trim_mean, wasserstein_distance
from sklearn.cluster import HDBSCAN
from sklearn.decomposition import PCA
from torch import nn, tensor

from fedward import FedwardError, Guard, PeerGuard
from fedward.core.seeding import make_generator, seed_global_rng
from fedward.defences import DEFENCES, PEER_DEFENCES
from fedward.defences.baselines.alignins import AlignIns, compute_sign_agreements
from fedward.defences.baselines.badfl import Badfl
from fedward.defences.baselines.coordinate_wise import compute_trimmed_mean
from fedward.defences.baselines.deepsight import DeepSight, compute_neups, count_threshold_exceedings
from fedward.defences.baselines.flame import Flame, compute_majority_heights
from fedward.defences.baselines.fltrust import FLTrust
from fedward.defences.baselines.foolsgold import FoolsGold, compute_pardoned_similarities, compute_weights
from fedward.defences.baselines.mars import Mars, compute_backdoor_energies, compute_wasserstein_distances
from fedward.defences.baselines.multi_krum import MultiKrum
from fedward.defences.baselines.multi_metrics import MultiMetrics
from fedward.defences.baselines.norm_clip import NormClip
from fedward.defences.baselines.p2pcd import P2pcd
from fedward.defences.baselines.rflbat import Rflbat, cluster_by_gap_statistic, compute_principal_components, is_inlier

seeds = st.integers(0, 2**32)


def make_state(*values):
    """Return the state of a linear model with one logit."""
    return {"weight": tensor([values], dtype=torch.float32)}


def make_server(defence, size=2):
    return Guard(nn.Linear(size, 1, bias=False), input_shape=(size,), defence=defence, seed=0)


def make_node(defence, degree):
    neighbours = dict.fromkeys(range(degree), ("node", "a", "b"))
    return PeerGuard(nn.Linear(2, 1, bias=False), node="node", neighbours=neighbours, defence=defence, seed=0)


def run_server_round(guard, start, models):
    guard.broadcast(make_state(*start))
    return guard.review({client: make_state(*model) for client, model in enumerate(models)})


def run_peer_round(guard, own, models):
    guard.inspect(
        guard.broadcast(make_state(*own)), {sender: make_state(*model) for sender, model in enumerate(models)}
    )
    return guard.review()


def approx_weight(review):
    return pytest.approx(review.state["weight"][0].tolist(), abs=1e-5)


def approx_scores(review):
    return pytest.approx([verdict.score for verdict in review.verdicts.values()], abs=1e-4)


def test_norm_clip_clips_only_above_bound():
    review = run_server_round(make_server(NormClip(bound=5)), (1, 1), [(7, 9), (2, 1)])
    assert (approx_scores(review), review.rejected) == ([10, 1], [])
    assert approx_weight(review) == [1 + (3 + 1) / 2, 1 + 4 / 2]


def test_norm_clip_supports_median_bound():
    assert approx_weight(
        run_server_round(make_server(NormClip(bound="median")), (0, 0), [(1, 0), (2, 0), (0, 90)])
    ) == [1, 2 / 3]


@pytest.mark.parametrize("defence", [NormClip(noise=0.04), Flame(noise=0.02)], ids=["norm-clip", "flame"])
def test_noise_has_configured_std(defence):
    update = [2.0] + [0.0] * 3999
    noise = run_server_round(make_server(defence, 4000), [0] * 4000, [update] * 3).state["weight"][0] - tensor(update)
    assert noise.std() == pytest.approx(0.04, rel=0.05)


@pytest.mark.parametrize(("name", "expected"), [("median", [2, 20]), ("trimmed-mean", [3, 30])])
def test_extremes_are_removed_per_coordinate(name, expected):
    assert (
        approx_weight(run_server_round(make_server(name), (0, 0), [(0, 60), (1, 900), (2, -50), (6, 10), (99, 20)]))
        == expected
    )


@given(seed=seeds, count=st.integers(1, 9))
def test_trimmed_mean_matches_scipy_and_numpy(seed, count):
    values = torch.randn(count, 3, 4, generator=make_generator(seed))
    states = [{"w": value} for value in values]
    np.testing.assert_allclose(compute_trimmed_mean(states, count // 4)["w"], trim_mean(values, 0.25), atol=1e-6)
    np.testing.assert_allclose(compute_trimmed_mean(states, count)["w"], np.median(values, 0), atol=1e-6)


def test_multi_krum_rescores_after_each_selection():
    models = [(x, 0) for x in (0, 1, 3, 10, 11, 12.5)]
    review = run_server_round(make_server("multi-krum"), (0, 0), models)
    assert approx_scores(review) == [
        1 + 9 + 100,
        1 + 4 + 81,
        4 + 9 + 49,
        1 + 6.25 + 49,
        1 + 2.25 + 64,
        2.25 + 6.25 + 90.25,
    ]
    # The two best are at 10 and 3. But once 10 is picked, 1 scores 1 + 4 and 3 scores 4 + 9.
    assert (review.accepted, approx_weight(review)) == ([1, 3], [5.5, 0])


def test_multi_krum_selects_tied_updates_together():
    # With one update to keep, the two at 3 tie with scores of 0 + 1 + 4.
    review = run_server_round(make_server(MultiKrum(keep=1)), (0, 0), [(x, 0) for x in (3, 0, 1, 3, 4, 20)])
    assert review.accepted == [0, 3]


def test_multi_krum_rejects_all_with_too_few_replies():
    review = run_server_round(make_server(MultiKrum(attackers=4)), (0, 0), [(x, 0) for x in range(10)])
    assert not review.accepted
    assert "needs 11 usable replies, and got 10" in review.verdicts[0].reason


def test_peer_multi_krum_rejects_furthest_and_accepts_ties():
    review = run_peer_round(make_node("multi-krum", 3), (8, 0), [(0, 0), (4, 0), (1, 0)])
    assert (approx_scores(review), review.rejected) == ([1, 9, 1], [1])
    assert approx_weight(review) == [8 / 2 + 0 / 4 + 1 / 4, 0]
    assert run_peer_round(make_node("multi-krum", 2), (8, 0), [(0, 0), (4, 0)]).accepted == [0, 1]


def test_flame_clusters_models_and_clips_to_median_of_all():
    # By their updates the second would be the outlier. The norms are 1, 2, 3, 50 and 60.
    review = run_server_round(
        make_server(Flame(noise=0)), (100, 0), [(101, 0), (98, 0), (103, 0), (100, 50), (100, -60)]
    )
    assert (review.rejected, approx_weight(review)) == ([3, 4], [100 + 2 / 3, 0])
    review = run_server_round(
        make_server(Flame(noise=0)), (100, 0), [(101, 0), (100, 2), (100, -3), (150, 0), (160, 0)]
    )
    assert (review.rejected, approx_weight(review)) == ([1, 2], [100 + (1 + 3 + 3) / 3, 0])


@given(seed=seeds, count=st.integers(3, 12))
def test_flame_cluster_matches_hdbscan(seed, count):
    points = torch.randn(count, 5, generator=make_generator(seed), dtype=torch.float64)
    distances = torch.cdist(points, points)
    method = HDBSCAN(count // 2 + 1, min_samples=1, metric="precomputed", allow_single_cluster=True, copy=True)
    heights = compute_majority_heights(distances)
    assert (heights == heights.min()).tolist() == (method.fit_predict(distances.numpy()) == 0).tolist()


def test_foolsgold_pardoning_and_logit():
    cosines = tensor([[1, 0.9, 0.6], [0.9, 1, 0], [0.6, 0, 1]], dtype=torch.float64)
    assert compute_pardoned_similarities(cosines).tolist() == pytest.approx([0.9, 0.9, 0.6 * 0.6 / 0.9], abs=1e-4)
    weights = compute_weights(tensor([0.9, 0.6, 0.2], dtype=torch.float64), confidence=1)
    assert weights.tolist() == pytest.approx([0, 0.5, 1], abs=1e-4)  # ln(1/7) + 0.5 < 0; ln(1) + 0.5; ln(99) > 1


def test_foolsgold_uses_summed_updates():
    guard = make_server("foolsgold", 3)
    assert not run_server_round(guard, (0, 0, 0), [(1, 0, 0), (0, 1, 0), (0, 0, 1)]).rejected
    review = run_server_round(guard, (0, 0, 0), [(0, 1, 0), (1, 0, 0), (0, 0, 1)])
    assert (review.rejected, approx_weight(review)) == ([0, 1], [0, 0, 1])


def test_foolsgold_state_is_bounded_and_new_ids_do_not_displace_returning_clients():
    guard, rng = make_server(FoolsGold(max_clients=3), 3), make_generator("sybils")
    for _ in range(2):
        run_server_round(guard, (0, 0, 0), [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
    for index in range(4):
        guard.broadcast(make_state(0, 0, 0))
        guard.review({f"{index}-{sybil}": {"weight": torch.randn(1, 3, generator=rng)} for sybil in range(10)})
        assert len(guard.state_dict()) == 1 + 3 + 3  # the tree, and one tensor per history
    # These updates are orthogonal, but they make the first two histories equal.
    assert run_server_round(guard, (0, 0, 0), [(0, 2, 0), (2, 0, 0), (0, 0, 1)]).rejected == [0, 1]


def test_deepsight_counts_labels_by_energy():
    reply = {"w": tensor([[1.0, -1], [0, 2], [0, 0], [0, 0]]), "b": tensor([1.0, -2, 0, 0])}
    neups = compute_neups(reply, {key: 0 * value for key, value in reply.items()}, ["w", "b"])
    assert neups.tolist() == pytest.approx([9 / 25, 16 / 25, 0, 0])
    assert count_threshold_exceedings(tensor([[0.7, 0.2, 0.1, 0], [0.25] * 4, [0.0] * 4])).tolist() == [2, 4, 0]


@pytest.mark.parametrize(("size", "rejected"), [(2, [4, 5, 6]), (8, [5, 6])])
def test_deepsight_rejects_whole_cluster_or_single_noise_point(size, rejected):
    """The last three are alike, but the first of them just reaches half of the median count of labels."""
    guard = Guard(nn.Linear(2, 4), input_shape=(2,), defence=DeepSight(samples=8, min_cluster_size=size), seed=0)
    sent = guard.broadcast({"weight": torch.zeros(4, 2), "bias": torch.zeros(4)})
    biases = [[1, -1, 1, -1]] * 4 + [[-6, 3.1, 0, 0], [-6, 2.9, 0, 0], [-6, 2.9, 0, 0]]
    review = guard.review({client: sent | {"bias": tensor(bias).float()} for client, bias in enumerate(biases)})
    assert [verdict.evidence["labels"] for verdict in review.verdicts.values()] == [4, 4, 4, 4, 2, 1, 1]
    assert review.rejected == rejected
    assert [reply["bias"].norm().item() for reply in review.replies.values()] == pytest.approx(
        [2] * (7 - len(rejected))
    )


def test_rflbat_averages_most_diverse_cluster():
    near_duplicates = [(30, 30.01), (30.01, 30), (30, 30), (30.01, 30.01)]
    review = run_server_round(
        make_server(Rflbat(max_clusters=2)),
        (0, 0),
        [*near_duplicates, (0.1, 0), (0, 0.1), (-0.1, 0), (0, -0.1), (0.05, 0.05)],
    )
    assert (review.accepted, approx_weight(review)) == ([4, 5, 6, 7, 8], [0.01, 0.01])


def test_rflbat_detects_outliers_by_summed_distance():
    points = np.array([[0, 0], [1, 0], [2, 0], [20, 0]])  # the sums are 23, 21, 21 and 57
    assert is_inlier(points, 2.5).tolist() == [True, True, True, False]
    assert is_inlier(points, 2.6).all()
    assert is_inlier(points[:1], 4).all()


def test_gap_statistic_finds_three_clusters():
    rng = np.random.default_rng(0)
    points = np.repeat([[0, 0], [1, 9], [9, 8]], 6, 0) + 0.05 * rng.normal(size=(18, 2))
    labels = cluster_by_gap_statistic(points, 9, rng).reshape(3, 6)
    assert sorted(labels.tolist()) == [[label] * 6 for label in range(3)]


@given(seed=seeds)
def test_rflbat_points_match_pca(seed):
    updates = torch.randn(7, 20, generator=make_generator(seed), dtype=torch.float64)
    actual, expected = compute_principal_components(updates @ updates.T), PCA(2).fit_transform(updates.numpy())
    np.testing.assert_allclose(abs(actual[:, ::-1]), abs(expected), atol=1e-8)


def test_alignins_sign_agreement_uses_largest_values():
    replies = [make_state(4, 3, -1, 1), make_state(1, 1, -3, -4), make_state(-4, 1, -3, 1)]  # the majority has + + − +
    assert compute_sign_agreements(replies, make_state(0, 0, 0, 0), ["weight"], 0.5) == [1, 0.5, 0.5]


def test_alignins_rejects_outlier_and_clips_to_median():
    # The cosines with the model are 0.6, 0.6, 0.6 and 0.8, and all signs agree.
    review = run_server_round(make_server(AlignIns(top_share=1)), (1, 0), [(4, 4), (7, 8), (31, 40), (81, 60)])
    assert (approx_scores(review), review.rejected) == ([0, 0, 0, 4 / math.sqrt(3)], [3])
    assert approx_weight(review) == [1 + (3 + 6 + 6) / 3, (4 + 8 + 8) / 3]


def test_mars_energy_is_spectral_norm_times_batchnorm_gain():
    kernels = tensor([[[3.0, 0], [0, 1]], [[3, 4], [0, 0]]])
    assert compute_backdoor_energies(kernels, tensor([-2.0, 1]), tensor([4.0, 100])).tolist() == pytest.approx(
        [3, 0.5], 1e-4
    )


def test_mars_distances_match_scipy():
    rows = tensor([[1.0, 2, 3, 4, 5], [5, 5, 3, 2, 2], [1, 1, 1, 1, 1]])
    np.testing.assert_allclose(
        compute_wasserstein_distances(rows), [[0, 0.4, 2], [0.4, 0, 2.4], [2, 2.4, 0]], rtol=1e-6
    )
    assert wasserstein_distance(rows[0], rows[1]) == pytest.approx(0.4)


@pytest.mark.parametrize(("high", "rejected"), [(1.04, [2, 3, 4]), (1.02, [])])
def test_mars_rejects_higher_energy_cluster_even_as_majority(high, rejected):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
    guard = Guard(model, input_shape=(2,), defence=Mars(), seed=0)
    sent = guard.broadcast(model.state_dict() | {"0.weight": torch.eye(2)})
    gains = [1, 1, high, high, high]
    review = guard.review({client: sent | {"1.weight": tensor([1.0, gain])} for client, gain in enumerate(gains)})
    assert review.rejected == rejected


def test_fltrust_weights_by_clipped_cosine_and_rescales_to_server_norm():
    # At a weight of 0, one step on the input (2, 0) with label 1 is lr × (1 − 0.5) × (2, 0) = (2, 0).
    defence = FLTrust(labels=tensor([1]), lr=2, epochs=1)
    guard = Guard(nn.Linear(2, 1, bias=False), probes=tensor([[2.0, 0]]), defence=defence)
    review = run_server_round(guard, (0, 0), [(50, 0), (0.3, 0.4), (-3, 4), (0, 0)])
    assert (approx_scores(review), review.rejected) == ([-1, -0.6, 0.6, 0], [2, 3])
    assert approx_weight(review) == [(2 + 0.6 * 1.2) / 1.6, 0.6 * 1.6 / 1.6]


@pytest.mark.parametrize(("start", "accepted"), [(1, [0]), (-1, [1])])
def test_fltrust_without_labels_trains_on_predicted_labels(start, accepted):
    guard = Guard(nn.Linear(2, 1, bias=False), probes=tensor([[2.0, 0]]), defence="fltrust")
    assert run_server_round(guard, (start, 0), [(start + 0.5, 0), (start - 0.5, 0)]).accepted == accepted


@pytest.mark.parametrize(
    ("probes", "labels", "message"),
    [(None, None, "pass probes="), (torch.eye(2), [0], "1 labels for 2 probes"), (torch.eye(2), [0, 2], "below 2")],
)
def test_fltrust_invalid_root_dataset_raises(probes, labels, message):
    with pytest.raises(FedwardError, match=message):
        Guard(nn.Linear(2, 1), probes=probes, input_shape=(2,), defence=FLTrust(labels=labels))


def test_rlr_reverses_coordinates_with_too_little_sign_agreement():
    # The signs sum to 5, −3, 1 and 2, the threshold is 0.4 × 5 = 2, and the mean update is (1, −1, 2, 0.4).
    updates = [(1, -2, 10, 1), (1, -2, 1, 1), (1, -1, 1, 0), (1, -1, -1, 0), (1, 1, -1, 0)]
    review = run_server_round(make_server("rlr", 4), [7] * 4, [[7 + value for value in update] for update in updates])
    assert (review.rejected, approx_weight(review)) == ([], [8, 6, 5, 7.4])


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        pytest.param([(-1, 0), (1, 0), (0, 50)], [0, 1 / math.sqrt(3)], id="Fermat point"),
        pytest.param([(0, 0), (4, 0), (0, 4), (900, 900)], [2, 2], id="intersection of the diagonals"),
        pytest.param([(1, 2), (1, 2), (1, 2), (90, 0), (0, 90)], [1, 2], id="majority"),
    ],
)
def test_geometric_median_matches_closed_form(models, expected):
    assert approx_weight(run_server_round(make_server("geometric-median"), (0, 1), models)) == expected


def test_geometric_median_uses_reported_weights():
    guard = make_server("geometric-median")
    guard.broadcast(make_state(0, 0))
    replies = {client: make_state(x, 0) for client, x in enumerate([0, 1, 2, 5, 6])}
    assert approx_weight(guard.review(replies, weights=dict(enumerate([1, 1, 1, 2, 2])))) == [5, 0]


def test_multi_metrics_keeps_lowest_mahalanobis_scores():
    # On a ray from the origin the cosine is constant and both norms are x. Its summed gaps are 13, 11, 11 and 27,
    # whose sample variance is 179 / 3.
    review = run_server_round(make_server(MultiMetrics(keep_share=0.5)), (8, 0), [(8 + x, 0) for x in (1, 2, 3, 11)])
    assert approx_scores(review) == [gap / math.sqrt(179 / 3) for gap in (13, 11, 11, 27)]
    assert (review.accepted, approx_weight(review)) == ([1, 2], [10.5, 0])


def test_multi_metrics_matches_scipy():
    start, updates = torch.ones(6), torch.randn(10, 6, generator=make_generator("multi-metrics"))
    metrics = np.array([[cityblock(u, 0 * u), euclidean(u, 0 * u), cosine(start + u, start)] for u in updates])
    gaps = abs(metrics[:, None] - metrics).sum(1).astype(float)
    expected = [mahalanobis(gap, np.zeros(3), np.linalg.inv(np.cov(gaps.T))) for gap in gaps]
    review = run_server_round(make_server("multi-metrics", 6), start.tolist(), (start + updates).tolist())
    assert (approx_scores(review), review.accepted) == (expected, sorted(np.argsort(expected)[:3]))


@pytest.mark.parametrize("name", ["multi-krum", "flame", "rflbat", "fltrust"])
def test_lora_replies_are_scored_by_their_products(name):
    class Adapter(nn.Module):
        def __init__(self):
            super().__init__()
            self.lora_A, self.lora_B = nn.Linear(4, 2, bias=False), nn.Linear(2, 3, bias=False)

        def forward(self, x):
            return self.lora_B(self.lora_A(x))

    def review_rescaled_factors(factor):
        guard = Guard(model, probes=probes, defence=name, seed=0)
        replies = {client: add_noise(guard.broadcast(model.state_dict()), client, 0.02) for client in range(6)}
        a, b = (replies[0][f"0.lora_{letter}.weight"] for letter in "AB")
        return guard.review(replies | {0: {"0.lora_A.weight": a * factor, "0.lora_B.weight": b / factor}})

    model, probes = nn.Sequential(Adapter()), torch.randn(16, 4)
    original, rescaled = review_rescaled_factors(1), review_rescaled_factors(1.25)
    assert approx_scores(rescaled) == [verdict.score for verdict in original.verdicts.values()]


def test_badfl_corrects_by_clipped_curvature_from_second_round():
    guard = make_node(Badfl(lr=0.5, strength=2), 1)
    assert approx_weight(run_peer_round(guard, (0, 0), [])) == [0, 0]
    assert approx_weight(run_peer_round(guard, (0.5, 3), [])) == [0.5 - 0.1, 3 + 0.1]
    # The last step was (0.4, 3.1), so h = (0.95, −3.1).
    assert approx_weight(run_peer_round(guard, (1.75, 3.1), [])) == [1.75 - 0.05, 3.1 - 0.1]


def test_p2pcd_clips_both_models_after_agreement_rounds():
    guard = make_node(P2pcd(neighbour_bound=1, own_bound=2, agreement_rounds=1), 1)
    assert approx_weight(run_peer_round(guard, (0, 0), [(40, 40)])) == [10, 10]
    assert approx_weight(run_peer_round(guard, (10, 20), [(13, 14)])) == [10 + 0.6 / 4, 10 + 2 * 3 / 4 + 0.8 / 4]


def test_docs_example_runs_and_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "baselines.md").read_text(encoding="utf-8")
    with seed_global_rng("manual"):
        exec(page.split("```python")[1].split("```")[0], {})
    for registry in (DEFENCES, PEER_DEFENCES):
        for name in registry.entries.keys() - {"contrast", "indicator", "argus", "argus-local", "none"}:
            rows = "".join(line for line in page.splitlines() if line.startswith(f"| `{name}` |"))
            assert rows
            assert [key for key in registry.load(name).model_fields if f"`{key}`" not in rows] == []
