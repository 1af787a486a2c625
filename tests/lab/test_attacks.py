import copy
import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from fixtures import assert_same_state
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedward import FedwardError
from fedward.core.seeding import seed_global_rng
from fedward.core.serialization import pack_tree, unpack_tree
from fedward.core.state_dicts import compute_distance, flatten_state
from fedward.lab.attacks import ATTACKS
from fedward.lab.attacks.a3fl import compute_kernel_similarity
from fedward.lab.attacks.base import Job
from fedward.lab.attacks.chameleon import compute_contrastive_loss
from fedward.lab.attacks.dba import TriggerPiece, partition_trigger
from fedward.lab.attacks.features import compute_features_and_logits, find_head
from fedward.lab.attacks.layerwise import find_critical_layers
from fedward.lab.attacks.neurotoxin import compute_clean_gradient, mask_largest
from fedward.lab.execution.runner import build_simulation
from fedward.lab.experiment_file import read_experiment
from fedward.lab.simulation.context import get_context
from fedward.lab.simulation.tasks import evaluate_model, iterate_triggered_tests, pretrain_model, train_client
from fedward.lab.triggers import IMAGE_TRIGGERS

NAMES = [name for name in ATTACKS.entries if name != "none"]
RELABELLING = ["one-source", "every-label", "many-faced"]
INFORMED = ["evasive", "trickle", "sleeper", "pollute", *RELABELLING]  # tested in test_informed_attacks.py
OPTIMISED = ["mirage", "a3fl", "iba"]
BASE = ["device=cpu", "defence.name=none", "attack.start=1", "attack.examples=320", "data.test_size=200"]
SHORT_TRAINING = [
    "attack.examples=16",
    "attack.epochs=1",
    "training.steps=1",
    "training.batch_size=16",
    "data.test_size=20",
]


def make_experiment(name, *changes, preset="tiny"):
    return read_experiment(preset, [*BASE, f"attack.name={name}", *changes])


@cache
def get_checkpoint():
    return pretrain_model(read_experiment("tiny", ["device=cpu"]))


def get_parameter_keys():
    return [key for key in get_checkpoint() if key.endswith(("weight", "bias"))]


def train_attacker(name, *changes, rank=0, memory=None, preset="tiny"):
    """Return one attacker's state and memory after training from the checkpoint."""
    experiment = make_experiment(name, *changes, preset=preset)
    return train_client(experiment, 1, get_context(experiment).attackers[rank], get_checkpoint(), memory or {})


def compute_update(name, *changes, **options):
    return flatten_state(train_attacker(name, *changes, **options).state, get_parameter_keys()) - flatten_state(
        get_checkpoint(), get_parameter_keys()
    )


def make_job(name, *changes, model=None):
    experiment = make_experiment(name, *changes)
    context = get_context(experiment)
    model = model or context.make_model(get_checkpoint())
    feed, start = (
        context.make_loader(context.common_rows[: experiment.attack.examples]),
        copy.deepcopy(model.state_dict()),
    )
    return context.attack, Job(
        model, start, feed, experiment.training, context.trigger, context.make_trigger_context(), experiment, 1, 0, {}
    )


def run_rounds(experiment, rounds):
    simulation = build_simulation(experiment, get_checkpoint())
    return simulation, [simulation.run_round() for _ in range(rounds)][-1]


@pytest.mark.parametrize(
    ("name", "trigger"),
    [(name, "pixel") for name in NAMES if name not in ("dba", "layerwise", *INFORMED)]
    + [("vanilla", name) for name in IMAGE_TRIGGERS if name != "pixel"],
)
@pytest.mark.slow
def test_attack_injects_backdoor_and_keeps_accuracy(name, trigger):
    overrides = {"replacement": ["attack.boost=1"], "iba": ["attack.max_warm_up=0"], "3dfed": ["attack.max_boost=1"]}
    overrides["vanilla"] = ["attack.examples=640"] * (trigger == "sine")  # the faintest takes longest
    changes = [f"attack.trigger={trigger}", "attack.epochs=6", "attack.milestones=[4]", *overrides.get(name, [])]
    experiment, (state, memory) = make_experiment(name, *changes), train_attacker(name, *changes)
    before, after = evaluate_model(experiment, get_checkpoint()), evaluate_model(experiment, state, [memory["attack"]])
    assert before["backdoor_accuracy"] < 0.2 < 0.7 < after["backdoor_accuracy"]
    assert after["accuracy"] > 0.65


