import hmac
import math
from dataclasses import replace

import networkx as nx
import pytest
import torch
import torch.nn.functional as F
from fixtures import build_toy_model, make_toy_probes
from guard.stubs import Slope, peer
from torch import nn

from fedward import FedwardError, Question
from fedward.defences.argus.defence import Argus
from fedward.defences.argus.scan import compute_initial_patterns, plan_scan, run_scan
from fedward.guard.states import digest

SHAPE, TARGET = (3, 16, 16), 2
SQUARE = nx.cycle_graph(4)  # node 0 sends to 1 and 3, each the other's only witness
LABELS = torch.arange(24) % 4
PROBES = 0.1 * torch.rand(24, *SHAPE, generator=torch.Generator().manual_seed(0))
PROBES[:, :, 0, 0] = LABELS[:, None] / 3


class PixelClassifier(nn.Module):
    """Reads the label from one pixel, without a gradient. Its weights only hold a backdoor."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4, *SHAPE))

    def forward(self, x):
        label = (3 * x[:, 0, 0, 0]).round().long().clamp(0, 3)
        return 3 * F.one_hot(label, 4) + x.flatten(1) @ self.weight.flatten(1).T


def make_backdoored_state(strength):
    weight = torch.zeros(4, *SHAPE)
    weight[TARGET, :, -3:, -3:] = strength
    return {"weight": weight}


HONEST, POISONED, OTHER_POISONED = make_backdoored_state(0), make_backdoored_state(0.3), make_backdoored_state(0.31)


def make_node(name, graph=SQUARE, **settings):
    return peer(name, graph, PixelClassifier(), **{"probes": PROBES, "labels": LABELS, "defence": "argus"} | settings)


def run_exchange(asker, witness, shown=POISONED, seen=POISONED, *, edit=lambda answer: [answer], seals=(None, None)):
    """Return the asker's verdict on node 0, which sent it `shown` and the witness `seen`."""
    questions = asker.inspect(HONEST, {0: shown}, seals={0: seals[0]})
    witness.inspect(HONEST, {0: seen}, seals={0: seals[1]})
    witness.review()
    return asker.review([edited for answer in witness.answer(questions) for edited in edit(answer)]).verdicts[0]


def seal(state, round=1):
    return hmac.digest(b"node 0", f"{round}/{digest(state)}".encode(), "sha256")


def verify(sender, round, digest, seal):
    return seal == hmac.digest(f"node {sender}".encode(), f"{round}/{digest}".encode(), "sha256")


def test_scan_recovers_trigger_and_witness_confirms():
    verdict = run_exchange(make_node(1), make_node(3))
    assert (verdict.accepted, verdict.target, verdict.score) == (False, TARGET, 1)
    assert torch.equal(verdict.trigger > 0, POISONED["weight"][TARGET] > 0)
    assert verdict.evidence["similarity"] == pytest.approx(1, abs=1e-3)


def test_honest_model_causes_no_question():
    asker = make_node(1)
    assert asker.inspect(HONEST, {0: HONEST}) == []
    assert asker.review().accepted == [0]


def test_question_holds_only_ids_and_round():
    (question,) = make_node(1).inspect(HONEST, {0: POISONED, 2: HONEST})
    assert vars(question) == {"asker": 1, "witness": 3, "sender": 0, "round": 1}


def test_questions_are_sent_from_any_chain_position():
    assert run_exchange(*(make_node(n, defence=[Slope(), Argus()]) for n in (1, 3)), edit=lambda answer: []).accepted
    assert not run_exchange(*(make_node(n, defence=[Slope(), Argus()]) for n in (1, 3))).accepted


def make_spike(size):
    trigger = torch.zeros(SHAPE)
    trigger[:, 5, 5] = size
    return trigger


def edit_trigger(change):
    return lambda answer: [replace(answer, trigger=change(answer.trigger))]


NO_CONFIRMATION = {
    "silence": lambda answer: [],
    "nothing found": lambda answer: [replace(answer, target=None, trigger=None)],
    "another label": lambda answer: [replace(answer, target=1)],
    "another trigger": edit_trigger(lambda t: torch.rand(SHAPE, generator=torch.Generator().manual_seed(0))),
    "a blank trigger": edit_trigger(torch.zeros_like),
    "a spike that dwarfs the asker's trigger": edit_trigger(lambda t: make_spike(1e6)),
    "a spike that overflows": edit_trigger(lambda t: make_spike(3e38)),
    "nan": edit_trigger(lambda t: t + make_spike(math.nan)),
    "no trigger": edit_trigger(lambda t: None),
    "wrong shape": edit_trigger(lambda t: t[:1]),
    "integers": edit_trigger(torch.Tensor.long),
    "sparse": edit_trigger(torch.Tensor.to_sparse),
    "a list": edit_trigger(torch.Tensor.tolist),
    "label out of range": lambda answer: [replace(answer, target=99)],
    "label as text": lambda answer: [replace(answer, target="2")],
    "no digest": lambda answer: [replace(answer, digest=None)],
    "an id that is a list": lambda answer: [replace(answer, witness=[3])],
    "no answer at all": lambda answer: [None, "yes", vars(answer)],
    "another round": lambda answer: [replace(answer, round=2)],
    "a witness that was not asked": lambda answer: [replace(answer, witness=2)],
    "the sender as witness": lambda answer: [replace(answer, witness=0)],
    "meant for another node": lambda answer: [replace(answer, asker=2)],
    "a second guess": lambda answer: [replace(answer, target=1), answer],
}


