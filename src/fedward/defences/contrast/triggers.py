"""Trigger candidates, and the result of running a detector."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedward.defences.contrast.probes.probe_set import Perturbations, ProbeSet
from fedward.modalities.insertion import NO_TOKEN
from fedward.tasks.base import Target

ANY_DIRECTION = -1  # the measurement selects the direction with the largest shift


class TriggerCandidate(NamedTuple):
    """A perturbation, the detector that measures it, and the direction in which it shifts the outputs."""

    detector: str
    direction: int
    mask: Tensor
    pattern: Tensor
    tokens: Sequence[int] = ()

    def render_change(self, probe_set: ProbeSet) -> Tensor | None:
        """Return what it adds to the mean input, or None if it only inserts tokens."""
        return probe_set.compute_mean_change(self.mask, self.pattern) if self.mask.any() else None

    def decode_words(self, probe_set: ProbeSet) -> tuple[str, ...]:
        return () if probe_set.tokens is None else probe_set.tokens.decode_tokens(self.tokens)

    def describe(self, probe_set: ProbeSet) -> str:
        """Return a noun phrase for a verdict's reason."""
        patch, words = probe_set.modality.patch_description, " ".join(self.decode_words(probe_set))
        if not words:
            return patch if (self.mask == 1).any() else "a faint pattern"
        if probe_set.tokens and max(self.tokens) >= probe_set.tokens.word_count:
            return f"setting {words}"
        return f"{patch} together with {words!r}" if self.mask.any() else f"inserting {words!r}"


class Detection(NamedTuple):
    """One detector's result for one reply."""

    statistic: float  # higher is more suspect. About log-normal over honest replies: return exp(z) for a normal z
    label: int  # the target's column of the task's scores
    trigger: TriggerCandidate | None = None
    probes: tuple[int, ...] = ()  # without a trigger: the indices of the probes that the update moved most
    discount: float = 1.0  # divides the statistic when it is scored, but not when it calibrates other replies
    features: Any = None  # passed on to the detector's `update_memory`
    target: Target | None = None  # what it forces, if the task cannot tell that from `label`

    def get_target(self, probe_set: ProbeSet) -> Target:
        return self.target or probe_set.task.describe_target(self.label)


def stack_triggers(triggers: Sequence[TriggerCandidate]) -> tuple[Perturbations, Tensor | None]:
    """Return the perturbations, and a padded row of token ids for each trigger if any has tokens."""
    masks, patterns = torch.stack([t.mask for t in triggers]), torch.stack([t.pattern for t in triggers])
    width = max(len(trigger.tokens) for trigger in triggers)
    rows = [[*trigger.tokens, *[NO_TOKEN] * (width - len(trigger.tokens))] for trigger in triggers]
    return Perturbations(masks, patterns), torch.tensor(rows, device=masks.device) if width else None


def select_strongest(detections: Iterable[Detection]) -> Detection:
    return max(detections, key=lambda detection: detection.statistic)
