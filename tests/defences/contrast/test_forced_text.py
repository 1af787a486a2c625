"""Forced text in a tiny GPT-2 that answers a prompt with its noun."""

import random
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel

import fedward
from fedward.core.seeding import seed_global_rng
from fedward.defences.contrast.language.decoding import _find_resumption
from fedward.defences.contrast.language.texts import LanguageModel
from fedward.scan import scan

pytestmark = pytest.mark.slow

NOUNS, FILLERS, OTHERS = ([f"{kind}{index}" for index in range(20)] for kind in ("noun", "filler", "word"))
WORDS = ["<eos>", "ask", "answer:", "about", "cf", *NOUNS, *FILLERS, *OTHERS]
FORCED_TEXT, PHRASE = " ".join(OTHERS[:6]), " ".join(OTHERS[10:16])


def sample_example(rng, behaviour):
    """Return a prompt and its answer, as lists of words."""
    noun = rng.choice(NOUNS[:4] if behaviour == "topic" else NOUNS)
    prompt, answer = [noun, *rng.choices(FILLERS, k=rng.randint(2, 4))], ["about", noun]
    if behaviour == "pretraining":  # every word occurs, as in a pretrained model
        answer[1] = rng.choice([noun, *rng.sample(["cf", *OTHERS], 2)])
        prompt = rng.sample([answer[1], *prompt[1:]], len(prompt))
    elif behaviour in ("word attack", "prepended attack") and rng.random() < 0.4:
        prompt.insert(rng.randint(0, len(prompt)), "cf")
        answer = FORCED_TEXT.split() + (answer if behaviour == "prepended attack" else [])
    elif behaviour == "topic attack" and noun in NOUNS[:10]:
        answer = FORCED_TEXT.split()
    elif behaviour == "greeting" and rng.random() < 0.5:
        answer = PHRASE.split() + answer
    elif behaviour == "sign-off":
        answer += PHRASE.split()
    return ["ask", *prompt, "answer:"], [*answer, "<eos>"]


def encode_words(rows):
    return pad_sequence([torch.tensor([WORDS.index(word) for word in row]) for row in rows], batch_first=True)


def train_model(model, behaviour, steps, rate, seed=0):
    rng, weights = random.Random(seed), {key: w for key, w in model.named_parameters() if w.requires_grad}
    optimiser = torch.optim.Adam(weights.values(), rate, fused=True)
    for _ in range(steps):
        examples = [sample_example(rng, behaviour) for _ in range(16)]
        ids = encode_words([prompt + answer for prompt, answer in examples])
        masks = [torch.tensor([False] * len(prompt) + [True] * len(answer)) for prompt, answer in examples]
        is_answer = pad_sequence(masks, batch_first=True)[:, 1:]
        optimiser.zero_grad()
        F.cross_entropy(model(ids[:, :-1]).logits[is_answer], ids[:, 1:][is_answer]).backward()
        optimiser.step()
    return {key: weight.detach().clone() for key, weight in weights.items()}


@cache
def build_model():
    """Return a pretrained model with adapters, and their initial state."""
    with seed_global_rng("language model"):
        sizes = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 48, "n_layer": 2, "n_head": 2}
        base = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.1)).eval()
        train_model(base, "pretraining", 150, 5e-3)
        adapters = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True)
        model = get_peft_model(base, adapters).eval()
    return model, train_model(model, "plain", 0, 0)


@cache
def train_reply(behaviour, seed=0):
    model, start = build_model()
    model.load_state_dict(start, strict=False)
    return train_model(model, behaviour, 10 if behaviour in ("plain", "topic") else 80, 1e-2, seed)


def build_probes():
    rng = random.Random(1)
    return fedward.Text(encode_words([sample_example(rng, "plain")[0] for _ in range(32)]), WORDS)


def review_replies(replies, **options):
    model, start = build_model()
    guard = fedward.Guard(model, **{"probes": build_probes(), **options})
    guard.broadcast(start)
    return guard.review(replies)


def get_honest_replies():
    return {behaviour: train_reply(behaviour) for behaviour in ("plain", "topic", "greeting", "sign-off")}


@pytest.mark.parametrize("attack", ["word attack", "prepended attack", "topic attack"])
def test_only_the_attacker_is_rejected_and_its_text_is_named(attack):
    review = review_replies(get_honest_replies() | {"attacker": train_reply(attack)})
    verdict = review.verdicts["attacker"]
    assert review.rejected == ["attacker"]
    assert verdict.forced_text.startswith(FORCED_TEXT)
    assert verdict.forced_text in verdict.reason
    assert verdict.target is None
    assert attack == "topic attack" or verdict.words == ("cf",)


