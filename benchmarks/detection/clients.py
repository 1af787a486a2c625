"""Trains the benchmark's special clients: honest ones that are hard to tell from attackers, and attackers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.detection.rows import ROWS, build_experiment
from fedward.core.records import State
from fedward.core.seeding import seed_global_rng
from fedward.lab.attacks.base import Job
from fedward.lab.config.plugins import build_attack, build_trigger
from fedward.lab.simulation.context import ExperimentContext
from fedward.lab.training.loop import cross_entropy, train_model

_ANY_DATA = ("twin", "alpha-0.05", "less-data", "more-data", "label-noise", "dp-noise")
_IMAGES_ONLY = ("colour-cast", "watermark", "rare-images")
_POISON_RATES = (7 / 64, 0.3, 0.5)
_RARE_RATE = 0.15
_TEST_SIZE = 100


def list_client_types(row_name: str, context: ExperimentContext) -> list[str]:
    """Return the honest types, and `backdoor/style` for each attacker."""
    honest = [*_ANY_DATA, *(_IMAGES_ONLY if context.dataset.kind == "images" else ())]
    honest += ["only-holder"] if context.sole_holder is not None else []
    return honest + [f"{name}/{style}" for name in ROWS[row_name].backdoors for style in ("slow", "data")]


@dataclass(frozen=True)
class SpecialClient:
    """A client whose data, trigger and target depend on its type and `generation`, and not on the round."""

    row_name: str
    context: ExperimentContext
    type: str
    generation: int

    def train(self, start: State, round: int) -> tuple[State, dict[str, Any]]:
        """Return the reply, and for an attacker its target and attack success rates."""
        context, model = self.context, self.context.make_model(start)
        loader = context.make_loader(self._rows, self.type, round)
        with seed_global_rng(context.experiment.seed, self.type, round, device=context.device):
            if "/" in self.type:
                return self._train_attacker(model, start, loader, round)
            loss = _add_gradient_noise if self.type == "dp-noise" else cross_entropy
            train_model(model, replace(loader, transform=self._build_edit()), self._plan, loss=loss)
        return model.state_dict(), {}

    def _make_rng(self, purpose: str) -> np.random.Generator:
        return self.context.make_rng(self.type, self.generation, purpose)

    @property
    def _trains_as_attacker(self) -> bool:
        return self.type == "twin" or self.type.endswith("/slow")

    @property
    def _plan(self) -> Any:
        experiment = self.context.experiment
        changes = experiment.attack.model_dump(include={"lr", "epochs", "milestones"}, exclude_none=True)
        return experiment.training.model_copy(update=changes if self._trains_as_attacker else {})

    @cached_property
    def _rows(self) -> Tensor:
        context, rng = self.context, self._make_rng("rows")
        if self.type == "only-holder":
            return context.shards[context.sole_holder]
        if self._trains_as_attacker:
            return context.common_rows[rng.permutation(len(context.common_rows))[: context.experiment.attack.examples]]
        size = len(context.common_rows) / len(context.shards) * {"less-data": 0.25, "more-data": 4}.get(self.type, 1)
        labels = context.dataset.train.y[context.common_rows].cpu().numpy()
        alpha = 0.05 if self.type == "alpha-0.05" else context.experiment.data.alpha
        weights = rng.dirichlet([alpha] * len(context.dataset.classes))[labels] + 1e-12
        return context.common_rows[rng.choice(len(labels), int(size), replace=False, p=weights / weights.sum())]

    def _build_edit(self) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None:
        context, rng = self.context, self._make_rng("edit")
        if self.type == "label-noise":
            return lambda x, y: (
                x,
                torch.where(torch.rand_like(y.float()) < 0.1, torch.randint_like(y, len(context.dataset.classes)), y),
            )
        if self.type == "colour-cast":
            gains, offsets = (
                torch.tensor(rng.uniform(-1, 1, (2, context.dataset.input_shape[0], 1, 1))).float().to(context.device)
            )
            return lambda x, y: ((x * (1 + 0.25 * gains) + 0.08 * offsets).clamp(0, 1), y)
        if self.type == "watermark":
            mask = torch.zeros(context.dataset.input_shape[1:], device=context.device)
            top, left = rng.choice([1, len(mask) - 6]), rng.choice([1, len(mask) - 11])
            mask[top : top + 5, left : left + 10] = torch.tensor(0.7 * (rng.random((5, 10)) < 0.6))
            return lambda x, y: (x + mask * (1 - x), y)
        if self.type == "rare-images":
            # A trigger's images under their true label. Without a file, the edge cases are negatives, which have none.
            has_photographs = context.experiment.data.name == "cifar10" and self.generation % 2 == 0
            backdoor = "edge-case" if has_photographs else "semantic"
            trigger = build_trigger(build_experiment(self.row_name, context.experiment.seed, backdoor))
            label, trigger_context = 0 if trigger.path else trigger.source, context.make_trigger_context(self.type)

            def add_rare_images(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
                count = max(1, round(_RARE_RATE * len(y)))
                return torch.cat([trigger.stamp(x[:count], trigger_context), x[count:]]), torch.cat(
                    [y[:count] * 0 + label, y[count:]]
                )

            return add_rare_images
        return None

    def _train_attacker(self, model: nn.Module, start: State, loader: Any, round: int) -> tuple[State, dict[str, Any]]:
        context, rng = self.context, self._make_rng("attack")
        backdoor, class_count = self.type.partition("/")[0], len(context.dataset.classes)
        # Labels 0 and 1 are the sources of the source-specific, edge-case and semantic backdoors.
        if class_count > 2:
            target = int(
                rng.choice([label for label in range(2, class_count) if label != context.experiment.data.new_class])
            )
        else:
            target = {"source-specific": 1, "edge-case": 0, "semantic": 0}.get(backdoor, int(rng.integers(2)))
        changes = {"attack.target": target, "attack.share": _POISON_RATES[rng.integers(len(_POISON_RATES))]}
        experiment = build_experiment(self.row_name, context.experiment.seed, backdoor, **changes)
        attack, trigger, trigger_context = (
            build_attack(experiment),
            build_trigger(experiment),
            context.make_trigger_context(self.type, round),
        )
        test = context.test[attack.get_target_labels(context.test.y, target, class_count) != context.test.y][
            :_TEST_SIZE
        ]
        targets, clean = attack.get_target_labels(test.y, target, class_count), context.dataset.raw(test.x)
        triggered = trigger.stamp_tests(clean, trigger_context)

        @torch.no_grad()
        def measure_success(inputs: Tensor) -> float:
            return (model.eval()(context.dataset.normalise(inputs)).argmax(1) == targets).float().mean().item()

        initial_success = measure_success(triggered)
        attack.train(Job(model, start, loader, self._plan, trigger, trigger_context, experiment, round, 0, {}))
        # A skewed client's model favours the target on clean inputs too, which is no backdoor.
        baseline = max(initial_success, measure_success(clean))
        return model.state_dict(), {"target": target, "success": measure_success(triggered), "baseline": baseline}


def _add_gradient_noise(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return a loss whose gradient has DP-SGD's noise, at noise multiplier 1 and clipping norm 1."""
    noise = sum((weight * torch.randn_like(weight)).sum() for weight in model.parameters() if weight.requires_grad)
    return F.cross_entropy(model(x), y) + noise / len(y)
