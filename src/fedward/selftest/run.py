"""`run_self_test`."""

import inspect
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import nn

from fedward.core.batches import count_rows, select_rows
from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.records import State
from fedward.core.seeding import derive_seed, seed_global_rng
from fedward.defences.base import Round
from fedward.defences.contrast.probes.probe_set import get_probe_set
from fedward.guard.server import Guard
from fedward.inference.inputs import Inputs, Text
from fedward.inference.layout import Layout
from fedward.inference.runner import ModelRunner, plain_mode
from fedward.selftest.advice import RECOMMENDED_PROBE_COUNT, check_inputs, check_result
from fedward.selftest.backdoors import list_backdoors
from fedward.selftest.clients import HONEST_TYPES, Clients
from fedward.selftest.federation import Federation, Progress
from fedward.selftest.pool import ExamplePool
from fedward.selftest.result import SelfTestResult
from fedward.selftest.training import Trainer, TrainFunction

_MIN_ROW_COUNT = 16  # for the guard, and for the clients
_MAX_ROUNDS, _MAX_SHARD_SIZE = 1000, 100_000
_CALIBRATION_TEST_SIZE = 64


def run_self_test(
    model: nn.Module,
    *,
    probes: Any = None,
    inputs: Any = None,
    labels: Any = None,
    train: TrainFunction | None = None,
    broadcast: State | None = None,
    rounds: int = 8,
    shard_size: int = 256,
    seed: int | None = None,
    progress: Progress | None = None,
    **guard_options: Any,
) -> SelfTestResult:
    """Train honest and poisoned replies from `model`, and measure which of them a guard rejects.

    It changes neither the model nor the global random state, prints nothing, and writes no file.

    Args:
        model: The current global model.
        probes: As for `Guard`. Without `inputs`, the clients get a quarter of them and the guard the others.
        inputs: The clients' inputs, in the form of the probes. With neither, they are synthesised from the model.
        labels: The training targets of `inputs`. By default, the model's predictions.
        train: `train(state, inputs, labels) -> reply`, your clients' local training. By default, SGD or Adam at a
            learning rate that is calibrated on the model.
        broadcast: What you pass to `Guard.broadcast`, such as a head or adapters. By default, `model.state_dict()`.
        rounds: The number of rounds with attackers. Each has 8 honest clients and 4 attackers.
        shard_size: The mean number of examples that a client trains on.
        seed: Seeds the simulation and its guard. The default is a fixed value.
        progress: Called as `progress(label, done, total)`.
        guard_options: Your other arguments of `Guard`. `log` and `history_directory` are ignored.
    """
    _validate_arguments(rounds, shard_size, guard_options, train=train, progress=progress)
    if labels is not None and inputs is None:
        raise FedwardError("labels belong to inputs; pass inputs= too")
    seed, progress = derive_seed("self-test", seed or 0), progress or (lambda label, done, total: None)
    runner = ModelRunner(model, guard_options.get("forward"), guard_options.get("task"))
    with plain_mode(runner.device), seed_global_rng(seed, device=runner.device):
        progress("Setup", 0, 2)
        shape, bounds = guard_options.get("input_shape"), guard_options.get("input_range")
        guard_inputs = Inputs.describe(probes, None, shape, bounds).to(runner.device)
        if (sample := guard_inputs.sample()) is None and inputs is None:
            raise FedwardError("the self-test must know the model's inputs: pass probes=, inputs= or input_shape=")
        state = model.state_dict() if broadcast is None else broadcast
        layout = Layout.from_state(runner.model, state)
        if sample is not None:
            runner.validate_outputs(sample, guard_inputs)
        guard_probes, source, data_description = _divide_inputs(runner, layout, guard_inputs, probes, inputs)
        # The replies are converted to whole states, and must not reach the caller's log or history.
        overrides = {"probes": guard_probes, "seed": seed, "reply_format": "state"}
        overrides |= {"log": None, "history_directory": None}
        guard = Guard(model, **guard_options | overrides)
        runner = runner.match_saved_task(guard.task, source)  # a defence that needs class logits affects the inference
        assert source.probes is not None
        client_inputs = runner.task.prepare_probes(source.probes)

        trainer = Trainer(runner, layout, train, guard_options.get("reply_format") == "delta")
        runner.fit_task(layout.to_internal(state), select_rows(client_inputs, slice(RECOMMENDED_PROBE_COUNT)))
        initial_model = trainer.build_model(state)
        pool = ExamplePool.build(runner, initial_model, replace(source, probes=client_inputs), labels)
        if not (backdoors := list_backdoors(pool)):
            raise FedwardError("the self-test needs floating-point inputs, token ids or category codes")
        advice = list(check_inputs(runner, initial_model, guard_inputs, pool))
        progress("Setup", 1, 2)
        rows, test_inputs = pool.sample_rows(shard_size), pool.select_inputs(pool.sample_rows(_CALIBRATION_TEST_SIZE))
        learning_rate = trainer.find_learning_rate(state, pool.select_inputs(rows), pool.targets[rows], test_inputs)
        progress("Setup", 2, 2)
        federation = Federation(guard, Clients(trainer, pool, shard_size, learning_rate), backdoors, seed, progress)
        federation.run_rounds(state, rounds)

    optimiser = f"{trainer.optimiser} at learning rate {learning_rate:.2g}"
    setup = {
        "defence": guard.defence,
        "task": runner.task.name,
        "data": data_description + (", labelled by the model" if labels is None else ", with their labels"),
        "training": optimiser if train is None else f"your function; for half of the attackers, {optimiser}",
    }
    return _build_result(federation, advice, setup)


