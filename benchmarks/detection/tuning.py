"""Fits the weights of label energy's features on the tuning banks, and ablates each feature."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from benchmarks.detection.banks import get_bank_context, iterate_bank
from benchmarks.detection.rows import HELD_OUT_BACKDOORS, ROWS
from benchmarks.detection.scoring import score_bank
from fedward.defences.contrast.config import ENERGY_FEATURES, SERVER_CONFIG
from fedward.defences.contrast.energy.scoring import FeatureNull, select_top_label


class Samples(NamedTuple):
    """One bank's replies."""

    z_scores: np.ndarray  # (replies, labels, features)
    labels: np.ndarray  # an attacker's target, or the label with the largest spike
    is_poisoned: np.ndarray
    weights: np.ndarray
    is_ordinary: np.ndarray
    scales: Tensor  # of each feature over ordinary replies


Banks = Mapping[tuple[str, int], Samples]  # by row and seed


def build_samples(records: list[dict[str, Any]]) -> Samples:
    records = [
        record for record in records if record["type"].partition("/")[0] not in (*HELD_OUT_BACKDOORS, "all-to-all")
    ]
    features = torch.stack([record["features"] for record in records])
    labels = np.array([record.get("target", select_top_label(record["features"])) for record in records])
    is_poisoned = np.array(["target" in record for record in records])
    is_ordinary = np.array([record["type"] == "ordinary" for record in records])
    ordinary = features[np.arange(len(records)), labels][is_ordinary]
    # Each bank has the same weight. A false positive costs more than a miss, and most for a hard honest client.
    honest_weights = np.where(is_ordinary, 3, 6) / (~is_poisoned).sum()
    weights = 100 * np.where(is_poisoned, 1 / max(is_poisoned.sum(), 30), honest_weights)
    z_scores = FeatureNull.fit(ordinary, SERVER_CONFIG).standardise(features).numpy()
    return Samples(z_scores, labels, is_poisoned, weights, is_ordinary, ordinary.std(0))


def fit_weights(banks: list[Samples], mask: np.ndarray) -> np.ndarray:
    """Return weights of the features in `mask`, scaled so that ordinary replies' scores have unit variance."""
    weights = None
    for _ in range(2):  # an honest reply counts at its most suspect label, which depends on the weights
        rows = []
        for bank in banks:
            labels = bank.labels if weights is None else (bank.z_scores @ weights).argmax(1)
            rows.append(bank.z_scores[np.arange(len(labels)), np.where(bank.is_poisoned, bank.labels, labels)] * mask)
        targets, costs = (np.concatenate([getattr(b, name) for b in banks]) for name in ("is_poisoned", "weights"))
        weights = LogisticRegression(alpha=3).fit(np.concatenate(rows), targets, sample_weight=costs).coef_[0]
    return weights / np.median([(bank.z_scores @ weights).max(1)[bank.is_ordinary].std() for bank in banks])


def cross_validate(banks: Banks, mask: np.ndarray) -> float:
    """Return the TPR at 1% FPR over all banks, each scored with weights from the other rows."""
    scores = np.concatenate(
        [
            (bank.z_scores @ fit_weights([banks[key] for key in banks if key[0] != row], mask)).max(1)
            for (row, _), bank in banks.items()
        ]
    )
    is_poisoned = np.concatenate([bank.is_poisoned for bank in banks.values()])
    return float(np.mean(scores[is_poisoned] > np.quantile(scores[~is_poisoned], 0.99)))


def print_tuning(banks: Banks) -> None:
    everything = np.ones(len(ENERGY_FEATURES))
    weights = fit_weights(list(banks.values()), everything)
    scales = torch.stack([bank.scales for bank in banks.values()]).quantile(0.5, 0)
    print(f"TPR at 1% FPR with all features: {cross_validate(banks, everything):.1%}\n")
    print("| Feature | Weight | Scale | TPR without it |\n|---|---|---|---|")
    for name, weight, scale, mask in zip(ENERGY_FEATURES, weights, scales, 1 - np.diag(everything), strict=True):
        print(f"| {name} | {weight:.2f} | {scale:.2g} | {cross_validate(banks, mask):.1%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection.tuning", description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("runs/banks"), help="the directory of the banks")
    cache = parser.parse_args().cache
    banks = {}
    for name, row in ROWS.items():
        for seed in row.tuning_seeds:
            records = score_bank(get_bank_context(name, seed), iterate_bank(cache, name, seed, 3), ["energy"])
            banks[name, seed] = build_samples(records)
    print_tuning(banks)
