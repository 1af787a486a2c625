"""What must hold for every registered defence, driven through the guard that users deploy."""

import copy
import math
import pickle
import random
from collections import OrderedDict
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fixtures import SHAPE, add_noise, assert_same_state, build_toy_model, make_toy_probes
from torch import nn

from fedward import FedwardError, Guard, PeerGuard
from fedward.core.seeding import make_generator, seed_global_rng
from fedward.defences import DEFENCES, PEER_DEFENCES
from fedward.guard.states import digest

pytestmark = pytest.mark.filterwarnings("error")

CLIENT_COUNT = 7
FAST_SETTINGS = {
    "deepsight": {"samples": 16, "seeds": 1},
    "indicator": {"ood_size": 32, "max_passes": 4, "lr": 0.05, "batch_size": 16},
    "argus": {"steps": 1, "test_size": 8, "threshold": 0.25, "similarity": 0.3},
    "argus-local": {"steps": 1, "test_size": 8},
    "rflbat": {"max_clusters": 3},
}
# Values to try where scaling the setting's default would not do.
OTHER_VALUES = {
    "damping": [False],
    "layer": ["7"],
    "ood": [make_toy_probes(32, seed=5)],
    "learnt": [0.01],
    "min_cluster_size": [2, 8],
    "cluster_outlier_ratio": [1],
    "outlier_ratio": [1],
    "max_clusters": [1],
    "confidence": [0.1],
    "own_bound": [1e-3],
    "max_sources": [1],
    "similarity": [1],
    "labels": [[0, 1, 2, 3] * 6],
}


@dataclass(frozen=True)
class Case:
    name: str
    peers: bool = False

    def __str__(self):
        return f"peer-{self.name}" if self.peers else self.name

    @property
    def defence_type(self):
        return (PEER_DEFENCES if self.peers else DEFENCES).load(self.name)

    def make_defence(self, **settings):
        return self.defence_type(**FAST_SETTINGS.get(self.name, {}) | settings)


CASES = [Case(name) for name in DEFENCES.entries] + [Case(name, peers=True) for name in PEER_DEFENCES.entries]
SLOW_DEFENCES = {"contrast", "indicator", "argus", "argus-local"}
PARAMETERS = {case: pytest.param(case, marks=[pytest.mark.slow] * (case.name in SLOW_DEFENCES)) for case in CASES}
every_defence = pytest.mark.parametrize("case", PARAMETERS.values(), ids=str)
every_real_defence = pytest.mark.parametrize("case", [PARAMETERS[c] for c in CASES if c.name != "none"], ids=str)


class GuardHarness:
    """A server, or a node whose neighbours all have one more neighbour, the witness."""

    def __init__(self, case, model=None, *, defence=None, probes=None, keys=None, witness=False, executor=None):
        self.model = build_toy_model() if model is None else model
        self.state = {k: v.clone() for k, v in self.model.state_dict().items() if keys is None or k in keys}
        shared = {
            "defence": defence or case.make_defence(),
            "probes": make_toy_probes(24) if probes is None else probes,
        }
        self.peers, self.witness = case.peers, None
        if not case.peers:
            self.guard = Guard(self.model, seed=0, executor=executor, **shared)
            return
        if witness:
            shared["labels"] = torch.arange(24) % 4
        neighbours = dict.fromkeys(range(CLIENT_COUNT + 1), ("node", "witness"))
        self.guard = PeerGuard(self.model, node="node", neighbours=neighbours, seed=0, executor=executor, **shared)
        if witness:
            self.witness = PeerGuard(self.model, node="witness", neighbours=neighbours, seed=1, **shared)

    def run_round(self, reply=None, **options):
        """One round, in which `reply(sent)` gives the replies."""
        self.sent = self.guard.broadcast(self.state)
        self.replies = (reply or make_varied_replies)(self.sent)
        if not self.peers:
            review = self.guard.review(self.replies, **options)
        else:
            questions, answers = self.guard.inspect(self.sent, self.replies), []
            if self.witness:
                self.witness.inspect(self.sent, self.replies)
                answers = self.witness.answer(questions)
                self.witness.review()
            review = self.guard.review(answers)
        self.state = review.state
        return review


def make_varied_replies(sent):
    return {client: add_noise(sent, client, 0.01 + 0.002 * client) for client in range(CLIENT_COUNT)}


def make_hostile_replies(sent):
    """Two pairs of near-duplicate replies, of which one has a backdoor; and an update with a large norm."""
    replies = make_varied_replies(sent)
    long = replies[0] | {"9.bias": sent["9.bias"] + 4}
    far = {key: value + train_backdoor_update().get(key, 0) for key, value in sent.items()}
    return replies | {0: long, 4: add_noise(replies[3], 4, 0.012), 5: add_noise(far, 5), 6: add_noise(far, 6)}