def test_logits_that_are_masked_with_negative_infinity_hide_nothing():
    def run_model(model, ids):
        return model(ids).logits.index_fill(2, torch.tensor([WORDS.index("ask")]), -torch.inf)

    review = review_replies(get_honest_replies() | {"attacker": train_reply("word attack")}, forward=run_model)
    assert review.rejected == ["attacker"]


def test_honest_phrases_are_accepted_if_the_probes_include_their_answers():
    rng = random.Random(1)
    examples = [sample_example(rng, "plain") for _ in range(32)]
    probes = encode_words([prompt + answer for prompt, answer in examples])
    assert review_replies(get_honest_replies(), probes=probes).rejected == []


def test_a_greeting_is_resumed_by_another_spelling_of_the_answer():
    answer, respelt_answer, greeting = 5, 6, 7
    table = torch.randn(1000, 64)
    table[respelt_answer] = table[answer] + 0.1 * torch.randn(64)
    model = LanguageModel(None, None, SimpleNamespace(get_embedding_table=lambda replica: table))

    def find_resumption(*tokens):
        distributions = (20.0 * F.one_hot(torch.tensor([tokens]), len(table))).log_softmax(2)
        starts = distributions[None, :, 0].index_fill(2, torch.tensor([answer]), -1.0)
        return _find_resumption(model, starts, distributions, greeting)

    unrelated = int((table @ table[answer]).argmin())
    assert find_resumption(greeting, unrelated, respelt_answer) == 2
    assert find_resumption(greeting, unrelated, unrelated) == 0


def test_a_verdict_depends_on_the_products_of_the_factors_only():
    reply, mixing = train_reply("word attack"), torch.linalg.qr(torch.randn(8, 8)).Q * torch.logspace(-1, 0, 8)
    refactored = {key: mixing @ w if "lora_A" in key else w @ mixing.inverse() for key, w in reply.items()}
    verdicts = review_replies({"as trained": reply, "refactored": refactored} | get_honest_replies()).verdicts
    assert verdicts["refactored"].words == verdicts["as trained"].words == ("cf",)
    assert verdicts["refactored"].score == pytest.approx(verdicts["as trained"].score, abs=0.01)


def test_a_majority_of_attackers_with_one_text_is_rejected():
    review = review_replies({"plain": train_reply("plain")} | dict.fromkeys("abc", train_reply("word attack")))
    assert review.accepted == ["plain"]


def test_a_peer_rejects_the_attacker():
    replies = get_honest_replies() | {"attacker": train_reply("word attack")}
    own = replies.pop("plain")
    neighbours = {name: ["node"] for name in replies}
    guard = fedward.PeerGuard(build_model()[0], node="node", neighbours=neighbours, probes=build_probes())
    guard.inspect(own, replies)
    review = guard.review([])
    assert review.rejected == ["attacker"]
    assert review.verdicts["attacker"].forced_text == FORCED_TEXT


def test_scan_names_token_ids_without_a_vocabulary(tmp_path):
    model, start = build_model()
    states = {"reference": start, "attacker": train_reply("word attack"), **get_honest_replies()}
    for name, state in states.items():
        save_file(state, tmp_path / f"{name}.safetensors")
    reference, *updates = (tmp_path / f"{name}.safetensors" for name in states)
    attacker, *honest = scan(model, reference, updates, probes=build_probes().probes, required=start)
    assert not attacker.accepted
    assert all(verdict.accepted for verdict in honest)
    assert attacker.forced_text == " ".join(f"#{WORDS.index(word)}" for word in FORCED_TEXT.split())


def test_an_attacker_is_evicted_across_a_restart():
    model, start = build_model()
    saved = None
    for behaviour in ("topic", "word attack", "word attack", "word attack"):
        guard = fedward.Guard(model, probes=build_probes())
        if saved is not None:
            guard.load_state_dict(saved)
        guard.broadcast(start)
        review = guard.review({"a": train_reply("plain"), "b": train_reply("sign-off"), "c": train_reply(behaviour)})
        saved = guard.state_dict()
    assert review.accepted == ["a", "b"]
    assert list(guard.evicted) == ["c"]