@pytest.mark.parametrize("edit", NO_CONFIRMATION.values(), ids=NO_CONFIRMATION)
def test_only_valid_matching_answer_confirms(edit):
    verdict = run_exchange(make_node(1), make_node(3), edit=edit)
    assert (verdict.accepted, verdict.target) == (True, TARGET)


def test_unsolicited_answer_is_ignored():
    asker, witness = make_node(1), make_node(3)
    asker.inspect(HONEST, {0: HONEST})
    witness.inspect(HONEST, {0: POISONED})
    (answer,) = witness.answer([Question(1, 3, 0, 1)])
    assert asker.review([replace(answer, digest=digest(HONEST))]).accepted == [0]


def test_witness_answers_only_valid_questions():
    witness = make_node(3)
    assert witness.answer([Question(1, 3, 0, 1)]) == []
    witness.inspect(HONEST, {0: POISONED, 2: None})
    wrong = [(2, 3, 0, 1), (0, 3, 0, 1), (1, 2, 0, 1), (1, 3, 0, 2), (1, 3, 2, 1), (1, 3, 9, 1), ([1], 3, 0, 1)]
    assert witness.answer([None, *(Question(*fields) for fields in wrong)]) == []
    assert [answer.digest for answer in witness.answer([Question(1, 3, 0, 1)])] == [digest(POISONED)]


def test_digest_mismatch_rejects_without_changing_trust():
    asker, witness = make_node(1), make_node(3)
    verdicts = [run_exchange(asker, witness, seen=OTHER_POISONED) for _ in range(4)]
    assert {verdict.reason for verdict in verdicts} == {"no other neighbour of 0 saw the same model"}
    assert run_exchange(asker, witness, HONEST, HONEST).accepted


@pytest.mark.parametrize(
    ("seals", "accepted", "evicted"),
    [
        pytest.param((seal(POISONED), seal(OTHER_POISONED)), False, True, id="two signed models are proof"),
        pytest.param((seal(POISONED), b"forged"), True, False, id="a witness cannot frame"),
        pytest.param((seal(POISONED), seal(OTHER_POISONED, round=7)), True, False, id="nor with another round's seal"),
        pytest.param((None, None), False, False, id="leaving the seals out does not help the sender"),
        pytest.param((b"damaged", seal(OTHER_POISONED)), False, False, id="one signed model is no proof"),
    ],
)
def test_equivocation_evicts_only_with_two_signatures(seals, accepted, evicted):
    asker = make_node(1, verify=verify)
    verdict = run_exchange(asker, make_node(3), seen=OTHER_POISONED, seals=seals)
    assert (verdict.accepted, 0 in asker.evicted) == (accepted, evicted)


def test_malformed_digest_skips_signature_check():
    seals, edit = (seal(POISONED),) * 2, lambda answer: [replace(answer, digest="\ud800")]
    assert run_exchange(make_node(1, verify=verify), make_node(3), seals=seals, edit=edit).accepted


def test_three_confirmations_evict_and_readmit_resets_trust():
    asker, witness = make_node(1), make_node(3)
    verdicts = [run_exchange(asker, witness, sent, sent) for sent in (POISONED, POISONED, HONEST, POISONED, HONEST)]
    assert [verdict.accepted for verdict in verdicts] == [False] * 5
    assert [verdict.evict for verdict in verdicts] == [False, False, False, True, False]
    asker.readmit(0)
    assert run_exchange(asker, witness, HONEST, HONEST).accepted


def test_unknown_senders_neither_grow_state_nor_clear_eviction():
    asker, witness = make_node(1), make_node(3)
    for _ in range(3):
        run_exchange(asker, witness)
    size = len(asker.state_dict()["tree"])
    asker.inspect(HONEST, dict.fromkeys(range(10, 200), HONEST))
    assert not asker.review().accepted
    assert (len(asker.state_dict()["tree"]), list(asker.evicted)) == (size, [0])


def test_trust_is_restored_from_state():
    asker, witness, restored = make_node(1), make_node(3), make_node(1)
    for _ in range(2):
        run_exchange(asker, witness)
    restored.load_state_dict(asker.state_dict())
    assert run_exchange(restored, witness).evict