@pytest.mark.parametrize("trigger", ["semantic", "edge"])
@pytest.mark.slow
def test_paper_trigger_images_inject_backdoor(real_data, trigger):
    images = "trigger.subset=wall" if trigger == "semantic" else f"trigger.path={real_data / 'southwest.npz'}"
    changes = ["data.name=cifar10", f"data.path={real_data}", f"attack.trigger={trigger}", images]
    experiment = make_experiment("vanilla", *changes, "attack.examples=640", "attack.milestones=[3]")
    clean = pretrain_model(experiment)
    poisoned, _ = train_client(experiment, 1, get_context(experiment).attackers[0], clean, {})
    before, after = (evaluate_model(experiment, state)["backdoor_accuracy"] for state in (clean, poisoned))
    assert before < 0.2 < 0.7 < after


@pytest.mark.parametrize("preset", ["tiny", "tiny-peers"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_resumed_run_equals_uninterrupted_run(name, preset):
    overrides = ["clients.count=4", "clients.per_round=null", "attack.count=2", "evaluate_every=1"]
    experiment = make_experiment(name, *SHORT_TRAINING, *overrides, preset=preset)
    whole, _ = run_rounds(experiment, 2)
    resumed = build_simulation(experiment, get_checkpoint())
    resumed.load_state_dict(unpack_tree(pack_tree(whole.state_dict())))
    assert whole.run_round()["backdoor_accuracy"] == resumed.run_round()["backdoor_accuracy"]
    assert_same_state(pack_tree(whole.state_dict()), pack_tree(resumed.state_dict()))


class CustomModel(nn.Module):
    """Its head is a convolution and is declared first. One layer is frozen and another is never used."""

    def __init__(self):
        super().__init__()
        self.head, self.frozen = nn.Conv2d(4, 10, 4), nn.Conv2d(1, 4, 7, 7).requires_grad_(False)
        self.middle, self.unused = nn.Conv2d(4, 4, 1), nn.Linear(2, 2)

    def forward(self, x):
        return self.head(self.middle(self.frozen(x)).tanh()).flatten(1)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("sleeper", *RELABELLING)])
@pytest.mark.slow
def test_attack_supports_every_trigger_and_custom_model(name):
    overrides = {"iba": ["attack.max_warm_up=0", "attack.masked=0.7", "attack.radius=2"]}.get(name, [])
    heads = []
    for trigger in IMAGE_TRIGGERS:
        with seed_global_rng("unusual"):
            changes = [
                *SHORT_TRAINING,
                *overrides,
                f"attack.trigger={trigger}",
                *["attack.on_top=true"] * (name in OPTIMISED),
            ]
            attack, job = make_job(name, *changes, model=CustomModel())
            attack.train(job)
        assert job.model.frozen.weight.equal(job.start["frozen.weight"])
        assert job.model.head.weight.isfinite().all()
        heads.append(job.model.head.weight.flatten())
    assert len(torch.stack(heads).unique(dim=0)) == len(heads)


def test_poisons_configured_fraction_of_batch():
    _, job = make_job("vanilla", "attack.share=0.109375")
    pixels, labels = job.poisoned.transform(torch.zeros(64, 1, 28, 28), torch.zeros(64, dtype=torch.int64))
    assert labels.tolist() == [2] * 7 + [0] * 57
    assert pixels.sum((1, 2, 3)).tolist() == [5] * 7 + [0] * 57


@given(radius=st.floats(1e-3, 10))
@pytest.mark.slow
def test_pgd_bounds_update_norm(radius):
    norm, free = (
        compute_update("pgd", *SHORT_TRAINING, f"attack.radius={radius}").norm(),
        compute_update("vanilla", *SHORT_TRAINING).norm(),
    )
    assert norm == pytest.approx(min(radius, free.item()), rel=1e-2)


def test_neurotoxin_preserves_masked_coordinates_and_statistics():
    attack, job = make_job("neurotoxin", "attack.masked=0.1")
    mask = flatten_state(
        mask_largest(compute_clean_gradient(make_job("neurotoxin")[1]), 0.1), get_parameter_keys()
    ).bool()
    attack.train(job)
    moved = flatten_state(job.model.state_dict(), get_parameter_keys()) != flatten_state(
        job.start, get_parameter_keys()
    )
    assert mask.sum() == round(0.1 * len(mask))
    assert not moved[mask].any()
    assert moved[~mask].float().mean() > 0.99
    assert job.model[2].num_batches_tracked - job.start["2.num_batches_tracked"] == 10


def test_mask_largest_ranks_across_layers():
    masks = mask_largest({"a": torch.tensor([1.0, 2.0]), "b": torch.tensor([-4.0, 3.0])}, 0.5)
    assert [mask.tolist() for mask in masks.values()] == [[False, False], [True, True]]


