"""Selects the replies that get a trigger search, which costs about ten times as much as label energy."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fedward.core.records import ClientId
from fedward.defences.base import Round
from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.history import DetectionHistory


def select_searched_clients(round: Round, context: RoundContext, history: DetectionHistory) -> set[ClientId]:
    """Return the clients to search whatever their label energy: a secret sample, and those with a reason for it."""
    config, norms, probe_set = context.config, context.norms, context.probe_set
    # Label energy reads no embedding table, and was tuned on classifiers.
    if probe_set.input_types != {"dense"} or not probe_set.task.has_class_logits:
        return set(round.replies)
    # It also needs honest replies to compare with, and is weak from scratch.
    is_weak = len(history.get_statistics()) < config.min_sample_size or not context.is_trained
    if is_weak and not _is_large_model(round, context):
        return set(round.replies)
    rate = max(config.search_flops / max(_count_flops(round, context), 1), config.min_search_rate)
    # Draws follow the order of the norms, so that no verdict depends on the spelling of an id.
    clients = sorted(round.replies, key=norms.by_client.__getitem__)
    draws = torch.rand(len(clients), generator=round.generator("search sample")).tolist()
    return {
        client
        for client, draw in zip(clients, draws, strict=True)
        if draw < rate
        or history.get_client_trigger(client)
        or norms.by_client[client] > config.boosted_norm * norms.typical
    }


def get_search_score(round: Round, context: RoundContext) -> float:
    """Return the z-score of label energy above which a reply is searched."""
    score = context.config.search_scores[_is_large_model(round, context)]
    # A known trigger shows an attacker, who may return under a new id.
    return score - context.config.known_trigger_search_margin if round.memory.get("triggers") else score


def _is_large_model(round: Round, context: RoundContext) -> bool:
    return _count_flops(round, context) >= context.config.large_model_flops


@torch.no_grad()
def _count_flops(round: Round, context: RoundContext) -> int:
    """Return the floating-point operations of a forward pass on one input."""
    if "flops" not in round.cache:
        with _FlopCounter() as counter:
            context.probe_set.compute_outputs(round.subject.build(context.reference), context.held_out[:2])
        round.cache["flops"] = counter.total // 2
    return round.cache["flops"]


class _FlopCounter(TorchDispatchMode):
    """torch's FlopCounterMode imports torch._dynamo, which takes seconds, and hooks the modules of every thread."""

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if count_flops := flop_registry.get(func.overloadpacket):
            self.total += count_flops(*args, **(kwargs or {}), out_val=output)
        return output