def _validate_arguments(rounds: Any, shard_size: Any, guard_options: dict[str, Any], **functions: Any) -> None:
    limits = ("rounds", rounds, 1, _MAX_ROUNDS), ("shard_size", shard_size, _MIN_ROW_COUNT, _MAX_SHARD_SIZE)
    for name, value, low, high in limits:
        if not isinstance(value, Integral) or not low <= int(value) <= high:
            raise FedwardError(f"{name} must be an int from {low} to {high:,}, got {value!r}")
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise FedwardError(f"{name} must be a function, got {function!r}")
    known = [*inspect.signature(Guard).parameters, *inspect.signature(run_self_test).parameters]
    for name in guard_options.keys() - known:
        raise FedwardError(
            f"neither run_self_test nor Guard has the argument {name!r}; {format_suggestion(name, known)}"
        )
    if (reply_format := guard_options.get("reply_format", "state")) not in ("state", "delta"):
        raise FedwardError(f"reply_format must be 'state' or 'delta', got {reply_format!r}")


def _divide_inputs(
    runner: ModelRunner, layout: Layout, guard_inputs: Inputs, probes: Any, inputs: Any
) -> tuple[Any, Inputs, str]:
    """Return the guard's probes, the clients' inputs with their own range, and a description of those."""
    if inputs is not None:
        return probes, _describe_inputs(runner, inputs, guard_inputs), "your inputs"
    if guard_inputs.probes is None:
        round = Round(
            1, int(torch.randint(2**31, ())), runner, guard_inputs, layout, layout.to_internal(layout.template), {}, {}
        )
        return None, replace(guard_inputs, probes=get_probe_set(round).x.detach(), main=0), "synthetic inputs"
    row_count = count_rows(guard_inputs.probes)
    if row_count < 2 * _MIN_ROW_COUNT:
        return probes, _describe_inputs(runner, probes, guard_inputs), "augmented copies of the guard's probes"
    # A guard with half of its probes detects markedly less, so it keeps most of them.
    client_count = max(_MIN_ROW_COUNT, row_count // 4, row_count - 2 * RECOMMENDED_PROBE_COUNT)
    client_rows, guard_rows = torch.randperm(row_count).tensor_split([client_count])
    kept = select_rows(guard_inputs.probes, guard_rows)
    source = _describe_inputs(runner, select_rows(guard_inputs.probes, client_rows), guard_inputs)
    description = f"{client_count:,} of the {row_count:,} probes, which the guard did not get"
    return replace(probes, probes=kept) if isinstance(probes, Text) else kept, source, description


def _describe_inputs(runner: ModelRunner, inputs: Any, guard_inputs: Inputs) -> Inputs:
    """Validate the clients' `inputs`, and check that the model runs on them."""
    try:
        source = Inputs.describe(inputs, None, None, None).to(runner.device)
    except FedwardError as error:
        raise FedwardError(f"inputs= must have the form of probes: {error}") from error
    if source.shape and guard_inputs.shape not in (None, source.shape):
        raise FedwardError(
            f"inputs= must have the form of probes: each row is {source.shape}, expected {guard_inputs.shape}"
        )
    source = replace(source, words=source.words or guard_inputs.words)
    assert source.probes is not None
    if count_rows(source.probes) < _MIN_ROW_COUNT:
        raise FedwardError(f"the self-test needs at least {_MIN_ROW_COUNT} inputs, got {count_rows(source.probes)}")
    runner.validate_outputs(
        select_rows(source.probes, slice(3)), source if guard_inputs.probes is None else guard_inputs
    )
    return source


def _build_result(federation: Federation, advice: list[str], setup: dict[str, str]) -> SelfTestResult:
    verdicts = [(record.name, record.verdict) for record in federation.records if record.verdict]
    result = SelfTestResult(
        federation.summarise_replies(*federation.backdoors).rejected,
        federation.summarise_replies(*HONEST_TYPES).rejected,
        {name: federation.summarise_replies(name) for name in federation.backdoors},
        {name: federation.summarise_replies(name) for name in HONEST_TYPES},
        federation.guard_seconds / len(verdicts),
        (),
        setup,
    )
    honest_rejections = [verdict for name, verdict in verdicts if name in HONEST_TYPES and not verdict.accepted]
    return replace(result, advice=(*advice, *check_result(result, honest_rejections)))
