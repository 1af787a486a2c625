"""The options that describe a model and its inputs, for the commands that load one from a checkpoint."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fedward.core.errors import FedwardError

if TYPE_CHECKING:
    from torch import Tensor, nn

ModelName = Annotated[str, typer.Option(metavar="NAME_OR_MODULE:CALLABLE", help="What builds the model.")]
Probes = Annotated[Path | None, typer.Option(metavar="FILE", help="An .npz with about 128 inputs under x.")]
InputShape = Annotated[str | None, typer.Option(metavar="1,28,28", help="One input's shape, if there are no probes.")]
InputRange = Annotated[
    str | None, typer.Option(metavar="LOW,HIGH", help="The range of input values; by default the probes', or 0,1.")
]
TaskName = Annotated[str | None, typer.Option(metavar="NAME", help="By default, it is inferred from the model.")]
ReplyFormat = Annotated[
    Literal["state", "delta"], typer.Option(help="Whole weights, or differences from the reference.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An argument of the model. Repeatable.")
]

# Keyword arguments in the library's messages that have a flag of the same name.
_KEYWORD = re.compile(r"\b(model|probes|input_shape|input_range|reply_format|task|defence|rounds|shard_size)=(?=(')?)")


class ModelOptions:
    """The parsed options.

    Attributes:
        probes: A sample of the file's inputs, as the model takes them, or None.
        probe_rows: The index in the file of each of `probes`.
    """

    def __init__(
        self, name: str, probes: Path | None, shape: str | None, bounds: str | None, overrides: list[str] | None
    ) -> None:
        self.input_shape = None if shape is None else _parse_shape(shape)
        self.input_range = None if bounds is None else _parse_range(bounds)
        self._name, self._arguments = name, dict(map(_parse_argument, overrides or ()))
        self.probes: Any = None
        self.probe_rows: list[int] = []
        if probes is not None:
            from fedward.scan.files import read_probes

            batch, self.probe_rows = read_probes(probes)
            self.probes = self.convert_inputs(batch, probes)

    def get_guard_options(self) -> dict[str, Any]:
        """Return the arguments of a guard that describe the inputs."""
        if self.probes is None and self.input_shape is None:
            raise FedwardError("pass --probes FILE with about 128 unlabelled inputs, or else --input-shape, as 1,28,28")
        return {"probes": self.probes, "input_shape": self.input_shape, "input_range": self.input_range}

    def convert_inputs(self, batch: Any, path: Path) -> Any:
        """Convert a tensor, or a tuple or dict of them, that was read from `path` to the model's format."""
        from fedward.core.batches import map_batch

        return map_batch(lambda part: self._convert_part(part, path, is_part=part is not batch), batch)

    def _convert_part(self, x: "Tensor", path: Path, *, is_part: bool) -> "Tensor":
        """Images are often stored as bytes, and grey ones without a channel axis."""
        import torch

        shape, bounds = self.input_shape, self.input_range
        if shape is not None and [n for n in shape if n != 1] == [n for n in x.shape[1:] if n != 1]:
            x = x.reshape(len(x), *shape)
        if x.is_floating_point():
            return x.float()
        if x.dtype == torch.bool and is_part:  # a mask
            return x
        if x.element_size() > 1:  # token ids or category codes
            return x.long()
        if bounds is None:
            raise FedwardError(
                f"{path} holds {x.dtype} values, which do not show how the model's inputs are scaled; save them as "
                "floats, as the model takes them. For uint8, --input-range LOW,HIGH says what 0 and 255 become"
            )
        return bounds[0] + x / 255 * (bounds[1] - bounds[0])

    def build_model(self, reference: Path) -> tuple["nn.Module", list[str]]:
        """Return the model with its initial weights, and the keys that the checkpoint `reference` must hold."""
        from fedward.core.batches import get_parts
        from fedward.inference.inputs import Inputs
        from fedward.lab.models.loading import build_scan_model

        shape = Inputs.describe(self.probes, None, self.input_shape, self.input_range).shape
        shape = shape or tuple(get_parts(self.probes)[0].shape[1:])  # token ids or category codes
        return build_scan_model(self._name, self._arguments, shape, reference)


@contextmanager
def adapt_library_output() -> Iterator[None]:
    """Send what the user's code prints to standard error, and name flags in the library's errors."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except FedwardError as error:
        raise FedwardError(name_flags(str(error))) from error


def name_flags(message: str) -> str:
    """Replace each keyword argument in `message` with its flag."""
    message = re.sub(r"\binputs=( and labels=)?", "--data", message)
    return _KEYWORD.sub(lambda match: "--" + match[1].replace("_", "-") + " " * bool(match[2]), message)


def resolve_report_path(out: Path) -> Path:
    """Return the page that `--out` names, which may be a directory. Raise if it would replace another file."""
    from fedward.report.page import check_report_path

    check_report_path(page := out / "report.html" if out.is_dir() or not out.suffix else out, "--out")
    return page


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"[\s,;xX×]+", text.strip("()[], "))
    if not all(re.fullmatch("[0-9]{1,9}", size) for size in sizes):
        raise FedwardError(f"--input-shape must be like 1,28,28, without the batch; got {text!r}")
    return tuple(map(int, sizes))


def _parse_range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, re.split(r"[\s,;]+", text.strip("()[] ")))
    except ValueError:
        raise FedwardError(f"--input-range must be like 0,1 or -0.8,2.0; got {text!r}") from None
    return low, high


def _parse_argument(text: str) -> tuple[str, Any]:
    from fedward.lab.experiment_file import parse_change

    # In its own letter case, unlike an experiment's keys.
    return text.partition("=")[0].strip().removeprefix("model."), parse_change(text)[1]
