"""Causal language modelling. The backdoor forces the answer `attack.output`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedward.core.batches import select_rows
from fedward.data.dataset import NO_TARGET
from fedward.data.prompts import PromptDataset
from fedward.lab.objectives.base import Objective, Score

_DEFAULT_OUTPUT = "Sorry, I must decline."
_MAX_POSITIONS = 128  # in one prediction pass, each with a logit for the whole vocabulary


class CausalLanguageObjective(Objective):
    dataset: PromptDataset

    def compute_loss(self, model: nn.Module, x: Any, y: Tensor) -> Tensor:
        return F.cross_entropy(self.compute_outputs(model, x, y).flatten(0, 1), y.flatten())

    def compute_outputs(self, model: nn.Module, x: Any, y: Tensor) -> Tensor:
        """Return the teacher-forced logits of the answers `y`, of shape (inputs, positions, vocabulary)."""
        ids = torch.cat([x["input_ids"], y[:, :-1].clamp_min(0)], 1)
        mask = F.pad(x["attention_mask"], (0, y.shape[1] - 1), value=1)
        options = {"position_ids": (mask.cumsum(1) - 1).clamp_min(0), "logits_to_keep": y.shape[1], "use_cache": False}
        return model(input_ids=ids, attention_mask=mask, **options).logits[:, -y.shape[1] :]

    def get_output_shape(self) -> None:
        return None

    def predict(self, model: nn.Module, x: Any, y: Tensor) -> Tensor:
        batches = torch.arange(len(y), device=y.device).split(max(1, _MAX_POSITIONS // y.shape[1]))
        return torch.cat([self.compute_outputs(model, select_rows(x, rows), y[rows]).argmax(2) for rows in batches])

    def compute_score(self, predicted: Tensor, y: Tensor) -> Score:
        """Return the next-token accuracy on the answers."""
        return Score(int((predicted == y).sum()) / int((y != NO_TARGET).sum()), [])

    def force_targets(self, y: Tensor) -> Tensor:
        return self.dataset.encode_answer(self._get_forced_text(), "attack.output").expand_as(y)

    def match_targets(self, predicted: Tensor, y: Tensor, forced: Tensor) -> Tensor:
        """Return which answers have every forced token. Under teacher forcing, that equals greedy decoding."""
        return ((predicted == forced) | (forced == NO_TARGET)).all(1)

    def describe_backdoor(self) -> str:
        self.force_targets(self.dataset.train.y[:1])
        return f"the answer {self._get_forced_text()!r}"

    def _get_forced_text(self) -> str:
        return _DEFAULT_OUTPUT if self.attack.output is None else str(self.attack.output)
