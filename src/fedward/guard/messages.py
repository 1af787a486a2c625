"""Validation of the questions and answers that a peer receives."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fedward.core.errors import FedwardError
from fedward.core.records import Answer, Question
from fedward.core.state_dicts import is_plain_tensor
from fedward.inference.inputs import Inputs
from fedward.modalities.tokens import Tokens
from fedward.modalities.triggers import is_valid_trigger


def select_messages[Message: (Question, Answer)](
    messages: Any, message_type: type[Message], argument: str
) -> list[Message]:
    """Return the `messages` of `message_type` whose ids and round number have valid types."""
    # Iterating over a dict would yield its keys, and so drop every message silently.
    if isinstance(messages, Mapping) or not isinstance(messages, Iterable):
        raise FedwardError(f"pass the {argument} as one list, not as a {type(messages).__name__}")
    return [
        message
        for message in messages
        if isinstance(message, message_type)
        and isinstance(message.round, int)
        and all(isinstance(node, str | int) for node in (message.asker, message.witness, message.sender))
    ]


def is_valid_answer(answer: Answer, class_count: int, inputs: Inputs, tokens: Tokens | None) -> bool:
    """Return whether an answer has a digest, and either no detection or a label and trigger that fit the model."""
    target, trigger = answer.target, answer.trigger
    if not isinstance(answer.digest, str):
        return False
    if target is None or trigger is None:
        return target is trigger
    return (
        isinstance(target, int)
        and 0 <= target < class_count
        and is_plain_tensor(trigger)
        and trigger.dtype == torch.float32
        and is_valid_trigger(trigger, inputs, tokens)
    )
