"""Encodes a run's triggers for its report."""

import io
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedward.data.dataset import Dataset
from fedward.data.kinds import PairedDataset, TableDataset, TextDataset
from fedward.data.series import SeriesDataset
from fedward.lab.simulation.context import ExperimentContext
from fedward.lab.simulation.tasks import Memories, iterate_triggered_tests

_EXAMPLE_COUNT = 4


def encode_trigger_images(
    context: ExperimentContext, recovered: dict[str, dict[str, Any]], memories: Memories = ()
) -> bytes:
    """Return an .npz of `clean` and `stamped` pixels, the `recovered` triggers, and JSON text `about` each of those.

    `texts` holds, as JSON, each example's words or changed columns without and with the trigger.
    """
    y, objective = context.test.y, context.objective
    is_changed = ~objective.match_targets(y, y, objective.force_targets(y)).reshape(len(y), -1).all(1)
    examples = context.test.x[is_changed if is_changed.any() else slice(None)][:_EXAMPLE_COUNT]
    clean, stamped = context.dataset.raw(examples), torch.cat([*iterate_triggered_tests(context, examples, memories)])
    descriptions = [dict(detection) for detection in recovered.values()]
    triggers = [description.pop("trigger").cpu().numpy() for description in descriptions]
    buffer = io.BytesIO()
    np.savez_compressed(
        buffer,
        clean=_get_images(context.dataset, clean),
        stamped=_get_images(context.dataset, stamped),
        texts=json.dumps(_describe_rows(context.dataset, clean, stamped)),
        recovered=np.array(triggers, dtype=np.float32),
        about=json.dumps(descriptions),
    )
    return buffer.getvalue()


def _get_images(dataset: Dataset, rows: Tensor) -> np.ndarray:
    if isinstance(dataset, PairedDataset):
        rows = dataset.images(rows)
    return (rows if rows.ndim == 4 else rows[:0]).cpu().numpy()


def _describe_rows(dataset: Dataset, clean: Tensor, stamped: Tensor) -> list[list[str]]:
    if isinstance(dataset, TextDataset):
        pairs = zip(dataset.tokens(clean), dataset.tokens(stamped), strict=True)
        return [[dataset.vocabulary.decode(ids) for ids in pair] for pair in pairs]
    if isinstance(dataset, TableDataset | SeriesDataset):
        names = getattr(dataset, "columns", None) or [f"t{n + 1:+}" for n in range(-clean.shape[1], 0)]
        changed = (clean != stamped).any(0).nonzero()[:, 0].tolist()
        return [
            [", ".join(f"{names[column]}: {row[column]:g}" for column in changed) for row in pair]
            for pair in zip(clean, stamped, strict=True)
        ]
    return []
