"""The causal-lm task: the forms of probes and models that it takes, and the logits that it computes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import fedward
from fedward.core.errors import FedwardError
from fedward.inference.inputs import Inputs
from fedward.inference.runner import ModelRunner

SIZE, PAD_ID = 30, 0
PROMPTS = [[1 + (7 * row + 3 * index) % 29 for index in range(4 + row % 4)] for row in range(16)]


class RecurrentModel(nn.Module):
    """Has at most 12 positions, and a head that is no module."""

    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(SIZE, 8), nn.GRU(8, 8, batch_first=True)
        self.positions = nn.Parameter(torch.randn(12, 8))

    def forward(self, ids):
        return self.layer(self.embedding(ids) + self.positions[: ids.shape[1]])[0] @ self.embedding.weight.T


def build_gpt2():
    config = GPT2Config(vocab_size=SIZE, n_positions=12, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config).eval()


def build_llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=SIZE, max_position_embeddings=12, eos_token_id=0, **sizes)).eval()


def pad_sequences(sequences, side="right", value=PAD_ID):
    return nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), True, value, side)


def encode_prompts(prompts=PROMPTS, side="right"):
    ids = pad_sequences(prompts, side)
    return {"input_ids": ids, "attention_mask": (ids != PAD_ID).long()}


def build_replica(model, probes, forward=None, task=None):
    runner, inputs = ModelRunner(model, forward, task), Inputs.describe(probes, None, None, None)
    runner.validate_outputs(inputs.sample(), inputs)
    return runner.build({})


@torch.no_grad()
def compute_expected_logits(model, sequence):
    output = model(torch.tensor([sequence]))
    return getattr(output, "logits", output)[0]


@pytest.mark.slow
def test_self_test_recommends_32_prompts():
    result = fedward.run_self_test(
        RecurrentModel(), probes=encode_prompts()["input_ids"], defence="none", rounds=1, shard_size=16
    )
    assert result.advice[0].startswith("There are only 16 probes. Pass more probes: about 32,")


@pytest.mark.parametrize("build_model", [build_gpt2, build_llama])
@pytest.mark.parametrize("form", ["left", "right", "ids", "labels", "masked labels", "tuple"])
def test_each_form_of_probes_gives_the_logits_after_the_prompt(build_model, form):
    model, side, forward = build_model(), "left" if form in ("left", "masked labels") else "right", None
    probes = encode_prompts(PROMPTS, side)
    if form == "ids":
        probes = probes["input_ids"]
    elif form == "labels":
        probes["labels"] = probes["input_ids"].masked_fill(probes["attention_mask"] == 0, -100)
    elif form == "masked labels":
        probes = encode_prompts([[*prompt, 5, 6] for prompt in PROMPTS], side)
        probes["labels"] = pad_sequences([[-100] * len(prompt) + [5, 6] for prompt in PROMPTS], side, -100)
    elif form == "tuple":
        probes, forward = tuple(probes.values()), lambda model, batch: model(batch[0], attention_mask=batch[1])
    replica = build_replica(model, probes, forward)
    assert replica.task.name == "causal-lm"
    prepared = replica.task.prepare_probes(probes)
    assert replica.task.read_sequences(prepared) == PROMPTS
    expected = torch.stack([compute_expected_logits(model, prompt)[-1] for prompt in PROMPTS])
    torch.testing.assert_close(replica.compute_output(prepared), expected)


@pytest.mark.parametrize("build_model", [build_gpt2, RecurrentModel])
def test_logits_equal_those_of_each_sequence_alone_truncated_to_the_position_limit(build_model):
    model = build_model()
    replica = build_replica(model, pad_sequences(PROMPTS))

    @given(
        st.lists(st.lists(st.integers(0, SIZE - 1), min_size=3, max_size=20), min_size=1, max_size=3), st.integers(1, 3)
    )
    def check_logits(sequences, count):
        expected = torch.cat([compute_expected_logits(model, sequence[-12:])[-count:] for sequence in sequences])
        actual = replica.task.compute_logits(replica.run_model, sequences, [count] * len(sequences))
        torch.testing.assert_close(actual, expected)

    check_logits()


def test_the_head_runs_on_one_position_per_prompt():
    replica, shapes = build_replica(build_gpt2(), encode_prompts()), []
    replica.module.lm_head.register_forward_hook(lambda layer, args, output: shapes.append(output.shape))
    replica(encode_prompts())
    assert shapes == [(1, len(PROMPTS), SIZE)]


def test_probabilities_are_converted_to_logits():
    model = RecurrentModel()
    replica = build_replica(model, pad_sequences(PROMPTS), lambda model, ids: model(ids).softmax(2))
    expected = compute_expected_logits(model, PROMPTS[0])[-1:].log_softmax(1)
    torch.testing.assert_close(replica.compute_output(torch.tensor(PROMPTS[:1])), expected)


def test_a_masked_language_model_is_not_causal():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForMaskedLM(BertConfig(vocab_size=SIZE, **sizes))
    assert build_replica(model, encode_prompts()).task.name != "causal-lm"
    with pytest.raises(FedwardError, match="do not depend on later tokens"):
        fedward.Guard(model, probes=encode_prompts(), task="causal-lm")


def test_bad_probes_and_outputs_are_refused():
    probes = encode_prompts()
    with pytest.raises(FedwardError, match="positions, vocabulary"):
        fedward.Guard(build_gpt2(), probes=probes, task="causal-lm", forward=lambda m, x: m(**x).logits[:, -1])
    with pytest.raises(FedwardError, match="got 'weights'"):
        fedward.Guard(
            build_gpt2(), probes=probes | {"weights": torch.arange(16)}, forward=lambda m, x: m(x["input_ids"])
        )
    probes["attention_mask"][5] = probes["input_ids"][5] = 0
    with pytest.raises(FedwardError, match="probe 5 holds only padding"):
        fedward.Guard(build_gpt2(), probes=probes)


@pytest.mark.parametrize("build_model", [build_gpt2, RecurrentModel])
@pytest.mark.parametrize("template", [[], [27], [27, 28, 29], [27] * 11])
def test_a_guard_reviews_whole_models_on_prompts_of_any_length(build_model, template):
    model, probes = build_model(), torch.tensor([[1 + row, *template] for row in range(16)])
    guard = fedward.Guard(model, probes=probes)
    sent = guard.broadcast(model.state_dict())
    review = guard.review({"a": {key: weight * 1.001 for key, weight in sent.items()}, "idle": sent})
    assert guard.task == "causal-lm"
    assert review.accepted == ["a", "idle"]