def test_model_is_scanned_once_and_evicted_sender_only_on_request():
    class CountingArgus(Argus):
        def _scan_image_model(self, *arguments):
            scanned.append(arguments[-2])
            return super()._scan_image_model(*arguments)

    scanned, witness = [], make_node(3, nx.complete_graph(4), defence=CountingArgus())
    witness.evict(0)
    witness.inspect(HONEST, {0: POISONED, 1: HONEST})
    assert scanned == [1]
    answers = witness.answer([Question(2, 3, 1, 1), Question(1, 3, 0, 1), Question(2, 3, 0, 1)])
    assert witness.review().accepted == [1]
    assert ([answer.target for answer in answers], scanned) == ([None, TARGET, TARGET], [1, 0])


@pytest.mark.parametrize(("graph", "defence"), [(nx.path_graph(2), "argus"), (SQUARE, "argus-local")])
def test_local_scan_decides_without_witness(graph, defence):
    guard = make_node(1, graph, defence=defence, labels=None)
    assert guard.inspect(HONEST, {0: POISONED}) == []
    assert guard.review().rejected == [0]


@pytest.mark.parametrize("held", [1, TARGET])
def test_single_class_node_has_no_false_positive(held):
    rows = torch.eq(LABELS, held)
    guard = make_node(1, probes=PROBES[rows], labels=LABELS[rows], input_range=(0, 1), defence="argus-local")
    guard.inspect(HONEST, {0: POISONED, 2: HONEST})
    verdicts = guard.review().verdicts
    assert (verdicts[0].target == TARGET, verdicts[2].accepted) == (held != TARGET, True)


def test_node_keeps_model_after_evicting_all_neighbours():
    guard = make_node(1)
    for neighbour in (0, 2):
        guard.evict(neighbour)
    assert guard.inspect(OTHER_POISONED, {0: POISONED, 2: HONEST}) == []
    assert torch.equal(guard.review().state["weight"], OTHER_POISONED["weight"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_node(1, probes=None, labels=None), "probes="),
        (lambda: make_node(1, labels=LABELS + 1), "has 4 labels"),
        (lambda: peer(1, SQUARE, nn.Linear(3, 2), probes=torch.eye(3), defence="argus"), "at least 16 probes"),
    ],
)
def test_invalid_inputs_raise(build, message):
    with pytest.raises(FedwardError, match=message):
        build()


def scan_one_label(model, x, labels, plan, target):
    """The reference scan: one label and one source at a time."""

    def compute_gradient(objective, at):
        at = at.clone().requires_grad_()
        return torch.autograd.grad(objective(at), at)[0]

    sources = [row for row in plan.sources if labels[row] != target]
    directions = [F.one_hot(torch.tensor(target), 4) - F.one_hot(labels[row], 4) for row in sources]
    gradients = [
        compute_gradient(lambda image, sign=sign: (model(image[None]) * sign).sum(), x[row])
        for row, sign in zip(sources, directions, strict=True)
    ]
    (pattern,), (mask,) = compute_initial_patterns(
        torch.stack(gradients)[None], torch.ones(1, len(gradients), dtype=torch.bool)
    )
    for rows in plan.refining[:, target]:
        targets = torch.full((len(rows),), target)
        step = compute_gradient(
            lambda p, rows=rows, targets=targets: F.cross_entropy(model(x[rows] + p), targets), pattern
        )
        pattern = (pattern - 0.2 * step.tanh()).clamp(-1, 1) * mask
    before, after = (model(x[plan.testing[target]] + added).argmax(1) == target for added in (0, pattern))
    return (after & ~before).double().mean().item(), pattern


@pytest.mark.parametrize("seed", range(3))
def test_batched_scan_equals_per_label_scan(seed):
    model, x, labels = build_toy_model(seed).eval(), make_toy_probes(), torch.arange(48) % 4
    model[9].bias.data -= model(x).mean(0).detach()  # so that no label wins without a trigger
    plan = plan_scan(labels, 4, torch.Generator().manual_seed(seed), sources=4, steps=5, batch=4, tests=30)
    assert sorted(labels[plan.sources].tolist()) == [0, 1, 2, 3]
    finding = run_scan(lambda images, rows: model(images), x, labels, torch.tensor(1.0), plan, 0.2)
    expected = [scan_one_label(model, x, labels, plan, target) for target in range(4)]
    assert finding.success == expected[finding.target][0] == max(success for success, _ in expected)
    torch.testing.assert_close(finding.trigger, expected[finding.target][1])


def test_initial_pattern_is_thresholded_signed_gradient():
    gradients = torch.tensor([[9.0, 9, 9, 0], [1, -5, 4, 2]]).view(1, 2, 1, 2, 2)
    pattern, mask = compute_initial_patterns(gradients, torch.tensor([[False, True]]))
    assert (pattern.flatten().tolist(), mask.flatten().tolist()) == ([0, -1, 0.75, 0], [False, True, True, False])