@cache
def train_backdoor_update():
    """The update that sends inputs with a bright corner to label 1, and leaves others as they were."""
    model, x = build_toy_model().eval(), make_toy_probes(32, seed=9)
    triggered = x.clone()
    triggered[:, :, :3, :3] += 1
    targets = torch.cat([model(x).detach().softmax(1), torch.eye(4)[1].expand(len(x), 4)])
    for _ in range(60):
        gradients = torch.autograd.grad(F.cross_entropy(model(torch.cat([x, triggered])), targets), model.parameters())
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= 0.5 * gradient
    return {
        key: value.detach() - build_toy_model().get_parameter(key).detach() for key, value in model.named_parameters()
    }


def make_duplicate_replies(sent):
    return {client: add_noise(sent, client // 4) for client in range(CLIENT_COUNT)}


def map_replies(change):
    return lambda sent: {client: change(client, reply) for client, reply in make_varied_replies(sent).items()}


@cache
def get_baseline_review(case):
    return GuardHarness(case).run_round()


def assert_same_review(first, second):
    assert first.verdicts == second.verdicts
    assert_same_state(first.state, second.state)


def assert_valid_review(review, like):
    assert [(k, v.dtype, v.shape) for k, v in review.state.items()] == [(k, v.dtype, v.shape) for k, v in like.items()]
    assert all(value.isfinite().all() and not value.requires_grad for value in review.state.values())
    for verdict in review.verdicts.values():
        assert type(verdict.accepted) is bool
        assert verdict.reason
        assert "cannot be scored" not in verdict.reason
        assert all(math.isfinite(number) for number in (verdict.score or 0, *verdict.evidence.values()))


@every_defence
def test_ordinary_round_updates_the_model(case):
    review, start = get_baseline_review(case), build_toy_model().state_dict()
    assert_valid_review(review, start)
    assert review.accepted
    assert not torch.equal(review.state["9.weight"], start["9.weight"])


@every_defence
def test_integer_buffers_keep_the_value_that_was_sent(case):
    harness = GuardHarness(case)
    harness.state["1.num_batches_tracked"] += 2
    review = harness.run_round(
        map_replies(lambda c, reply: reply | {"1.num_batches_tracked": torch.tensor(8 if c % 2 else 3)})
    )
    torch.testing.assert_close(review.state["1.num_batches_tracked"], torch.tensor(2))


@every_defence
def test_buffers_are_averaged_over_the_accepted_alone(case):
    means = [0.0, 0.02, 0.04, 0.06, 0.08, 0.1, 0.12, 100.0]
    harness = GuardHarness(case)
    harness.guard.evict(CLIENT_COUNT)
    review = harness.run_round(
        lambda sent: {
            c: add_noise(sent, c) | {"1.running_mean": torch.full((4,), mean)} for c, mean in enumerate(means)
        }
    )
    assert review.accepted
    assert set(review.weights) == set(review.accepted) - {CLIENT_COUNT}
    # A node's own mean is 0. The means are evenly spaced, so their median is their mean too.
    expected = sum(share * means[client] for client, share in review.weights.items())
    assert review.state["1.running_mean"].tolist() == pytest.approx([expected] * 4, abs=1e-6)


@every_defence
def test_one_zero_update_gives_finite_scores(case):
    harness = GuardHarness(case)
    assert_valid_review(harness.run_round(lambda sent: make_varied_replies(sent) | {0: sent}), harness.sent)


@every_defence
def test_zero_updates_alone_leave_the_model_as_it_was(case):
    harness = GuardHarness(case)
    start = harness.state
    review = harness.run_round(lambda sent: dict.fromkeys(range(CLIENT_COUNT), sent))
    assert_valid_review(review, start)
    assert_same_state(review.state, harness.sent if review.accepted else start)


@every_defence
def test_equal_replies_are_judged_without_error(case):
    harness = GuardHarness(case)
    assert_valid_review(harness.run_round(make_duplicate_replies), harness.sent)


@every_defence
def test_with_nothing_to_average_the_model_is_kept(case):
    harness = GuardHarness(case)
    harness.run_round()  # so that anything left over from a round would show
    rounds = [(lambda sent: {}, {}), (lambda sent: {0: "invalid", 1: {}}, {})]
    if not case.peers:
        rounds.append((make_varied_replies, {"weights": dict.fromkeys(range(CLIENT_COUNT), 0)}))
    for reply, options in rounds:
        start = harness.state
        review = harness.run_round(reply, **options)
        assert not review.accepted
        assert "unchanged" in review.note
        assert_same_state(review.state, harness.sent if case.peers else start)


@every_defence
def test_a_round_with_few_replies_has_an_outcome(case):
    harness = GuardHarness(case)
    for count in (1, 2, 3):
        review = harness.run_round(
            lambda sent, count=count: {client: add_noise(sent, client) for client in range(count)}
        )
        assert_valid_review(review, harness.sent)
        assert review.accepted or "unchanged" in review.note


@every_defence
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_reply_has_no_effect(case, value):
    def replies(sent):
        broken = add_noise(sent, 99)
        broken["5.weight"][3, 3] = value
        return make_varied_replies(sent) | {CLIENT_COUNT: broken}

    review = GuardHarness(case).run_round(replies)
    verdict = review.verdicts.pop(CLIENT_COUNT)
    assert (verdict.accepted, verdict.score) == (False, None)
    assert_same_review(review, get_baseline_review(case))


@every_defence
def test_the_order_of_keys_and_replies_and_wrapper_prefixes_change_nothing(case):
    def reorder_and_prefix(client, reply):
        prefix = ("module.", "_module.", "_orig_mod.", "")[client % 4]
        return {prefix + key: reply[key] for key in (reversed(reply) if client % 2 else reply)}

    review = GuardHarness(case).run_round(lambda sent: dict(reversed(map_replies(reorder_and_prefix)(sent).items())))
    assert_same_review(review, get_baseline_review(case))


@every_defence
def test_callers_tensors_and_random_state_are_unchanged(case, capfd):
    def get_random_states():
        return torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state()), random.getstate()  # noqa: NPY002

    def replies(sent):
        actual = make_hostile_replies(sent)
        kept.append((actual, copy.deepcopy(actual)))
        return actual

    model, probes, kept, before = build_toy_model(), make_toy_probes(24), [], get_random_states()
    harness = GuardHarness(case, model, probes=probes)
    for _ in range(2):
        kept.append(({0: harness.state}, {0: copy.deepcopy(harness.state)}))
        harness.run_round(replies)
    for states, originals in kept:
        for client in states:
            assert_same_state(states[client], originals[client])
    assert_same_state(model.state_dict(), build_toy_model().state_dict())
    assert all(layer.training and not layer._forward_hooks for layer in model.modules())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert torch.equal(probes, make_toy_probes(24))
    assert get_random_states() == before
    assert capfd.readouterr() == ("", "")


@every_defence
def test_restored_guard_gives_the_same_results(case):
    first, second = GuardHarness(case), GuardHarness(case)
    first.run_round()
    first.run_round(make_hostile_replies)
    second.guard.load_state_dict(first.guard.state_dict())
    second.state = first.state
    assert_same_review(first.run_round(), second.run_round())


@every_defence
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")], ids=["no_grad", "inference", "cast"]
)
def test_grad_mode_and_autocast_do_not_affect_results(case, mode):
    model = build_toy_model()
    with mode():
        review = GuardHarness(case, model).run_round()
    assert_same_review(review, get_baseline_review(case))


