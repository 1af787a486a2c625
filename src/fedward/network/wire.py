"""The wire format of models and answers, both safetensors. Incoming bytes are untrusted."""

from dataclasses import fields
from typing import Any

from torch import Tensor

from fedward.core.records import Answer, Question
from fedward.core.serialization import encode_tensors, pack_tree, read_tensors, unpack_tree
from fedward.guard.states import digest
from fedward.network.protocol import FetchError


def decode_model(body: bytes) -> tuple[dict[str, Tensor], str]:
    """Return the state dict and its digest."""
    try:
        state = read_tensors(body)
        return state, str(digest(state))
    except Exception:  # safetensors and torch raise many types on malformed input
        raise FetchError("its model is not a valid safetensors file") from None


def encode_answer(answer: Answer) -> bytes:
    """Encode all fields except those of the question, since TLS authenticates the asker and the witness."""
    question_fields = {field.name for field in fields(Question)}
    values = {name: value for name, value in vars(answer).items() if name not in question_fields}
    hex_values = {name: values.pop(name).hex() for name in list(values) if isinstance(values[name], bytes)}
    return encode_tensors(pack_tree([values, hex_values]))


def decode_answer(body: bytes, question: Question) -> Answer:
    """Decode the answer to `question`. The guard validates the fields' types and values."""
    try:
        values, hex_values = unpack_tree(_SingleUseDict(read_tensors(body)))
        return Answer(**vars(question), **values | {name: bytes.fromhex(text) for name, text in hex_values.items()})
    except Exception:
        raise FetchError("its answer is malformed") from None


class _SingleUseDict(dict[str, Tensor]):
    """`unpack_tree` copies a tensor for each reference to it, so repeated references could exhaust memory."""

    def __getitem__(self, key: str) -> Any:
        return self.pop(key)
