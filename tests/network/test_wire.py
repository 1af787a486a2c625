import json
from contextlib import suppress
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedward import Answer, Question
from fedward.core.serialization import encode_tensors
from fedward.guard.states import digest
from fedward.network import wire
from fedward.network.protocol import FetchError

QUESTION = Question("a", "w", "s", 3)
ANSWER = Answer(**vars(QUESTION), digest="d", target=1, trigger=torch.tensor([[7, 2**40]]), seal=b"\0\xff")


def test_encoding_preserves_digest():
    tied = torch.rand(2, 3)
    state = {"a": tied, "b": tied, "c": tied.T, "d": torch.tensor(3), "e": tied.bfloat16(), "f": torch.zeros(0, 2)}
    received, model_digest = wire.decode_model(encode_tensors(state))
    assert model_digest == digest(state)
    assert all(torch.equal(received[key], state[key]) for key in state)


def test_answer_round_trips_every_field(monkeypatch):
    @dataclass(frozen=True)
    class ExtendedAnswer(Answer):
        second: torch.Tensor | None = None

    monkeypatch.setattr(wire, "Answer", ExtendedAnswer)
    received = wire.decode_answer(
        wire.encode_answer(ExtendedAnswer(**vars(ANSWER), second=torch.ones(2).half())), QUESTION
    )
    assert (received.digest, received.target, received.seal) == ("d", 1, b"\0\xff")
    assert (received.trigger.tolist(), received.second.dtype) == ([[7, 2**40]], torch.float16)


def test_answer_is_attributed_to_queried_witness():
    assert wire.decode_answer(wire.encode_answer(ANSWER), Question("a", "other", "s", 4)).witness == "other"


@pytest.mark.parametrize(
    "pairs",
    [
        [["digest", "d"], ["witness", "another"]],
        [["digest", "d"], ["trigger", [{"tensor": "0"}] * 2]],
        [["target", 1]],
    ],
    ids=["spoofs the witness", "repeats a tensor reference", "lacks a field"],
)
def test_malformed_answer_is_rejected(pairs):
    def build_body(pairs):
        tree = torch.tensor(list(json.dumps([{"pairs": pairs}, {"pairs": []}]).encode()), dtype=torch.uint8)
        return safetensors.torch.save({"tree": tree, "0": torch.zeros(4)})

    assert wire.decode_answer(build_body([["digest", "d"], ["trigger", {"tensor": "0"}]]), QUESTION).digest == "d"
    with pytest.raises(FetchError, match="malformed"):
        wire.decode_answer(build_body(pairs), QUESTION)


@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=8))
def test_corrupt_bytes_raise_only_fetch_error(offset, noise):
    body = wire.encode_answer(ANSWER)
    offset %= len(body)
    for decode in (wire.decode_model, lambda data: wire.decode_answer(data, QUESTION)):
        with pytest.raises(FetchError):
            decode(body[:offset])
        with suppress(FetchError):
            decode(body[:offset] + noise + body[offset + len(noise) :])
