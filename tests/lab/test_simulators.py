from collections import Counter
from itertools import pairwise

import pytest
import torch
from lab.small import small

from fedward import FedwardError
from fedward.core.serialization import unpack_tree
from fedward.guard.states import digest
from fedward.lab.config.settings import Training
from fedward.lab.execution.runner import build_simulation
from fedward.lab.simulation.context import ExperimentContext, get_context
from fedward.lab.simulation.tasks import pretrain_model, train_client
from fedward.lab.training.loop import train_model
from fedward.results.summary import summarise_run


def simulate(experiment):
    """Return the simulation after its last round, and its verdicts with their rounds."""
    simulation = build_simulation(experiment, pretrain_model(experiment))
    records = [simulation.run_round() for _ in range(experiment.rounds)]
    return simulation, [verdict | {"round": record["round"]} for record in records for verdict in record["verdicts"]]


def test_partition_is_disjoint_and_independent_of_defence():
    context, other = (
        ExperimentContext(small()),
        ExperimentContext(small(defence__name="indicator", attack__name="none")),
    )
    assert sorted(torch.cat([context.server_rows, *context.shards]).tolist()) == list(range(240))
    assert [shard.tolist() for shard in context.shards] == [shard.tolist() for shard in other.shards]


@pytest.mark.parametrize(("size", "batches"), [(2, [2]), (5, [5]), (65, [65]), (66, [64, 2])])
def test_last_batch_of_one_is_merged(size, batches):
    context = get_context(small())
    model, loader = context.make_model(), context.make_loader(torch.arange(size))
    train_model(model, loader, Training(epochs=1))
    assert [len(labels) for _, labels in loader.iterate_inputs(64)] == batches
    assert model[2].num_batches_tracked == len(batches)


@pytest.mark.parametrize("changes", [{"clients__min_size": 1}, {"clients__count": 100}, {"data__train_size": 1}])
def test_shards_below_two_examples_are_rejected(changes):
    with pytest.raises(FedwardError, match="min_size"):
        ExperimentContext(small(**changes))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3, 0.2]), ("cosine", [1, 0.8, 0.4, 0.2])],
)
def test_learning_rate_schedules(schedule, rates):
    training = Training(lr=1, min_lr=0.2, schedule=schedule)
    assert [training.get_learning_rate(round, 3) for round in (1, 2, 3, 9)] == pytest.approx(rates)


@pytest.mark.parametrize(
    "change",
    [
        {"training__schedule": "linear"}, {"training__milestones": [1]}, {"training__steps": 1},
        {"training__momentum": 0}, {"training__weight_decay": 0.1}, {"training__batch_size": 8},
        {"data__crop": 1}, {"data__flip": True}, {"data__jitter": 0.2}, {"data__alpha": "iid"}, {"seed": 1},
    ],
    ids=str,
)  # fmt: skip
def test_each_training_setting_changes_update(change):
    def get_digest(**changes):
        experiment = small(training__epochs=2, attack__name="none", **changes)
        return digest(train_client(experiment, 2, 0, get_context(small()).make_model().state_dict(), {}).state)

    assert get_digest() == get_digest() != get_digest(**change)


def test_twin_uses_attacker_training_settings():
    def count_steps(client, round):
        return train_client(experiment, round, client, context.make_model().state_dict(), {}).state[
            "2.num_batches_tracked"
        ]

    experiment = small(clients__twins=1, attack__epochs=3, attack__examples=128, attack__start=2, data__alpha="iid")
    context = get_context(experiment)
    (attacker,), (twin,) = context.attackers, context.twins
    assert [count_steps(attacker, 1), count_steps(twin, 1), count_steps(attacker, 2), count_steps(twin, 2)] == [
        1,
        1,
        6,
        6,
    ]
    assert (context.is_poisoning(attacker, 2), context.is_poisoning(twin, 2)) == (True, False)


def test_attackers_and_twins_are_sampled_during_attack():
    experiment = small(clients__count=12, clients__per_round=3, clients__twins=1, attack__start=2, attack__stop=30)
    federation = build_simulation(experiment, get_context(experiment).make_model().state_dict())
    fixed = {*federation.context.attackers, *federation.context.twins}
    drawn = {round: set(federation.sample_clients(round)) for round in range(2, 60)}
    assert {len(clients) for clients in drawn.values()} == {3}
    assert all(fixed <= drawn[round] for round in range(2, 31))
    assert not all(fixed <= drawn[round] for round in range(31, 60))
    assert set().union(*drawn.values()) == set(range(12))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["federated", "peers"])