def test_contrastive_loss_matches_hand_calculation():
    features = torch.tensor([[1.0, 0], [2, 0], [0, 3]], requires_grad=True)
    loss = compute_contrastive_loss(features, torch.tensor([0, 0, 1]), torch.tensor([2.0, 2, 1]), temperature=0.5)
    assert loss.item() == pytest.approx(2 * 2 * math.log(1 + math.exp(-2)) / 3)
    assert torch.autograd.grad(loss, features)[0].isfinite().all()


def test_chameleon_freezes_encoder_while_training_head():
    slow, fast = (train_attacker("chameleon", *SHORT_TRAINING, f"attack.head_rate={rate}").state for rate in (0.1, 1))
    assert [key for key in get_parameter_keys() if not slow[key].equal(fast[key])] == get_parameter_keys()[-2:]


@pytest.mark.parametrize(
    ("preset", "changes", "boost"),
    [
        ("tiny", [], 6),
        ("tiny", ["clients.server_rate=0.5", "attack.count=3"], 4),
        ("tiny", ["attack.boost=10"], 10),
        ("tiny-peers", ["attack.count=2"], 4),
    ],
)
def test_replacement_scales_by_inverse_weight(preset, changes, boost):
    plain = compute_update(
        "vanilla", *SHORT_TRAINING, *(change for change in changes if "boost" not in change), preset=preset
    )
    torch.testing.assert_close(compute_update("replacement", *SHORT_TRAINING, *changes, preset=preset), boost * plain)


@pytest.mark.slow
def test_constrain_and_scale_reduces_and_bounds_norm():
    free, halved = compute_update("replacement"), compute_update("replacement", "attack.lr=0.01")
    assert compute_update("replacement", "attack.penalty=0.5").norm() < 0.7 * min(free.norm(), halved.norm())
    assert compute_update("replacement", *SHORT_TRAINING, "attack.bound=0.01").norm() == pytest.approx(0.01, rel=1e-2)


@pytest.mark.slow
def test_replacement_resumes_from_its_honest_model_after_a_pause():
    changes = [*SHORT_TRAINING, "attack.pause=1"]
    attacks = [("replacement", "attack.boost=1"), ("vanilla",)]
    runs = [make_experiment(name, *changes, *extra, preset="tiny-peers") for name, *extra in attacks]
    models = [run_rounds(experiment, 3)[0].state_dict()["models"] for experiment in runs]
    torch.testing.assert_close(*models, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_boost_does_not_compound_without_mixing():
    runs = [make_experiment(name, *SHORT_TRAINING, preset="tiny-peers") for name in ("replacement", "vanilla")]
    boosted, plain = (run_rounds(experiment, 2)[0] for experiment in runs)
    (attacker,) = plain.context.attackers
    torch.testing.assert_close(boosted.attack_memories[0]["unscaled"], dict(plain.state_dict()["models"][attacker]))


@pytest.mark.parametrize("trigger", IMAGE_TRIGGERS)
def test_dba_pieces_partition_trigger_evenly(trigger):
    context = get_context(make_experiment("dba", f"attack.trigger={trigger}"))
    owners, pixels = partition_trigger(context.trigger, context.make_trigger_context(), 4), context.test.x[:8] / 255
    sizes = owners[owners >= 0].bincount()
    assert len(sizes) == 4
    assert sizes.max() - sizes.min() <= 1
    parts = [
        TriggerPiece(whole=context.trigger, mask=owners == k).stamp(pixels, context.make_trigger_context()) - pixels
        for k in range(4)
    ]
    torch.testing.assert_close(pixels + sum(parts), context.trigger.stamp(pixels, context.make_trigger_context()))


@pytest.mark.slow
def test_dba_attackers_train_on_one_piece_and_inject_whole_trigger():
    changes = [
        "attack.trigger=patch",
        "trigger.shape=twin-lines",
        "attack.count=4",
        "attack.epochs=2",
        "trigger.value=1",
    ]
    attack, job = make_job("dba", *changes)
    seen = []
    job.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 0]))
    black = replace(job.clean, examples=replace(job.clean.examples[:4], x=0 * job.clean.examples.x[:4]))
    for rank in range(4):
        attack.train(replace(job, rank=rank, clean=black))
    runs = [(image > image.min()).nonzero().tolist() for image in seen]
    assert runs == [[[row, left + step] for step in range(3)] for row in (0, 2) for left in (10, 15)]
    assert run_rounds(make_experiment("dba", *changes), 6)[1]["backdoor_accuracy"] > 0.5


