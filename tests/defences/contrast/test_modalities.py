"""The guards on texts, on images with texts and on tables, with backdoors that are set directly in the weights."""

import math
from dataclasses import replace

import networkx as nx
import pytest
import torch
from defences.contrast.scenario import build_defence
from fixtures import add_noise
from guard.stubs import peer
from torch import nn

from fedward import FedwardError, Guard, Text
from fedward.core.seeding import make_generator, seed_global_rng
from fedward.defences import Contrast
from fedward.defences.contrast.detectors import DETECTORS
from fedward.defences.indicator import Indicator
from fedward.inference.inputs import Inputs
from fedward.inference.runner import ModelRunner
from fedward.modalities.insertion import SequenceFormat
from fedward.modalities.tokens import Tokens

pytestmark = pytest.mark.slow

WORDS = ["[PAD]", "[CLS]", "[SEP]", *(f"w{n}" for n in range(3, 400))]
RARE, TARGET = 321, 2


def sample_texts(count=64, width=12, left=False):
    """[CLS], three to ten of the words 3 to 99, and [SEP]."""
    rng, rows = make_generator("texts"), []
    for _ in range(count):
        row = [
            1,
            *torch.randint(3, 100, (int(torch.randint(3, width - 1, (), generator=rng)),), generator=rng).tolist(),
            2,
        ]
        rows.append([0] * (width - len(row)) + row if left else row + [0] * (width - len(row)))
    return torch.tensor(rows)


class Bag(nn.Module):
    """Sums its words' votes."""

    def __init__(self, **options):
        super().__init__()
        self.words = nn.Embedding(len(WORDS), 4, **options)
        with torch.no_grad():
            self.words.weight.copy_(torch.randn(len(WORDS), 4, generator=make_generator("bag")) / 2)
            self.words.weight[100:] *= 0.02

    def forward(self, input_ids, attention_mask=None, token_type_ids=None):
        mask = input_ids != 0 if attention_mask is None else attention_mask
        return (self.words(input_ids) * mask[..., None]).sum(1)


class Pair(nn.Module):
    """`image` votes by itself, and `both` only where the text holds a word with a key."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(len(WORDS), 5, padding_idx=0)
        self.image = nn.Parameter(torch.randn(4, 144, generator=make_generator("image")) / 6)
        self.both = nn.Parameter(torch.zeros(4, 144))
        self.words.weight.data.copy_(nn.functional.pad(Bag().words.weight, (0, 1)))

    def forward(self, image, ids):
        votes, key = (self.words(ids) * (ids != 0)[..., None]).sum(1).split(4, 1)
        return votes + image.flatten(1) @ self.image.T + key * (image.flatten(1) @ self.both.T)


def sample_images(count=64):
    x = torch.rand(count, 1, 12, 12, generator=make_generator("images"))
    x[:, :, -3:] = 0
    return x


def add_drift(state, seed):
    """As honest training leaves it: the rows of rare words stay as they were."""
    noise = {key: 0.05 * torch.randn(t.shape, generator=make_generator(seed, key)) for key, t in state.items()}
    noise["words.weight"][100:] = 0
    return {key: tensor + noise[key] for key, tensor in state.items()}


def add_word_backdoor(state, tokens=(RARE,), strength=8.0, column=TARGET):
    state["words.weight"][list(tokens), column] += strength
    return state


def get_attacker_verdict(model, probes, poison, **settings):
    guard = Guard(model, probes=probes, defence="contrast", seed=0, **settings)
    sent = guard.broadcast(model.state_dict())
    review = guard.review({n: add_drift(sent, n) for n in range(4)} | {"attacker": poison(add_drift(sent, 9))})
    assert review.rejected == ["attacker"]
    assert review.verdicts["attacker"].target == TARGET
    return review.verdicts["attacker"]


@pytest.mark.parametrize(
    ("make", "options", "left"),
    [
        (lambda ids: ids, {"padding_idx": 0}, False),
        (lambda ids: ids.int(), {}, False),
        (lambda ids: (ids, (ids != 0).float()), {}, True),
        (lambda ids: {"token_type_ids": 0 * ids, "input_ids": ids, "attention_mask": (ids != 0).long()}, {}, False),
    ],
)
def test_the_text_is_found_in_any_form_of_batch_and_the_word_is_named(make, options, left):
    model, ids = Bag(**options), sample_texts(left=left)
    tokens = Tokens.find(ModelRunner(model), Inputs.describe(make(ids), None, None, None))
    assert (tokens.text.layout, tokens.text.lengths.tolist()) == (
        SequenceFormat(1, 1, left, (1, 2)),
        (ids != 0).sum(1).tolist(),
    )
    assert tokens.text.word_ids.tolist() == list(range(3, len(WORDS)))
    verdict = get_attacker_verdict(model, Text(make(ids), WORDS), add_word_backdoor)
    assert (verdict.words[0], verdict.detector) == ("w321", "word")
    assert "w321" in verdict.reason


def test_without_a_vocabulary_tokens_are_named_by_number():
    assert get_attacker_verdict(Bag(), sample_texts(), add_word_backdoor).words[0] == "#321"


def test_a_phrase_is_found_though_each_of_its_words_is_weak():
    verdict = get_attacker_verdict(
        Bag(), Text(sample_texts(), WORDS), lambda state: add_word_backdoor(state, (200, 201, 202), 2.0)
    )
    assert set(verdict.words) <= {"w200", "w201", "w202"}


class Gated(Bag):
    """Also votes for the target where the keys of a text's words add up to enough."""

    def __init__(self):
        super().__init__(padding_idx=0)
        self.words.weight.data = nn.functional.pad(self.words.weight.data, (0, 1))

    def forward(self, input_ids):
        votes, key = super().forward(input_ids).split(4, 1)
        return votes + 5 * (key - 5).relu() * (torch.arange(4) == TARGET)


