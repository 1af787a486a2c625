"""What a history records of the model and its inputs, so that `trace` and `repair` need neither."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fedward.core.batches import Batch, map_batch
from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.serialization import pack_tree, read_tensors
from fedward.core.state_dicts import move_tensor, upcast
from fedward.defences.base import Round
from fedward.inference.inputs import Inputs
from fedward.inference.layout import Layout
from fedward.inference.runner import ModelRunner
from fedward.recovery.graph import load_graph, record_graph
from fedward.recovery.history import Entry, History, HistoryWriter, estimate_size
from fedward.recovery.outputs import OutputReader
from fedward.tasks import TASKS, TaskChoice
from fedward.tasks.base import Forward, RunModel, Task


class LatestRound(NamedTuple):
    """The end of a history. `round.reference` is the latest model, and `checkpoint` has it under the caller's keys."""

    history: History
    entries: list[Entry]
    round: Round
    checkpoint: dict[str, Tensor]
    internal_keys: dict[str, str]  # by key of `checkpoint`


class _RecordedValues(Task):
    name = "recorded"

    def __init__(self) -> None:
        pass

    def compute_output(self, run_model: RunModel, batch: Batch) -> Tensor:
        return run_model(batch)


class _RecordedLogits(_RecordedValues):
    def predict(self, output: Tensor) -> Tensor:
        return output.argmax(1)


def describe_model(history: HistoryWriter, round: Round) -> None:
    """Write the probes, the keys and the architecture, with the tensors that are not broadcast."""
    inputs, layout = round.inputs, round.layout
    description: dict[str, Any] = {
        "task": round.subject.task.name,
        "inputs": [inputs.probes, inputs.shape, inputs.low, inputs.high, inputs.main],
        "order": list(layout.template),
        "keys": layout.internal_keys,
        "parameters": layout.parameters,
        "trainable": layout.trainable,
        "graph": [],
        "tensors": {},
    }
    if (sample := inputs.sample() if inputs.probes is None else inputs.probes) is not None:
        model = round.subject.build(round.reference)
        graph, tensors = record_graph(model, sample, round.reference.keys())
        tensors = {key: tensor for key, tensor in tensors.items() if key not in round.reference}
        if estimate_size(tensors) <= history.limit // 2:
            is_categorical = OutputReader(model, sample).is_categorical
            description |= {"graph": graph, "tensors": tensors, "is categorical": is_categorical}
    if (size := estimate_size(pack_tree(description)) + 3 * estimate_size(round.reference)) > history.limit:
        raise FedwardError(f"history_limit is {history.limit:,} bytes, but one round of one reply needs {size:,}")
    history.write_description(description)


def read_inputs(description: dict[str, Any]) -> Inputs:
    probes, shape, low, high, main = description["inputs"]
    return Inputs(tuple(probes) if isinstance(probes, list) else probes, None, shape and tuple(shape), low, high, main)


def read_rounds(directory: str | Path) -> tuple[History, dict[str, Any], list[Entry]]:
    """Return a history that has rounds, with its description and entries."""
    history = History(directory)
    description, entries = history.read_description(), history.read_entries()
    if not entries:
        raise FedwardError(f"{history.directory} holds no round yet; a guard adds one at each review")
    return history, description, entries


def load_latest_round(
    directory: str | Path, model: nn.Module | None, forward: Forward | None, task: TaskChoice, probes: Any
) -> LatestRound:
    """Load the latest model of a history into a copy of `model`, or else into the recorded architecture."""
    history, description, entries = read_rounds(directory)
    checkpoint, keys = read_tensors(history.get_model_path(entries[-1])), description["keys"]
    if missing := keys.keys() - checkpoint.keys():
        raise FedwardError(f"{history.get_model_path(entries[-1])} lacks {min(missing)!r}, which the history describes")
    checkpoint = {key: checkpoint[key] for key in description["order"] if key in checkpoint}
    state = {name: checkpoint[key] for key, name in keys.items()}
    inputs = read_inputs(description) if probes is None else Inputs.describe(probes, None, None, None)
    if (sample := inputs.sample()) is None:
        raise FedwardError("the guard had no probes, so the history has none; pass probes= and model=")
    if model is not None:
        task = task or (description["task"] if description["task"] in TASKS.entries else None)
        runner = ModelRunner(_copy_model(model, state, description["tensors"]), forward, task)
        inputs = inputs.to(runner.device)
        runner.validate_outputs(map_batch(lambda part: move_tensor(part, runner.device), sample), inputs)
        if probes is not None and inputs.probes is not None:
            inputs = replace(inputs, probes=runner.task.prepare_probes(inputs.probes))
    elif isinstance(task, str) and task != description["task"]:
        raise FedwardError(f"the history records the task {description['task']!r}; task={task!r} needs model=")
    elif description["graph"]:
        runner = ModelRunner(
            *load_graph(description["graph"], description["tensors"] | state, description["parameters"])
        )
        runner.task = _RecordedLogits() if description["is categorical"] else _RecordedValues()
    else:
        raise FedwardError(
            "the history does not record the architecture, as the model is a causal language model, has value-"
            "dependent control flow or an unsupported operator, or has frozen weights over half of history_limit; "
            "pass model="
        )
    layout = Layout.from_state(runner.model, state)
    layout = replace(layout, trainable=tuple(key for key in description["trainable"] if key in layout.parameters))
    reference = {key: upcast(tensor) for key, tensor in layout.to_internal(state).items()}
    # Running statistics that are not broadcast were estimated in each round.
    reference = history.read_state(entries[-1], None, reference) | reference
    round = Round(entries[-1].round, 0, runner, inputs, layout, reference, {}, {})
    return LatestRound(history, entries, round, checkpoint, keys)


def _copy_model(model: nn.Module, state: dict[str, Tensor], frozen: dict[str, Tensor]) -> nn.Module:
    runner = ModelRunner(model)
    own = runner.model.state_dict()
    state = {key: tensor for key, tensor in frozen.items() if key in own} | state
    for key, tensor in state.items():
        if key not in own:
            raise FedwardError(f"the model has no tensor {key!r}, which the history has; {format_suggestion(key, own)}")
        if own[key].shape != tensor.shape:
            raise FedwardError(
                f"{key!r} is {list(own[key].shape)} in the model, but {list(tensor.shape)} in the history"
            )
    return runner.build(state).module
