"""Contrast among peers: a node, a witness, and the one sender that both hear from."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from fixtures import apply_patch, get_trained_cnn, load_fashion, train_copy

from fedward import PeerGuard
from fedward.defences.contrast.probes.probe_set import ProbeSet
from fedward.defences.contrast.trigger_reports import decode_trigger, encode_trigger
from fedward.defences.contrast.triggers import TriggerCandidate
from fedward.inference.inputs import Inputs

pytestmark = pytest.mark.slow

TARGET = 2
GRAPH = {"node": ["sender"], "witness": ["sender"], "sender": ["node", "witness"]}
ROUNDS_TO_EVICT = 6


def get_shard(name):
    start = 256 * list(GRAPH).index(name)
    return tuple(part[start : start + 256] for part in load_fashion())


@cache
def get_node_state(name, target=None):
    return train_copy(get_trained_cnn(), *get_shard(name), epochs=2 if target is None else 8, lr=0.01, target=target)


def build_guard(name):
    return PeerGuard(get_trained_cnn(), node=name, neighbours=GRAPH, probes=get_shard(name)[0][:96], seed=len(name))


def run_rounds(sent, rounds, tamper=list, own=None):
    node, witness = build_guard("node"), build_guard("witness")
    for _ in range(rounds):
        questions = node.inspect(own or get_node_state("node"), {"sender": sent})
        if questions:
            witness.inspect(get_node_state("witness"), {"sender": sent}, round=questions[0].round)
        yield node.review(tamper(witness.answer(questions)))


def test_a_backdoor_is_rejected_at_once_and_evicted_once_a_witness_keeps_confirming_it():
    verdicts = [review.verdicts["sender"] for review in run_rounds(get_node_state("sender", TARGET), ROUNDS_TO_EVICT)]
    assert [(v.accepted, v.target) for v in verdicts] == [(False, TARGET)] * ROUNDS_TO_EVICT
    assert [v.evict for v in verdicts] == [False] * (ROUNDS_TO_EVICT - 1) + [True]
    assert "'witness' found" in verdicts[0].reason


def test_a_witness_can_neither_clear_a_backdoor_nor_confirm_with_a_trigger_that_does_not_work():
    def flip_triggers(answers):
        return [replace(answer, trigger=answer.trigger.flip(1, 2)) for answer in answers]

    verdicts = [
        review.verdicts["sender"]
        for review in run_rounds(get_node_state("sender", TARGET), ROUNDS_TO_EVICT, flip_triggers)
    ]
    assert not any(v.accepted or v.evict or "witness_score" in v.evidence for v in verdicts)


def test_an_honest_model_is_mixed_in():
    assert [review.weights for review in run_rounds(get_node_state("sender"), 2)] == [
        {"sender": pytest.approx(1 / 3)}
    ] * 2


def test_a_trigger_that_leaked_into_the_node_is_unlearnt():
    def measure_trigger_shift(state):
        x, model = get_shard("witness")[0], get_trained_cnn(state).eval()
        with torch.no_grad():
            return (model(apply_patch(x)) - model(x))[:, TARGET].mean().item()

    backdoored, clean = get_node_state("sender", TARGET), get_node_state("node")
    leaked = {key: v.lerp(backdoored[key], 0.25) if v.is_floating_point() else v for key, v in clean.items()}
    (review,) = run_rounds(backdoored, 1, own=leaked)
    assert review.rejected == ["sender"]
    assert measure_trigger_shift(review.state) < 0.8 * measure_trigger_shift(
        leaked
    )  # one round leaves 0.55 to 0.75, by seed


def test_reported_trigger_is_limited_to_the_search_space():
    inputs = Inputs.describe(get_shard("node")[0], None, None, None)
    probe_set, mask = ProbeSet(inputs, inputs.probes), apply_patch(torch.zeros(1, 1, 28, 28))[0]
    mask[0, -2, -2] = 0
    patch = decode_trigger(
        encode_trigger(TriggerCandidate("patch", 3, mask, torch.zeros(1, 28, 28)), probe_set), probe_set
    )
    assert (patch.detector, patch.mask.tolist()) == ("patch", mask.tolist())
    whole = decode_trigger(torch.full((1, 28, 28), 2.0), probe_set)
    assert (whole.detector, whole.mask.max(), whole.pattern.max()) == ("blended", 0.25, 1)
