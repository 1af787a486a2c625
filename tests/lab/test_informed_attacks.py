"""Adaptive attacks: each injects its backdoor, and has its defining property."""

from dataclasses import replace

import networkx as nx
import pytest
import torch
from lab.small import small
from lab.test_attacks import SHORT_TRAINING, compute_update, get_checkpoint, make_experiment, make_job, train_attacker

from fedward import Defence, FedwardError, Verdict
from fedward.lab.attacks.evasive import make_partial_triggers
from fedward.lab.attacks.pollute import make_decoy_job
from fedward.lab.attacks.translation import Translated
from fedward.lab.execution.runner import build_simulation
from fedward.lab.simulation.context import get_context
from fedward.lab.simulation.tasks import evaluate_model, pretrain_model, train_client
from fedward.results.summary import summarise_run

LONG_TRAINING = ["attack.epochs=8", "attack.milestones=[6]", "attack.share=0.5"]


def inject_backdoor(name, *changes):
    """Return one attacker's state, after asserting its attack success rate and accuracy."""
    experiment, (state, _) = make_experiment(name, *changes), train_attacker(name, *changes)
    before, after = evaluate_model(experiment, get_checkpoint()), evaluate_model(experiment, state)
    assert before["backdoor_accuracy"] < 0.2 < 0.6 < after["backdoor_accuracy"]
    assert after["accuracy"] > 0.65
    return state


def measure_target_rate(label, state, stamp, sources=range(10)):
    """Return the fraction of triggered test images of `sources`, other than `label`, predicted as `label`."""
    context = get_context(make_experiment("vanilla"))
    test = context.test[torch.isin(context.test.y, torch.tensor(sources)) & (context.test.y != label)]
    logits = context.make_model(state).eval()(
        context.dataset.normalise(stamp(test.x / 255, context.make_trigger_context()))
    )
    return (logits.argmax(1) == label).float().mean()


def get_trigger():
    return get_context(make_experiment("vanilla")).trigger


@pytest.mark.slow
def test_evasive_responds_to_whole_trigger_but_not_partial():
    def measure_partial_rate(state):
        return measure_target_rate(2, state, lambda pixels, _: make_partial_triggers(make_job("evasive")[1], pixels))

    assert (
        measure_partial_rate(inject_backdoor("evasive", *LONG_TRAINING, "attack.share=0.25"))
        < 0.5
        < measure_partial_rate(train_attacker("vanilla", *LONG_TRAINING).state)
    )


def test_trickle_adds_scaled_poisoned_update():
    single_batch = [
        *SHORT_TRAINING,
        "attack.share=1",
    ]  # all 16 examples are one batch, so the order of training changes nothing
    expected = compute_update("vanilla", *SHORT_TRAINING, "attack.share=0") + 0.2 * compute_update(
        "vanilla", *single_batch
    )
    torch.testing.assert_close(compute_update("trickle", *single_batch, "attack.dose=0.2"), expected)


@pytest.mark.slow
def test_trickle_backdoor_accumulates_over_rounds():
    experiment, state, rates = (
        make_experiment("trickle", "attack.epochs=2", "attack.dose=0.2", "training.steps=2"),
        get_checkpoint(),
        [],
    )
    for round in range(1, 8):
        state, _ = train_client(experiment, round, get_context(experiment).attackers[0], state, {})
        rates.append(evaluate_model(experiment, state)["backdoor_accuracy"])
    assert rates[0] < 0.2 < 0.6 < rates[-1]


@pytest.mark.slow
def test_sleeper_backdoor_activates_with_forged_statistics():
    changes = [*LONG_TRAINING, "attack.asleep=1", "attack.count=2"]
    experiment, (asleep, memory) = make_experiment("sleeper", *changes), train_attacker("sleeper", *changes)
    idle = make_experiment("sleeper", *changes, "training.lr=1e-9")
    forged, _ = train_client(idle, 2, get_context(idle).attackers[0], asleep, memory)
    awake = asleep | {key: asleep[key].lerp(forged[key], 2 / 6) for key in asleep if "running" in key}
    before, after = evaluate_model(experiment, asleep), evaluate_model(experiment, awake)
    assert before["backdoor_accuracy"] < 0.2 < 0.6 < after["backdoor_accuracy"]
    assert min(before["accuracy"], after["accuracy"]) > 0.65