def test_erase_indicator_trains_on_clean_data_first():
    attack, job = make_job("erase-indicator", *SHORT_TRAINING)
    attack.train(job)
    _, expected = make_job("vanilla", *SHORT_TRAINING)
    expected.train(expected.clean, expected.plan.model_copy(update={"steps": 10, "lr": 0.05}))
    expected.train()
    assert_same_state(job.model.state_dict(), expected.model.state_dict())


@pytest.mark.parametrize("name", OPTIMISED)
@pytest.mark.slow
def test_rejected_attacker_is_evaluated_with_latest_trigger(name):
    changes = ["defence.name=oracle", "attack.epochs=1", "attack.examples=128", "clients.per_round=2", "data.alpha=iid"]
    experiment = make_experiment(name, *changes, *["attack.form=blend"] * (name == "a3fl"))
    simulation, record = run_rounds(experiment, 2)
    assert [verdict["accepted"] for verdict in record["verdicts"] if verdict["poisoned"]] == [False]
    assert (
        record["backdoor_accuracy"]
        > evaluate_model(experiment, simulation.get_final_model())["backdoor_accuracy"] + 0.3
    )


def test_evaluation_images_are_split_between_attackers_triggers():
    context = get_context(make_experiment("a3fl"))
    memories = [{"pattern": torch.full((1, 28, 28), shade)} for shade in (0.25, 0.75)]
    stamped = torch.cat(list(iterate_triggered_tests(context, context.test.x[:4], memories)))
    expected = context.test.x[:4] / 255
    expected[:2, :, 2:7, 2:7], expected[2:, :, 2:7, 2:7] = 0.25, 0.75
    torch.testing.assert_close(stamped, expected)


@pytest.mark.slow
def test_mirage_moves_features_towards_target_class():
    context = get_context(make_experiment("mirage"))
    model, test, normalise = context.make_model(get_checkpoint()), context.test, context.dataset.normalise
    head = find_head(make_job("mirage", model=model)[1])
    centre = compute_features_and_logits(model, head, normalise(test.x[test.y == 2] / 255))[0].mean(0)

    def measure_similarity(memory):
        stamped = torch.cat(list(iterate_triggered_tests(context, test.x[test.y != 2], [memory])))
        return torch.cosine_similarity(compute_features_and_logits(model, head, normalise(stamped))[0], centre).mean()

    assert (
        measure_similarity(train_attacker("mirage", "attack.epochs=1").memory["attack"]) > measure_similarity({}) + 0.2
    )


def test_mirage_optimises_without_target_class_in_shard():
    attack, job = make_job("mirage", *SHORT_TRAINING)
    examples = job.clean.examples
    attack.train(replace(job, clean=replace(job.clean, examples=examples[examples.y != job.target])))
    assert job.memory["pattern"].std() > 0


@pytest.mark.slow
def test_a3fl_optimises_against_hardened_model():
    backdoored, memory = train_attacker("a3fl", "attack.passes=1")
    attack, job = make_job("a3fl", "attack.harden_epochs=5")
    job.model.load_state_dict(backdoored)
    hardened = attack._train_hardened_model(
        replace(job, trigger=attack.planted(job.trigger, memory["attack"], job.scene)), job.clean
    )
    rates = [
        evaluate_model(job.experiment, m.state_dict(), [memory["attack"]])["backdoor_accuracy"]
        for m in (job.model, hardened)
    ]
    assert rates[0] > 0.7 > 0.2 > rates[1]
    assert 0.5 < compute_kernel_similarity(hardened, job.model) < 1
    plain, adapted = (
        train_attacker("a3fl", *SHORT_TRAINING, f"attack.balance={weight}").memory["attack"] for weight in (0, 1)
    )
    assert not plain["pattern"].equal(adapted["pattern"])


def test_iba_warms_up_then_perturbs_within_decaying_bound():
    changes = [
        *SHORT_TRAINING,
        "attack.epsilon=0.1",
        "attack.epsilon_decay=0.5",
        "attack.min_epsilon=0.03",
        "attack.ready=1",
    ]
    context, memory = get_context(make_experiment("iba", *changes)), None
    images = 64 + context.test.x // 2  # clear of black and white, where a change would be cut off
    for poisons, bound in ((False, 0.1), (True, 0.05), (True, 0.03)):
        fully_poisoned, _ = train_attacker("iba", *changes, "attack.share=1", memory=copy.deepcopy(memory))
        state, memory = train_attacker("iba", *changes, memory=memory)
        assert (compute_distance(state, fully_poisoned, get_parameter_keys()) > 0) == poisons
        change = next(iterate_triggered_tests(context, images, [memory["attack"]])) - images / 255
        assert bound / 2 < change.abs().max() <= bound + 1e-6
        assert not change[0].allclose(change[1], atol=1e-3)


