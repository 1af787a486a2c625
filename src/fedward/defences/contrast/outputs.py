"""Converts between logits, labels and the outputs that contrast measures.

Of n outputs, direction i raises output i and direction n + i lowers it.
"""

import torch
from torch import Tensor


def to_outputs(logits: Tensor) -> Tensor:
    """Return the centred logits, followed by their mean, which matters to a sigmoid."""
    mean = logits.mean(-1, keepdim=True)
    # Of two centred logits one mirrors the other, and a single one is zero.
    return torch.cat([(logits - mean)[..., int(logits.shape[-1] <= 2) :], mean], -1)


def to_directions(values: Tensor) -> Tensor:
    """Return a value for each direction from one for each output."""
    return torch.cat([values, -values], -1)


def to_predictions(outputs: Tensor) -> Tensor:
    """Return the predicted label of each row."""
    return (outputs[:, 0] > 0).long() if outputs.shape[1] < 3 else outputs[:, :-1].argmax(1)


def compute_output_std(outputs: Tensor) -> Tensor:
    """Return the standard deviation over rows, averaged over outputs."""
    return outputs.std(0).mean() + 1e-12


def get_label_direction(label: int, label_count: int | None) -> int:
    """Return the direction that makes a model with `label_count` logits predict `label`."""
    return label_count * (1 - label) if label_count in (1, 2) else label


def infer_label(shift: Tensor, label_count: int | None) -> int:
    """Return the label that a `shift` of the outputs targets. Raising one lowers the rest, so a rise counts double."""
    if label_count == 1:
        return int(shift[0] > 0)
    if label_count == 2:
        shift = torch.stack([shift[1] - shift[0], shift[1] + shift[0], shift[1]])
    shift = shift[:-1] + shift[-1].clamp(max=0)  # suppressing a label also lowers the mean
    return int(torch.maximum(2 * shift, -shift).argmax())