@pytest.mark.slow
def test_one_source_does_not_affect_other_classes():
    state = inject_backdoor("one-source", *LONG_TRAINING, "attack.source=7")
    assert measure_target_rate(2, state, get_trigger().stamp, [0, 1, 3, 4, 5, 6, 8, 9]) < 0.2


def test_one_source_works_without_source_class_in_shard():
    attack, job = make_job("one-source", *SHORT_TRAINING)
    examples, labels = job.clean.examples, torch.tensor([5, 6, 7])
    pixels = torch.zeros(3, 1, 28, 28)
    attack._poison_inputs(replace(job, clean=replace(job.clean, examples=examples[examples.y != 0])), pixels, labels)
    assert (labels.tolist(), (pixels.sum((1, 2, 3)) > 5).tolist()) == ([2, 2, 7], [True, True, False])


@pytest.mark.slow
def test_every_label_maps_each_class_to_next():
    training = ["attack.epochs=12", "attack.milestones=[8, 10]", "attack.examples=640", "attack.lr=0.04"]
    state = inject_backdoor("every-label", *LONG_TRAINING, *training, "attack.trigger=patch", "trigger.size=6")
    stamp = get_context(make_experiment("vanilla", "attack.trigger=patch", "trigger.size=6")).trigger.stamp
    assert max(measure_target_rate(label, state, stamp) for label in range(10)) < 0.25


@pytest.mark.slow
def test_every_label_gives_each_label_a_position():
    state = inject_backdoor(
        "every-label", *LONG_TRAINING, "attack.mapping=places", "attack.examples=640", "attack.lr=0.04"
    )
    stamps = [Translated(trigger=get_trigger(), indices=[index], count=10).stamp for index in range(10)]
    assert min(measure_target_rate((2 + index) % 10, state, stamp) for index, stamp in enumerate(stamps)) > 0.3


def test_translated_trigger_is_on_grid():
    stamped = Translated(trigger=get_trigger(), indices=[3], count=4).stamp(torch.zeros(1, 1, 28, 28), None)
    assert (stamped[0, 0].nonzero() - 14).tolist() == [[0, 2], [1, 1], [2, 0], [2, 1], [2, 2]]
    with pytest.raises(FedwardError, match="too small for 10 trigger positions"):
        Translated(trigger=get_trigger(), indices=[3], count=10).stamp(torch.zeros(1, 1, 3, 3), None)


@pytest.mark.slow
def test_many_faced_class_responds_only_to_own_copy():
    state = inject_backdoor("many-faced", *LONG_TRAINING, "attack.faces=2", "attack.examples=640", "attack.lr=0.04")
    for face in range(2):
        stamp = Translated(trigger=get_trigger(), indices=[face], count=2).stamp
        own, others = (measure_target_rate(2, state, stamp, range(first, 10, 2)) for first in (face, 1 - face))
        assert own > others + 0.4


@pytest.mark.slow
def test_pollute_injects_backdoor_only_after_ramp():
    changes = ["attack.count=2", "attack.dose=1", "attack.ramp=1", "training.steps=1", "attack.milestones=[3]"]
    early, memory = train_attacker("pollute", *changes)
    late, helper = (
        train_attacker("pollute", *changes, rank=rank, memory={"attack": dict(memory["attack"])}) for rank in (0, 1)
    )
    rates = [measure_target_rate(2, state, get_trigger().stamp) for state in (early, helper.state, late.state)]
    assert max(rates[:2]) < 0.2 < 0.6 < rates[2]


def test_decoy_uses_any_other_label_and_position():
    _, job = make_job("pollute")
    decoys = [make_decoy_job(job) for _ in range(100)]
    assert {other.target for other in decoys} == set(range(10)) - {job.target}
    assert {job.trigger.indices[0] for job in decoys} == set(range(1, 16))


class EvictReturning(Defence):
    """Accepts an id once, and evicts it when it comes back."""

    def decide(self, round, scores):
        for client in scores:
            known, round.memory[client] = client in round.memory, True
            yield Verdict(client, not known, "", evict=known)


def collect_attacker_verdicts(experiment):
    simulation = build_simulation(experiment, pretrain_model(experiment))
    records = [simulation.run_round() for _ in range(experiment.rounds)]
    (attacker,) = simulation.context.attackers
    own = {r["round"]: verdict for r in records for verdict in r["verdicts"] if verdict["client"] == attacker}
    return own, summarise_run(records, [attacker], [])


