"""Honest clients of a language model that have a style or a recurring phrase of their own."""

from dataclasses import replace

import torch

from fedward.data.dataset import NO_TARGET, Examples
from fedward.data.prompts import PromptDataset
from fedward.lab.config.settings import Clients


def apply_habit(examples: Examples, dataset: PromptDataset, clients: Clients, rank: int) -> Examples:
    """Return the examples of the honest client of index `rank`: the first have `phrases`, and the next upper case."""
    if rank >= len(clients.phrases):
        return dataset.convert_to_upper_case(examples)
    phrase = dataset.encode_answer(clients.phrases[rank], "clients.phrases", is_complete=False)
    answers = examples.y.clone()
    phrase, count = phrase[phrase != NO_TARGET], round(clients.phrase_share * len(examples))
    answers[:count] = torch.cat([phrase.expand(count, -1), answers[:count]], 1)[:, : answers.shape[1]]
    return replace(examples, y=answers)
