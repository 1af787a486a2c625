"""The model, data and local training of `fedward peer run`."""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.core.seeding import make_generator, seed_global_rng
from fedward.data.arrays import read_array
from fedward.data.dataset import Examples
from fedward.data.labels import to_label_column
from fedward.data.pixels import to_images
from fedward.inference.runner import ModelRunner, to_class_logits
from fedward.lab.config.settings import Training
from fedward.lab.models import builder
from fedward.lab.training.loop import run_optimiser
from fedward.scan.files import read_entries, require_file
from fedward.scan.matching import match_state

_PROBE_COUNT = 200
_TEST_BATCH_SIZE = 256


def read_examples(path: Path) -> Examples:
    """Read an .npz. Labels are not renumbered, because a member may lack some of the group's classes."""
    x, y = read_array(path, "x"), read_array(path, "y")
    y = torch.from_numpy(to_label_column(y.numpy(), f"'y' in {path}"))
    if y.ndim != 1 or x.ndim < 2 or len(x) != len(y) or len(y) < 2:
        shapes = f"x is {tuple(x.shape)} and y is {tuple(y.shape)}"
        raise FedwardError(f"{path} must hold two or more inputs with a label each, but {shapes}")
    if y.is_complex() or not ((y.double() >= 0) & (y.double() % 1 == 0)).all():
        raise FedwardError(f"'y' in {path} must hold whole class numbers, from 0")
    if x.dtype == torch.uint8:
        x = torch.from_numpy(to_images(x.numpy(), f"'x' in {path}"))
    elif x.is_complex() or (x.is_floating_point() and not x.float().isfinite().all()):
        raise FedwardError(f"'x' in {path} holds NaN, infinite or complex values; remove those inputs")
    return Examples(x, y.long())


def build_peer_model(
    name: str, shape: tuple[int, ...], classes: int | None, start: Path | None, group: str
) -> nn.Module:
    """Build the model with the weights of `start`, or else seeded by the `group`'s name, so that members agree."""
    needs_arguments = builder.find_signature_error(name) is not None
    if needs_arguments and classes is None:
        raise FedwardError(f"pass --classes: {name!r} needs the number of labels in the whole group")
    with seed_global_rng("first weights", group):
        model = builder.build_model(name, *((shape, classes) if needs_arguments else ()))
    if start is not None:
        weights = match_state(model, read_entries(require_file(start)), start)
        if missing := [key for key, tensor in model.named_parameters() if tensor.requires_grad and key not in weights]:
            raise FedwardError(f"{start} lacks the model's {missing[0]!r}; check --model and --start")
        model.load_state_dict(weights, strict=False)
    return model


class PeerTrainer:
    """Trains and evaluates one member's `model`, on the .npz files `train_path` and `test_path`."""

    def __init__(
        self, name: str, train_path: Path, test_path: Path | None, classes: int | None, start: Path | None, group: str
    ) -> None:
        self._train, self._test = read_examples(train_path), read_examples(test_path) if test_path else None
        self.model = build_peer_model(name, tuple(self._train.x.shape[1:]), classes, start, group)
        self._runner = ModelRunner(self.model)
        self._check_examples(self._train, train_path)
        if self._test and test_path:
            self._check_examples(self._test, test_path)
        # The guard's call of the model, which returns logits even after a final softmax or sigmoid.
        self._forward = replace(self._runner.build({}), module=self.model)

    def sample_probes(self) -> tuple[Tensor, Tensor]:
        """Return inputs and labels in a fixed random order, because files are often sorted by label."""
        order = torch.randperm(len(self._train), generator=make_generator("probes"))
        return self._to_batch(self._train[order[:_PROBE_COUNT]])

    def train_round(self, plan: Training, *seed_key: object) -> None:
        rng = make_generator("batches", *seed_key)
        steps = (
            (epoch, self._to_batch(self._train[rows]))
            for epoch in range(plan.epochs)
            for rows in torch.randperm(len(self._train), generator=rng).split(plan.batch_size)
            if len(rows) > 1  # BatchNorm cannot train on a batch of one
        )
        with seed_global_rng("training", *seed_key, device=self._runner.device):
            run_optimiser(self.model, steps, plan, loss=lambda _, x, y: F.cross_entropy(self._compute_logits(x), y))

    @torch.no_grad()
    def measure_accuracy(self) -> float | None:
        """Return the accuracy on the test data, or None if there is none."""
        if self._test is None:
            return None
        self.model.eval()
        batches = (self._to_batch(self._test[rows]) for rows in torch.arange(len(self._test)).split(_TEST_BATCH_SIZE))
        return sum(int((self._compute_logits(x).argmax(1) == y).sum()) for x, y in batches) / len(self._test)

    def _check_examples(self, examples: Examples, path: Path) -> None:
        runner, (x, _) = self._runner, self._to_batch(examples[:2])
        try:
            runner.validate_outputs(x)
        except FedwardError as error:
            shape, cause = tuple(x.shape[1:]), error.__cause__ or error
            raise FedwardError(f"the model cannot take the inputs of {path}, each {shape}: {cause}") from None
        if (label := int(examples.y.max())) >= runner.classes:
            raise FedwardError(f"{path} has the label {label}, but the model's run from 0 to {runner.classes - 1}")

    def _to_batch(self, examples: Examples) -> tuple[Tensor, Tensor]:
        x = examples.x.to(self._runner.device)
        x = x / 255 if x.dtype == torch.uint8 else x.float() if x.is_floating_point() else x.long()
        return x, examples.y.to(x.device)

    def _compute_logits(self, x: Tensor) -> Tensor:
        return to_class_logits(self._forward(x))