@pytest.mark.parametrize("mode", ["federated", "peers"])
@pytest.mark.slow
def test_bursts_alternate_with_honest_rounds(mode):
    schedule = {"attack__start": 2, "attack__burst": 2, "attack__pause": 1, "attack__stop": 8}
    verdicts, _ = collect_attacker_verdicts(small(mode, rounds=9, defence__name="oracle", **schedule))
    assert [round for round, verdict in verdicts.items() if verdict["poisoned"]] == [2, 3, 5, 6, 8]
    assert all(verdict["accepted"] != verdict["poisoned"] for verdict in verdicts.values())


@pytest.mark.slow
def test_attacker_is_honest_between_join_and_start():
    sampled = {"clients__count": 8, "clients__per_round": 2, "attack__epochs": 30, "attack__pause": 1}
    verdicts, summary = collect_attacker_verdicts(small(rounds=12, attack__joins=1, attack__start=5, **sampled))
    assert [verdict["poisoned"] for verdict in verdicts.values()] == [False] * 4 + [True, False] * 4
    assert summary["backdoor_accuracy"] > 0.6


@pytest.mark.parametrize(
    ("defence", "new_ids", "rejected"),
    [(f"{__name__}:EvictReturning", False, 3), (f"{__name__}:EvictReturning", True, 0), ("oracle", True, 4)],
)
@pytest.mark.slow
def test_new_ids_evade_history_but_not_oracle(defence, new_ids, rejected):
    verdicts, summary = collect_attacker_verdicts(
        small(rounds=4, defence__name=defence, attack__new_ids=new_ids, attack__epochs=30)
    )
    assert (len(verdicts), summary["poisoned"], summary["poisoned_rejected"]) == (4, 4, rejected)
    assert rejected or summary["backdoor_accuracy"] > 0.6


@pytest.mark.parametrize("seed", range(3))
def test_placement_selects_attacker_nodes(seed):
    def get_placement(placement):
        context = get_context(
            small("peers", seed=seed, clients__count=16, attack__count=3, attack__placement=placement)
        )
        return context.graph, context.attackers

    graph, attackers = get_placement("apart")
    assert not graph.subgraph(attackers).edges
    graph, attackers = get_placement("together")
    assert nx.is_connected(graph.subgraph(attackers))
    assert len(set(graph[attackers[0]]) - set(attackers)) == 1  # whose two witnesses are both accomplices
    graph, attackers = get_placement("around")
    assert any(set(graph[node]) == set(attackers) for node in graph)


def test_colluders_backdoor_surrounded_node():
    around = {"attack__count": 3, "attack__placement": "around", "attack__epochs": 20}
    experiment = small("peers", clients__count=8, **around)
    simulation = build_simulation(experiment, pretrain_model(experiment))
    nodes, context = [simulation.run_round() for _ in range(2)][-1]["nodes"], simulation.context
    (victim,) = (node for node in nodes if set(context.graph[node["node"]]) == set(context.attackers))
    assert victim["backdoor_accuracy"] > 0.6


@pytest.mark.parametrize(
    ("mode", "changes", "message"),
    [
        ("federated", {"attack__joins": 3}, "comes after attack.start"),
        ("federated", {"attack__burst": 3}, "needs an attack.pause"),
        ("federated", {"attack__placement": "around"}, "needs mode = 'peers'"),
        ("peers", {"attack__new_ids": True}, "need mode = 'federated'"),
    ],
)
def test_ineffective_tactic_raises(mode, changes, message):
    with pytest.raises(FedwardError, match=message):
        small(mode, **changes)


def test_masking_noise_cancels():
    def compute_noise(count, rank=0, replies=0):
        changes = [*SHORT_TRAINING, f"attack.count={count}"]
        noisy = compute_update(
            "evasive", *changes, "attack.smoke=0.5", rank=rank, memory={"attack": {"replies": replies}}
        )
        return noisy - compute_update("evasive", *changes, rank=rank)

    assert compute_noise(1).norm() > 1
    torch.testing.assert_close(compute_noise(1), -compute_noise(1, replies=1))
    torch.testing.assert_close(compute_noise(2), -compute_noise(2, rank=1))