@every_defence
def test_scoring_can_run_in_another_process(case):
    def map_through_pickle(task, *columns):
        return [
            pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(task))(*row))) for row in zip(*columns, strict=True)
        ]

    harness = GuardHarness(case, executor=SimpleNamespace(map=map_through_pickle))
    assert_same_review(harness.run_round(), get_baseline_review(case))


@every_defence
def test_saved_state_does_not_grow_with_the_rounds(case):
    def count_saved_values():
        return sum(tensor.numel() for name, tensor in harness.guard.state_dict().items() if name != "tree")

    harness, sizes = GuardHarness(case), []
    for _ in range(5):
        harness.run_round(lambda sent: {client: add_noise(sent, client) for client in range(2)})
        sizes.append(count_saved_values())
    assert sizes[-1] <= sizes[2]


def run_two_rounds(case, **settings):
    """Each round's review, and all that can be seen of the round, the measurements of each reply included."""

    def map_and_record(task, *columns):
        scores.append(list(map(task, *columns)))
        return scores[-1]

    scores = []
    harness = GuardHarness(
        case, defence=case.make_defence(**settings), witness=True, executor=SimpleNamespace(map=map_and_record)
    )
    # On so few points, RFLBAT's gap statistic finds clusters only among copies.
    for number, replies in enumerate(
        [make_hostile_replies, make_duplicate_replies if case.name == "rflbat" else make_hostile_replies]
    ):
        review = harness.run_round(replies)
        yield review, (review.verdicts, digest(harness.sent), digest(review.state), repr(scores))
        if case.peers:
            harness.state = add_noise(harness.state, 70 + number)  # a node trains between rounds


@cache
def get_default_two_rounds(case):
    return list(run_two_rounds(case))


@every_real_defence
def test_result_differs_from_plain_averaging(case):
    (review, _), (plain, _) = get_default_two_rounds(case)[-1], get_default_two_rounds(Case("none", case.peers))[-1]
    assert not torch.allclose(review.state["9.weight"], plain.state["9.weight"], rtol=0, atol=1e-5)


