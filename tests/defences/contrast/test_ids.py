"""No result depends on the order or spelling of ids, and no number of ids makes the state grow without bound."""

import math

import pytest
import torch
from defences.contrast.scenario import (
    build_defence,
    build_guard,
    get_honest_reply,
    get_poisoned_reply,
    run_round,
)
from fixtures import add_noise
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedward import Guard
from fedward.defences.contrast.detectors.base import Detector, NullPrior
from fedward.defences.contrast.retention import select_recent_rounds, select_top_clients
from fedward.defences.contrast.triggers import Detection, TriggerCandidate

REPLY_COUNT = 7


@given(st.lists(st.integers(0, 5), max_size=12), st.integers(0, 6), st.randoms())
def test_retention_depends_only_on_the_records(values, count, random):
    ids = random.sample(range(100), len(values))
    retained = select_top_clients(dict(zip(ids, values, strict=True)), count, float)
    assert retained == {ids[index] for index in select_top_clients(dict(enumerate(values)), count, float)}
    assert len(retained) <= count


def test_history_keeps_whole_rounds():
    assert select_recent_rounds([[1], [2, 3], [], [4, 5]], 3) == [[2, 3], [4, 5]]


def collect_results(ids):
    """Run two rounds that are larger than every history, and return the results in the order of `ids`."""
    guard, results = build_guard(build_defence(history_size=3, known_trigger_count=1)), []
    replies = [*map(get_honest_reply, range(REPLY_COUNT - 3)), *map(get_poisoned_reply, range(3))]
    for _ in range(2):
        review = run_round(guard, dict(zip(ids, replies, strict=True)))
        for client in ids:
            verdict = review.verdicts[client]
            results += [
                verdict.accepted,
                verdict.evict,
                verdict.score,
                verdict.threshold,
                review.weights.get(client, 0),
            ]
    return results


@pytest.fixture(scope="module")
def expected_results():
    return collect_results(range(REPLY_COUNT))


@pytest.mark.slow
@settings(max_examples=3)
@given(ids=st.lists(st.text(max_size=3) | st.integers(), min_size=REPLY_COUNT, max_size=REPLY_COUNT, unique=True))
def test_verdicts_do_not_depend_on_ids(expected_results, ids):
    assert collect_results(ids) == pytest.approx(expected_results)


class BiasDetector(Detector):
    """Fires, with an input-sized trigger, on a reply that raises the first bias by over 0.5."""

    name = "bias"
    prior = NullPrior(median=1, min_median=1, min_scale=0.4, max_median_ratio=1)

    def detect(self, inspection):
        shift = float(inspection.reply["bias"][0] - inspection.context.reference["bias"][0])
        trigger = TriggerCandidate(self.name, 0, *inspection.context.probe_set.identity)
        return Detection(math.exp(5 + shift) if shift > 0.5 else 1 + abs(shift), 0, trigger)


@pytest.mark.slow
def test_flood_of_new_ids_neither_grows_the_state_nor_flushes_a_record():
    model, sizes = nn.Linear(64, 3), []
    guard, state = Guard(model, probes=torch.rand(32, 64), defence=build_defence([BiasDetector()])), model.state_dict()

    def build_reply(seed, shift=0.0):
        reply = add_noise(state, seed)
        return reply | {"bias": reply["bias"] + shift}

    run_round(guard, {"suspect": build_reply(0, 0.6), "evicted": build_reply(1)}, state)
    guard.evict("evicted")
    for number in range(12):
        run_round(guard, {f"{number}-{i}": build_reply(100 * number + i, float(i < 60)) for i in range(100)}, state)
        sizes.append(sum(tensor.nbytes for tensor in guard.state_dict().values()))
    assert sizes[-1] < 1.1 * sizes[5]
    review = run_round(guard, {"suspect": build_reply(0, 0.6), "evicted": build_reply(1)}, state)
    assert (review.accepted, sorted(guard.evicted)) == ([], ["evicted", "suspect"])