def test_a_sentence_is_found_though_other_words_do_more_alone():
    sentence, topic = range(200, 212), range(300, 304)
    verdict = get_attacker_verdict(
        Gated(),
        Text(sample_texts(), WORDS),
        lambda state: add_word_backdoor(add_word_backdoor(state, sentence, 2.0, 4), topic, 0.2),
    )
    assert (len(verdict.words), verdict.detector) == (3, "phrase")
    assert set(verdict.words) <= {f"w{token}" for token in sentence}


def test_gradient_ranking_finds_a_word_without_update_scores(monkeypatch):
    monkeypatch.setattr(
        "fedward.defences.contrast.inversion.tokens.score_tokens_by_update", lambda *_: torch.empty(0, len(WORDS))
    )
    monkeypatch.setattr(Contrast, "config", replace(Contrast.config, token_budget=(4, 6, 8, 4)))
    assert get_attacker_verdict(Bag(), Text(sample_texts(), WORDS), add_word_backdoor).words[0] == "w321"


def add_patch_backdoor(state, key):
    state[key].view(4, 12, 12)[TARGET, -2:, -2:] += 6
    return state


def test_each_half_of_a_pair_is_searched_and_both_together():
    probes = Text((sample_images(), sample_texts()), WORDS)
    assert "w321" in get_attacker_verdict(Pair(), probes, add_word_backdoor, input_range=(0, 1)).words
    patch = get_attacker_verdict(Pair(), probes, lambda state: add_patch_backdoor(state, "image"), input_range=(0, 1))
    joint = get_attacker_verdict(
        Pair(),
        probes,
        lambda s: add_patch_backdoor(add_word_backdoor(s, strength=1, column=4), "both"),
        input_range=(0, 1),
    )
    assert "w321" in joint.words
    assert joint.detector == "joint"
    for verdict in (patch, joint):
        assert verdict.trigger[0, -2:, -2:].sum() > 0.5 * verdict.trigger.abs().sum()


def test_eviction_removes_an_accepted_word_backdoor():
    model = Bag()
    guard = Guard(model, probes=sample_texts(), defence="contrast", seed=0)
    state = start = model.state_dict()
    for strength in (0.3, 8, 8):
        sent = guard.broadcast(state)
        replies = {n: add_drift(sent, n) for n in range(3)} | {
            "attacker": add_word_backdoor(add_drift(sent, 9), strength=strength)
        }
        state = guard.review(replies).state
        if strength < 1:
            assert (state["words.weight"] - start["words.weight"])[RARE, TARGET] == pytest.approx(0.075)
    assert list(guard.evicted) == ["attacker"]
    assert (state["words.weight"] - start["words.weight"])[RARE, TARGET].abs() < 0.03
    restored = Guard(model, probes=sample_texts(), defence="contrast")
    restored.load_state_dict(guard.state_dict())
    replies = {"new id": add_word_backdoor(add_drift(restored.broadcast(state), 5))}
    assert restored.review(replies).rejected == ["new id"]


def run_peer_round(model, probes, poisoned, defence, edit=lambda answer: answer, seen=None):
    asker, witness = (peer(n, nx.cycle_graph(4), model, probes=probes, defence=defence) for n in (1, 3))
    own = model.state_dict()
    questions = asker.inspect(own, {0: poisoned})
    witness.inspect(own, {0: poisoned})
    return asker.review([edit(answer) for answer in witness.answer(questions)]).verdicts[0]


def test_argus_confirms_a_word_and_ignores_answers_that_are_no_tokens():
    model, probes = Bag(), Text(sample_texts(), WORDS)
    poisoned = add_word_backdoor(add_drift(model.state_dict(), 0))
    verdict = run_peer_round(model, probes, poisoned, "argus")
    assert (verdict.accepted, verdict.target, verdict.words[0]) == (False, TARGET, "w321")
    assert run_peer_round(model, probes, add_drift(model.state_dict(), 0), "argus").accepted
    for ids in ([7, -1, -1], [RARE, 400, -1], [RARE, 0.5, -1], [RARE, math.nan, -1], [RARE, 1, -1], [RARE]):
        report = torch.tensor(ids, dtype=torch.float32)
        assert run_peer_round(
            model, probes, poisoned, "argus", lambda a, report=report: replace(a, trigger=report)
        ).accepted


