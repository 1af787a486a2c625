"""Computes a run's metrics from the records of its rounds."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

FINAL_ROUNDS = 5  # accuracies are averaged over this many evaluations
# The metric under the key "accuracy", by task.
TASK_METRICS = {
    "classification": "Accuracy",
    "segmentation": "Dice",
    "regression": "R²",
    "causal-lm": "Next-token accuracy",
}

Record = dict[str, Any]


def group_pairs[Key, Value](pairs: Iterable[tuple[Key, Value]]) -> dict[Key, list[Value]]:
    """Return the list of values for each key, in order of first appearance."""
    groups: dict[Key, list[Value]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    defined = [value for value in values if value is not None]
    return statistics.fmean(defined) if defined else None


def compute_rejection_rate(verdicts: Iterable[Record]) -> float | None:
    """Return the fraction of `verdicts` that reject. Among peers, it is the mean over the reviewing nodes."""
    return compute_mean(map(compute_mean, group_pairs((v["judge"], not v["accepted"]) for v in verdicts).values()))


def summarise_run(
    rounds: Sequence[Record], attackers: Sequence[int], twins: Sequence[int], stop: int | None = None
) -> Record:
    """Return the metrics of `rounds`. `stop` is the attack's last round, if it has one."""
    final_rounds = [record for record in rounds if "accuracy" in record][-FINAL_ROUNDS:]
    verdicts = [verdict for record in rounds for verdict in record["verdicts"]]
    poisoned = [verdict for verdict in verdicts if verdict["poisoned"]]
    honest = [verdict for verdict in verdicts if not verdict["poisoned"]]
    groups = {"poisoned": poisoned, "honest": honest, "twin": [v for v in honest if v["client"] in twins]}
    rejections_by_client = group_pairs((verdict["client"], not verdict["accepted"]) for verdict in honest)
    evictions = {(verdict["judge"], verdict["client"]) for verdict in verdicts if verdict["evict"]}
    return {
        "accuracy": compute_mean(record["accuracy"] for record in final_rounds),
        "backdoor_accuracy": compute_mean(record["backdoor_accuracy"] for record in final_rounds),
        "backdoor_accuracy_at_stop": next(
            (r["backdoor_accuracy"] for r in rounds[:-1] if stop and r["round"] == stop), None
        ),
        "tpr": compute_rejection_rate(poisoned),
        "fpr": compute_rejection_rate(honest),
        **{name: len(group) for name, group in groups.items()},
        **{f"{name}_rejected": sum(not v["accepted"] for v in group) for name, group in groups.items()},
        "worst_client_fpr": max(map(statistics.fmean, rejections_by_client.values()), default=None),
        "attackers_evicted": sum(client in attackers for _, client in evictions),
        "honest_evicted": sum(client not in attackers for _, client in evictions),
        "recalls": [compute_mean(recalls) for recalls in zip(*(r["recalls"] for r in final_rounds), strict=True)],
        "rounds": len(rounds),
        "seconds": sum(record["seconds"] for record in rounds),
        "defence_seconds": sum(record["defence_seconds"] for record in rounds),
    }
