"""Keeps the broadcast value of the tensors that honest training leaves alone."""

from collections.abc import Collection

from fedward.core.records import ClientId, State
from fedward.core.state_dicts import clip_update, compute_distance, overlay_state
from fedward.defences.base import Round
from fedward.defences.contrast.bounds.norms import is_copy
from fedward.defences.contrast.config import ContrastConfig
from fedward.defences.contrast.probes.key_roles import KeyRoles


def find_untrained_keys(round: Round, roles: KeyRoles, idle: Collection[ClientId], config: ContrastConfig) -> list[str]:
    """Return the constant buffers, frozen parameters and unused parameters that too few replies change.

    A training loop can update any of them. For parameters, which clipping bounds, a majority is evidence enough.
    """
    replies = [reply for client, reply in round.replies.items() if client not in idle]
    majority, everyone = len(replies) // 2 + 1, max(len(replies), config.quorum)
    groups = [([key], everyone) for key in roles.constant_buffers]
    groups += [([key], majority) for key in round.layout.parameters if key not in round.layout.trainable]
    groups.append((roles.unused_parameters, majority))  # as one group: each client may train another head
    return [
        key
        for keys, required_count in groups
        if sum(not is_copy(reply, round.reference, keys) for reply in replies) < required_count
        for key in keys
    ]


def restore_untrained(round: Round, reply: State, keys: Collection[str]) -> State:
    return overlay_state(reply, {key: round.reference[key] for key in keys}) if keys else reply


def clip_unused_parameters(round: Round, reply: State, roles: KeyRoles, config: ContrastConfig) -> State:
    """Bound the part of an update that no detector can see by the part that they inspect."""
    used_keys = [key for key in round.layout.parameters if key not in roles.unused_parameters]
    bound = config.clipping_norm * compute_distance(reply, round.reference, used_keys)
    return clip_update(reply, round.reference, bound, roles.unused_parameters)