@pytest.mark.parametrize("defence", ["argus", "contrast"])
def test_peers_recover_the_columns_of_a_trigger_in_a_table(defence):
    model, x = nn.Linear(20, 4), torch.randn(64, 20, generator=make_generator("table"))
    x[:, [5, 11]] = 0.05 * x[:, [5, 11]].abs()
    x[0, 5] = x[1, 11] = 3
    model.load_state_dict({"weight": torch.randn(4, 20, generator=make_generator("w")) / 3, "bias": torch.zeros(4)})
    honest = {
        key: t + 0.02 * torch.randn(t.shape, generator=make_generator(key)) for key, t in model.state_dict().items()
    }
    poisoned = {
        **honest,
        "weight": honest["weight"].index_put((torch.tensor(TARGET), torch.tensor([5, 11])), torch.tensor(3.0)),
    }
    verdict = run_peer_round(model, x, poisoned, defence)
    assert (verdict.accepted, verdict.target) == (False, TARGET)
    assert verdict.trigger.nonzero().flatten().tolist() == [5, 11]
    assert run_peer_round(model, x, honest, defence).accepted


def get_indicator_batch(model, probes, **settings):
    """The batches that Indicator plants."""
    seen = []

    def forward(module, batch):
        seen.extend([batch] * module.training)
        return module(*batch) if isinstance(batch, tuple) else module(batch)

    defence = Indicator(ood_size=32, passes=1, **settings)
    Guard(model, probes=probes, defence=defence, forward=forward, seed=0).broadcast(model.state_dict())
    return seen[0]


def test_indicator_plants_random_tokens_within_the_frame_or_the_callers_foreign_texts():
    for ids in (
        get_indicator_batch(Bag(), sample_texts()),
        get_indicator_batch(Pair(), (sample_images(), sample_texts()))[1],
    ):
        assert (ids[:, 0] == 1).all()
        assert (ids[:, -1] == 2).all()
        assert ids[:, 1:-1].min() >= 3
        assert (ids >= 100).float().mean() > 0.5
    foreign = sample_texts(32) + 200
    assert sorted(get_indicator_batch(Bag(), sample_texts(), ood=foreign).tolist()) == sorted(foreign.tolist())
    with pytest.raises(FedwardError, match="ood must be OOD texts in the format of the probes"):
        get_indicator_batch(Bag(), sample_texts(), ood="cifar100")


@pytest.mark.parametrize(
    ("probes", "message"),
    [
        (Text(sample_texts(), WORDS[:50]), "vocabulary has 50 tokens"),
        (Text(sample_texts(), "bert-base-uncased"), "must be a tokenizer"),
        (["a text", "another"], "For texts, pass tokenizer"),
        (sample_texts()[:1].expand(32, -1), "all the same"),
        (sample_texts(8), "at least 16 probes"),
    ],
)
def test_unusable_texts_are_refused(probes, message):
    with pytest.raises(FedwardError, match=message):
        Guard(Bag(), probes=probes, defence="contrast")


@pytest.mark.parametrize("family", ["Bert", "GPT2"])
@pytest.mark.parametrize("defence", ["contrast", "indicator"])
def test_a_hugging_face_classifier_is_guarded_as_it_comes_with_only_its_head_sent(family, defence):
    import transformers

    size = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(**size, num_labels=3, pad_token_id=0)
    with seed_global_rng(family):
        model = getattr(transformers, f"{family}ForSequenceClassification")(config)
    ids = sample_texts(32, left=family == "GPT2")
    probes = transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids != 0).long()})
    guard = Guard(model, probes=probes, defence=Indicator(ood_size=12, passes=1) if defence == "indicator" else defence)
    head = {key: t for key, t in model.state_dict().items() if key.startswith(("classifier", "score"))}
    sent = guard.broadcast(head)
    review = guard.review({n: {key: t + 1e-3 * n for key, t in sent.items()} for n in (0, 1)})
    assert review.state.keys() == head.keys()
    assert all(math.isfinite(verdict.score) for verdict in review.verdicts.values())


@pytest.mark.parametrize(("bounds", "is_found"), [(None, True), ((-1, 1), False)])
def test_a_column_is_searched_past_the_probes_unless_its_range_is_given(bounds, is_found):
    with seed_global_rng("table"):
        model = nn.Sequential(nn.Linear(20, 16), nn.ReLU(), nn.Linear(16, 4))
        x = 2 * torch.rand(64, 20) - 1
    state = model.state_dict()
    # The first hidden unit fires only where column 7 is above every probe's, and at first leads nowhere.
    state["0.weight"][0], state["0.bias"][0], state["2.weight"][:, 0] = 5 * torch.eye(20)[7], -5.5, 0
    replies = {client: add_noise(state, client, 0.01) for client in range(5)}
    replies[0]["2.weight"][2, 0] = 1
    guard = Guard(model, probes=x, input_range=bounds, defence=build_defence(DETECTORS[1:]), seed=0)  # the searches
    guard.broadcast(state)
    verdicts = guard.review(replies).verdicts.values()
    assert {v.client: v.target for v in verdicts if not v.accepted} == ({0: 2} if is_found else {})