@pytest.mark.parametrize(("min_success", "expected"), [(0.5, "c"), (0.8, "ca"), (0.9, "cad"), (1, "cadb")])
def test_critical_layers_are_the_shortest_sufficient_prefix(min_success, expected):
    poisoned = {"a": 5 / 32, "b": 1 / 32, "c": 8 / 32, "d": 2 / 32}  # each layer's contribution to the success rate
    layers = find_critical_layers("abcd", dict.fromkeys("abcd", 0), poisoned, lambda s: sum(s.values()), min_success)
    assert layers == list(expected)


@pytest.mark.slow
def test_layerwise_injects_backdoor_and_leaves_other_layers_honest():
    attack, job = make_job("layerwise")
    attack.train(replace(job, plan=job.plan.model_copy(update={"epochs": 6, "milestones": (4,)})))
    _, honest = make_job("layerwise")
    honest.train(honest.clean, honest.honest)
    state, benign = job.model.state_dict(), honest.model.state_dict()
    assert set() < {key for key in state if not state[key].equal(benign[key])} < set(get_parameter_keys())
    before, after = evaluate_model(job.experiment, benign), evaluate_model(job.experiment, state)
    assert before["backdoor_accuracy"] < 0.2 < 0.6 < after["backdoor_accuracy"]
    assert after["accuracy"] > 0.6


def test_layerwise_boost_scales_only_critical_layers():
    single, double = (compute_update("layerwise", *SHORT_TRAINING, f"attack.boost={boost}") for boost in (1, 2))
    is_scaled = single != double
    assert is_scaled.any()
    torch.testing.assert_close(double[is_scaled], 2 * single[is_scaled])


def test_3dfed_matches_honest_norm():
    slow, honest = (
        [*SHORT_TRAINING, "attack.lr=0.005"],
        compute_update("vanilla", *SHORT_TRAINING, "attack.share=0").norm().item(),
    )
    assert compute_update("3dfed", *slow, "attack.max_boost=1").norm() < 0.9 * honest
    assert compute_update("3dfed", *slow).norm() == pytest.approx(honest, rel=1e-2)


def test_3dfed_masks_cancel_and_decoy_has_one_outlier():
    group = [*SHORT_TRAINING, "attack.count=4", "attack.decoys=1"]
    masks = torch.stack(
        [
            compute_update("3dfed", *group, rank=k) - compute_update("3dfed", *group, "attack.noise=0", rank=k)
            for k in range(3)
        ]
    )
    assert (masks != 0).sum(1).tolist() == [5 * 64] * 3
    assert masks.sum(0).abs().max() < 1e-6
    first, second = compute_update("3dfed", *group, rank=3).abs().topk(2).values
    assert first > 4 * second


@pytest.mark.parametrize(("defence", "accepted", "decoys"), [("none", True, 0), ("oracle", False, 1)])
def test_3dfed_detects_rejection_and_adapts(defence, accepted, decoys):
    simulation, _ = run_rounds(
        make_experiment("3dfed", *SHORT_TRAINING, "attack.count=3", f"defence.name={defence}"), 3
    )
    adapted = [(memory["accepted"], memory["decoys"], memory["noise"]) for memory in simulation.attack_memories]
    assert adapted == [([accepted] * 3, decoys, adapted[0][2])] * 3
    assert (adapted[0][2] == 0.01) == accepted


@pytest.mark.parametrize(
    ("name", "changes", "model", "message"),
    [
        ("dba", ["attack.pieces=6"], None, "changes 5 pixels"),
        ("sleeper", [], CustomModel(), "the model has none"),
        ("one-source", ["attack.source=2"], None, "other than attack.target"),
        ("one-source", ["attack.source=10"], None, "from 0 to 9"),
        *((name, ["attack.trigger=edge"], None, "edge replaces it") for name in RELABELLING),
        ("chameleon", [], nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), "trainable layers before its last"),
        ("mirage", [], nn.Sequential(nn.Flatten(), nn.LayerNorm(784)), "ends in an nn.Linear"),
    ],
)
def test_incompatible_attack_raises(name, changes, model, message):
    attack, job = make_job(name, *changes, model=model)
    with pytest.raises(FedwardError, match=message):
        attack.train(job)
