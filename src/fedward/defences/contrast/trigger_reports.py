"""Encodes a trigger as the tensor that peers exchange, and decodes one from an untrusted peer."""

import torch
from torch import Tensor

from fedward.defences.contrast.detectors.region import AREA_RANGE, OPACITY_FACTOR, RegionDetector
from fedward.defences.contrast.inversion.dense import select_masks
from fedward.defences.contrast.probes.probe_set import ProbeSet
from fedward.defences.contrast.triggers import ANY_DIRECTION, TriggerCandidate
from fedward.modalities.triggers import pack_trigger, unpack_trigger


def encode_trigger(trigger: TriggerCandidate, probe_set: ProbeSet) -> Tensor:
    """Return the pattern minus the lowest input value, and zero outside the mask. It discloses no probe."""
    offsets = (trigger.pattern - probe_set.inputs.low).maximum(1e-6 * probe_set.span)
    return pack_trigger(torch.where(trigger.mask > 0, offsets, 0), None if probe_set.tokens is None else trigger.tokens)


def decode_trigger(report: Tensor, probe_set: ProbeSet) -> TriggerCandidate:
    """Return a trigger within the area, opacity and range of this node's own search, whatever `report` holds."""
    config, (offsets, tokens) = probe_set.config, unpack_trigger(report, probe_set.tokens)
    if probe_set.tokens is not None and not offsets.any():
        detector = "phrase" if len(tokens) > 1 else "word"
        detector = "category" if max(tokens, default=0) >= probe_set.tokens.word_count else detector
        return TriggerCandidate(detector, ANY_DIRECTION, *probe_set.identity, tokens)
    pattern = probe_set.clamp_patterns(offsets + probe_set.inputs.low)
    mask = (probe_set.modality.reduce_to_mask(offsets.abs()) > 0).to(pattern)
    if mask.sum() <= select_masks(mask[None], config.patch_area_range[1]).sum():
        detector = "joint" if tokens else "patch"
        return TriggerCandidate(detector, ANY_DIRECTION, mask, pattern, tokens[: config.joint_token_count])
    has_regions = RegionDetector().supports(probe_set)
    if has_regions and mask.sum() <= select_masks(mask[None], AREA_RANGE[0]).sum():
        return TriggerCandidate(RegionDetector.name, ANY_DIRECTION, mask, pattern)
    opacity = config.blend_opacity * (OPACITY_FACTOR if has_regions else 1)
    return TriggerCandidate("blended", ANY_DIRECTION, opacity * mask, pattern)
