"""BackdoorIndicator (Li and Dai, USENIX Security 2024).

The server trains the broadcast model on an indicator task: out-of-distribution (OOD) inputs with random labels.
Honest training erases that task, while backdoor training preserves the accuracy on the target label.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.core.records import ClientId, State, Verdict
from fedward.core.seeding import make_generator
from fedward.defences.base import Defence, Round, Scorer
from fedward.defences.tokens import get_tokens
from fedward.inference.inputs import Batch, Inputs, count_rows, map_batch, select_rows
from fedward.inference.runner import ModelRunner, to_class_logits
from fedward.modalities.dense import get_dense_modality
from fedward.modalities.textures import is_image
from fedward.modalities.tokens import Tokens

_PAPER_LR = 0.005
_DECAY_MILESTONES = (10, 20, 30, 160)  # the passes after which the learning rate is multiplied by 0.8
_DOUBLING_MILESTONES = (2, 4)  # the passes after which the default learning rate doubles
_MIN_PER_LABEL = 4


class Indicator(Defence):
    """Rejects a reply whose accuracy on some label of the indicator task is at least `threshold`."""

    name = "indicator"
    needs_class_logits = True
    scores_on_arrival = True

    ood: Any = None  # a tensor, file, directory or dataset's name; for texts, a batch; by default, generated
    ood_size: int = Field(default=800, gt=0, le=100_000)  # the number of out-of-distribution inputs
    threshold: float = Field(default=0.95, gt=0, le=1)  # the accuracy on one label that rejects a reply
    penalty: NonNegativeFloat = 0.1  # the paper's λ
    passes: PositiveInt | None = None  # the paper uses 200; by default, until the accuracy reaches `learnt`
    learnt: float = Field(default=0.99, gt=0, le=1)  # the accuracy during a pass at which training stops
    max_passes: PositiveInt = 30  # the limit on passes, if `passes` is None
    lr: PositiveFloat | None = None  # for the indicator task; by default 0.005, rising to 0.02 with BatchNorm
    batch_size: int = Field(default=64, ge=4)  # for training the indicator task
    damping: bool | None = None  # scale the step by the accepted fraction; by default, unless server_rate is below 1

    def check(self, subject: ModelRunner, inputs: Inputs) -> None:
        if (tokens := Tokens.find(subject, inputs)) is None:
            inputs.require_shape("indicator")
        if self._is_whole_batch(tokens):
            size = count_rows(self._load_ood_batch(subject))
        else:
            size = self.ood_size if self.ood is None else len(self._load_ood_inputs(inputs, seed=0))
        if size < (min_size := _MIN_PER_LABEL * subject.classes):
            raise FedwardError(f"{subject.classes} labels need at least {min_size} OOD inputs, got {size}")

    def prepare(self, round: Round) -> State:
        x, y = self._get_task(round)
        model = round.subject.build(round.reference, trainable=round.layout.trainable)
        weights = model.get_tensors(round.layout.trainable)
        parameters = list(weights.values())
        anchors = [parameter.detach().clone() for parameter in parameters]
        optimiser = torch.optim.SGD(parameters, momentum=0.9, weight_decay=5e-4, foreach=True)
        rng = round.generator("planting")
        model.module.train()
        for pass_index in range(self.passes or self.max_passes):
            optimiser.param_groups[0]["lr"] = self._get_learning_rate(pass_index, bool(round.subject.statistics))
            correct = y.new_zeros(())
            for rows in torch.randperm(len(y), generator=rng).tensor_split(math.ceil(len(y) / self.batch_size)):
                logits = to_class_logits(model(select_rows(x, rows)))
                optimiser.zero_grad()
                F.cross_entropy(logits, y[rows]).backward()
                add_penalty_gradient(parameters, anchors, self.penalty)
                optimiser.step()
                correct += (logits.argmax(1) == y[rows]).sum()
            if self.passes is None and correct >= self.learnt * len(y):
                break
        if not all(parameter.isfinite().all() for parameter in parameters):
            raise FedwardError("training the indicator task diverged; check input_range, or lower Indicator's lr")
        # The broadcast keeps the main task's BatchNorm statistics; the indicator task's are stored for scoring.
        round.memory["statistics"] = model.get_tensors(round.subject.statistics)
        return {**round.reference, **{key: weight.detach() for key, weight in weights.items()}}

    def scorer(self, round: Round) -> Scorer:
        return partial(_score_reply, round.subject, round.memory["statistics"], *self._get_task(round))

    def decide(self, round: Round, scores: Mapping[ClientId, Tensor]) -> Iterator[Verdict]:
        for client, accuracies in scores.items():
            score, label = accuracies.max().item(), int(accuracies.argmax())
            accepted = score < self.threshold
            if accepted:
                reason = f"its accuracy on the indicator task is at most {score:.0%} for every label"
            else:
                reason = f"its accuracy on label {label} of the indicator task is still {score:.0%}"
            yield Verdict(client, accepted, reason, score, self.threshold, None if accepted else label)

    def transform(
        self, round: Round, accepted: Mapping[ClientId, State], weights: Mapping[ClientId, float]
    ) -> tuple[Mapping[ClientId, State], Mapping[ClientId, float]]:
        # About half of non-IID replies are rejected, and a full step towards the mean of the rest loses accuracy.
        is_damped = round.rate >= 1 if self.damping is None else self.damping
        if not is_damped or (factor := len(accepted) / len(round.replies)) >= 1:
            return accepted, weights
        return {client: round.scale_update(reply, factor) for client, reply in accepted.items()}, weights

    def _get_learning_rate(self, pass_index: int, has_batch_norm: bool) -> float:
        # At the paper's rate a small CNN needs about 100 passes, over four rounds, to learn the task.
        # Without BatchNorm, a higher rate costs accuracy and adds false positives.
        doubling_count = bisect_right(_DOUBLING_MILESTONES, pass_index) if has_batch_norm and not self.passes else 0
        return (self.lr or _PAPER_LR * 2**doubling_count) * 0.8 ** bisect_right(_DECAY_MILESTONES, pass_index)

    def _get_task(self, round: Round) -> tuple[Batch, Tensor]:
        """Return the OOD inputs and their balanced random labels, which are the same in every round."""
        if "task" not in round.cache:
            rng = make_generator(round.seed, "indicator task")
            x = self._make_ood_inputs(round, rng)
            round.cache["task"] = x, torch.randperm(count_rows(x), generator=rng) % round.subject.classes
        x, y = (map_batch(lambda part: part.to(round.subject.device), batch) for batch in round.cache["task"])
        return x, y

    def _make_ood_inputs(self, round: Round, rng: torch.Generator) -> Batch:
        inputs, tokens = round.inputs, get_tokens(round)
        if self._is_whole_batch(tokens):
            return self._load_ood_batch(round.subject)
        if self.ood is not None:
            x = self._load_ood_inputs(inputs, round.seed)
        elif inputs.shape is not None:
            x = inputs.scale_from_unit(get_dense_modality(inputs.shape).generate_ood(self.ood_size, rng))
        else:
            x = torch.empty(self.ood_size, 0)
        batch = inputs.complete(x.to(round.subject.device))
        return batch if tokens is None else tokens.generate_ood(batch, torch.arange(len(x)) % len(tokens.ids), rng)

    def _is_whole_batch(self, tokens: Tokens | None) -> bool:
        """Return whether `ood` holds all parts of an input, not only its image."""
        if self.ood is None or tokens is None:
            return False
        return tokens.inputs.shape is None or isinstance(self.ood, Mapping | tuple | list)

    def _load_ood_batch(self, subject: ModelRunner) -> Batch:
        try:
            batch = Inputs.describe(self.ood, None, None, None).to(subject.device).probes
            assert batch is not None
            subject.build({}).predict(select_rows(batch, slice(2)))
        except Exception as error:
            raise FedwardError(
                "for texts, ood must be OOD texts in the format of the probes, such as a tokenizer's output; "
                f"leave it out for random tokens ({type(error).__name__}: {error})"
            ) from error
        return select_rows(batch, slice(self.ood_size))

    def _load_ood_inputs(self, inputs: Inputs, seed: int) -> Tensor:
        from fedward.data.arrays import read_array
        from fedward.data.images import read_images, resize_images

        shape = inputs.require_shape("indicator")
        if isinstance(self.ood, str | Path):
            x = read_images(self.ood) if is_image(shape) else read_array(Path(self.ood))
        elif hasattr(self.ood, "shape") and len(self.ood.shape) > 1:
            x = torch.as_tensor(self.ood).detach().cpu()
        else:
            raise FedwardError(f"ood must be a tensor of inputs, a path or a dataset's name; got {self.ood!r:.80}")
        x = x[torch.randperm(len(x), generator=make_generator(seed, "indicator inputs"))[: self.ood_size]]
        if not x.isfinite().all():
            raise FedwardError("the OOD inputs hold NaN or infinity")
        if x.shape[1:] == shape and (x.is_floating_point() or not is_image(shape)):
            return x.float()
        if is_image(shape) and x.ndim == 4 and x.shape[1] in (1, 3, shape[0]):
            return inputs.scale_from_unit(resize_images(x, shape))
        raise FedwardError(f"each OOD input is {tuple(x.shape[1:])}, but the model takes {shape}")


@torch.no_grad()
def add_penalty_gradient(parameters: list[Tensor], anchors: list[Tensor], weight: float) -> None:
    """Add the gradient of `weight × ‖parameters − anchors‖₂`, not squared, taking it as 0 at the anchors."""
    offsets = [parameter - anchor for parameter, anchor in zip(parameters, anchors, strict=True)]
    scale = weight / torch.nn.utils.get_total_norm(offsets).clamp_min(1e-12)
    for parameter, offset in zip(parameters, offsets, strict=True):
        if parameter.grad is not None:
            parameter.grad.addcmul_(offset, scale)


def compute_label_accuracies(predictions: Tensor, labels: Tensor) -> Tensor:
    """Return the recall of each label: (n,), (n,) -> (labels,)."""
    totals = labels.bincount().cpu()
    return labels[predictions == labels].bincount(minlength=len(totals)).cpu().double() / totals


def _score_reply(runner: ModelRunner, statistics: State, x: Batch, y: Tensor, _: ClientId, reply: State) -> Tensor:
    return compute_label_accuracies(to_class_logits(runner.build({**reply, **statistics}).predict(x)).argmax(1), y)