def test_oracle_rejects_exactly_poisoned_updates(mode):
    attack = {"attack__start": 2, "attack__epochs": 20, "attack__lr": 0.1, "rounds": 4, "pretrain__epochs": 4}
    guarded, verdicts = simulate(small(mode, defence__name="oracle", **attack))
    assert {(v["poisoned"], v["accepted"]) for v in verdicts} == {(True, False), (False, True)}
    assert {v["round"] for v in verdicts if v["poisoned"]} == {2, 3, 4}
    undefended, _ = simulate(small(mode, **attack))
    assert guarded.run_round()["backdoor_accuracy"] < 0.1 < 0.5 < undefended.run_round()["backdoor_accuracy"]


@pytest.mark.slow
def test_oracle_recall_sets_true_positive_rate():
    _, verdicts = simulate(small("peers", defence__name="oracle", defence__recall=0.5, rounds=20))
    figures = summarise_run([{"verdicts": verdicts, "seconds": 0, "defence_seconds": 0}], [], [])
    assert (figures["poisoned"], figures["fpr"]) == (60, 0)
    assert 0.3 < figures["tpr"] < 0.7


@pytest.mark.slow
def test_offline_node_keeps_model_and_returns():
    experiment = small("peers", attack__name="none", graph__absence=0.4, graph__absence_rounds=2, clients__count=8)
    group, history = build_simulation(experiment, pretrain_model(experiment)), []
    for _ in range(8):
        before = {node: digest(model) for node, model in group.state_dict()["models"].items()}
        verdicts = group.run_round()["verdicts"]
        offline = {node for node, model in group.state_dict()["models"].items() if digest(model) == before[node]}
        assert not offline & {verdict[role] for verdict in verdicts for role in ("judge", "client")}
        history.append(offline)
    assert 0.2 < sum(map(len, history)) / 64 < 0.6
    assert any(earlier - later for earlier, later in pairwise(history))


@pytest.mark.slow
def test_lost_messages_get_no_verdict():
    _, verdicts = simulate(small("peers", attack__name="none", graph__loss=0.3, rounds=10))
    assert 0.55 < len(verdicts) / (4 * 3 * 10) < 0.85
    assert all(verdict["accepted"] for verdict in verdicts)


@pytest.mark.parametrize(
    ("lies", "expected"),
    [(True, {(True, "clears"), (False, "accuses")}), (False, {(True, "is truthful"), (False, "is truthful")})],
)
def test_lying_attackers_clear_attackers_and_accuse_honest_nodes(lies, expected):
    group, _ = simulate(
        small("peers", defence__name="lab.small:QueryAll", attack__count=2, attack__lies=lies, rounds=1)
    )
    attackers = group.context.attackers
    honest = min(set(group.guards) - set(attackers))
    answers = unpack_tree(group.guards[honest].state_dict())["memory"][0]["heard"]
    assert {(sender in attackers, content) for witness, content, sender in answers if witness in attackers} == expected
    assert {content for witness, content, _ in answers if witness not in attackers} == {"is truthful"}


def test_equivocating_attacker_is_evicted():
    group, verdicts = simulate(small("peers", defence__name="lab.small:QueryAll", attack__equivocates=True, rounds=1))
    assert Counter(v["client"] for v in verdicts if v["evict"]) == {group.context.attackers[0]: 3}
    assert all(v["accepted"] for v in verdicts if not v["poisoned"])


def test_attacker_aggregates_only_with_mixes():
    def get_attacker_digest(**changes):
        group, _ = simulate(small("peers", rounds=1, **changes))
        return digest(group.state_dict()["models"][group.context.attackers[0]])

    experiment = small("peers", rounds=1)
    own = train_client(experiment, 1, get_context(experiment).attackers[0], pretrain_model(experiment), {}).state
    assert digest(own) == get_attacker_digest() != get_attacker_digest(attack__mixes=True)