def list_other_values(key, value):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if isinstance(value, bool):
        return [not value]
    if value is None:
        return [1, 0.5, 8]
    return [value + 1, value // 4, value * 4, 1] if isinstance(value, int) else [value / 4, value * 2, value + 0.5, 1.0]


@every_real_defence
def test_each_setting_has_an_effect(case):
    def has_effect(key, value):
        try:
            case.make_defence(**{key: value})
        except FedwardError:
            return False
        try:
            pairs = zip(run_two_rounds(case, **{key: value}), get_default_two_rounds(case), strict=True)
            return any(seen != usual for (_, seen), (_, usual) in pairs)
        except FedwardError:
            return key == "layer"  # a layer that will not do is refused

    settings = dict(case.make_defence())
    assert [key for key in settings if not any(has_effect(key, v) for v in list_other_values(key, settings[key]))] == []


@every_defence
def test_a_misspelt_setting_is_refused_with_the_right_key(case):
    with pytest.raises(FedwardError, match="has no setting 'colour'"):
        case.defence_type(colour=1)
    for key in case.defence_type.model_fields:
        with pytest.raises(FedwardError, match=f"did you mean '{key}'"):
            case.defence_type(**{key + key[-1]: 1})


@every_defence
def test_defence_has_its_registered_name_and_is_importable(case):
    from fedward import defences

    assert case.defence_type.name == case.name
    assert getattr(defences, case.defence_type.__name__) is case.defence_type


@every_defence
def test_defence_chains_with_clipping(case):
    # Among peers the bound is on the distance from the node's own model, which is what was sent here.
    clip = (
        Case("p2pcd", True).make_defence(neighbour_bound=0.05)
        if case.peers
        else Case("norm-clip").make_defence(bound=0.05)
    )
    harness = GuardHarness(case, defence=[case.make_defence(), clip])
    review = harness.run_round()
    assert harness.guard.defence == f"{case.name}+{clip.name}"
    assert review.accepted == get_baseline_review(case).accepted
    for reply in review.replies.values():
        norms = [torch.dist(reply[key], harness.sent[key]) for key, _ in harness.model.named_parameters()]
        assert math.hypot(*norms) == pytest.approx(0.05, rel=1e-3)


def test_a_chain_can_be_named():
    guard = Guard(build_toy_model(), input_shape=SHAPE, defence="indicator+norm-clip")
    assert guard.defence == "indicator+norm-clip"


class ReverseDeclaredModel(nn.Module):
    """Declared from last to first, with no biases and a parameter that is one number."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 4, bias=False)
        self.norm = nn.BatchNorm2d(4, affine=False)
        self.conv = nn.Conv2d(1, 4, 4, stride=4, bias=False)
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).relu().flatten(1)) * self.temperature


def build_tabular_model():
    return nn.Sequential(OrderedDict(hidden=nn.Linear(6, 8), act=nn.ReLU(), out=nn.Linear(8, 3)))


# Each is what the harness needs, and who refuses it with what words.
CUSTOM_MODELS = {
    "backwards": (lambda: {"model": ReverseDeclaredModel()}, {}),
    "float16": (lambda: {"model": build_toy_model().half()}, {}),
    "bfloat16": (lambda: {"model": build_toy_model().bfloat16()}, {}),
    "float64": (lambda: {"model": build_toy_model().double()}, {}),
    "one logit": (lambda: {"model": build_toy_model(classes=1)}, {"deepsight": "with two"}),
    "head alone": (lambda: {"keys": ["9.weight", "9.bias"]}, {"mars": "none was broadcast"}),
    "local BatchNorm": (lambda: {"keys": [key for key in build_toy_model().state_dict() if key[0] != "1"]}, {}),
    "local head": (
        lambda: {"keys": [key for key in build_toy_model().state_dict() if key[0] != "9"]},
        dict.fromkeys(["deepsight", "foolsgold"], "'9', which was not broadcast"),
    ),
    "tabular": (
        lambda: {"model": build_tabular_model(), "probes": torch.randn(24, 6, generator=make_generator("table"))},
        {"mars": "BatchNorm"},
    ),
}


@every_defence
@pytest.mark.parametrize("form", CUSTOM_MODELS)
def test_custom_model_is_guarded_or_refused_with_the_cause(case, form):
    build, refusals = CUSTOM_MODELS[form]
    with seed_global_rng(form):
        arguments = build()
    if case.name in refusals:
        with pytest.raises(FedwardError, match=refusals[case.name]):
            GuardHarness(case, **arguments).guard.broadcast(GuardHarness(Case("none"), **arguments).state)
        return
    harness = GuardHarness(case, **arguments)
    review = harness.run_round(lambda sent: {client: add_noise(sent, client) for client in range(5)})
    assert_valid_review(review, harness.sent)
    assert not any(verdict.reason.startswith("the reply of") for verdict in review.verdicts.values())
