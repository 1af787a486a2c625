"""Finds what to change in a guard's configuration."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedward.core.batches import count_rows
from fedward.core.records import Verdict
from fedward.defences import DEFAULT_DEFENCE
from fedward.defences.contrast.probes.synthesis import find_batch_norms
from fedward.inference.inputs import Inputs
from fedward.inference.runner import ModelReplica, ModelRunner
from fedward.selftest.pool import BATCH_SIZE, ExamplePool
from fedward.selftest.result import MAX_FALSE_POSITIVE_RATE, MIN_DETECTION_RATE, MIN_WORKING_COUNT, SelfTestResult
from fedward.tasks.causal_lm import CausalLanguageModel
from fedward.tasks.classification import to_class_logits

RECOMMENDED_PROBE_COUNT, _RECOMMENDED_PROMPT_COUNT = 128, 32
_MIN_PROBES_PER_CLASS = 4  # with fewer, chance leaves some classes out
_MAX_LISTED_CLASSES = 10
_MAX_SCALE_RATIO = 3.0
_MIN_LOGIT_STD, _MAX_LOGIT_STD = 0.5, 50


def check_inputs(runner: ModelRunner, model: ModelReplica, inputs: Inputs, pool: ExamplePool) -> Iterator[str]:
    """Yield advice on the guard's `inputs`, and on the model."""
    yield from _check_range(inputs, pool)
    if ratio := _find_scale_mismatch(model, pool):
        yield (
            f"The inputs vary {ratio:.2g} times as much as those that the model's first BatchNorm layer was trained "
            "on. Normalise the probes as the clients do, or correct input_range=."
        )
    elif runner.task.has_class_logits:
        std = float(model.predict(pool.select_inputs(pool.sample_rows(BATCH_SIZE))).std(0).mean())
        if std > _MAX_LOGIT_STD:
            yield (
                f"The logits have a standard deviation of {std:.0f}, which suggests a wrong input range. "
                "Normalise the probes as the clients do, or correct input_range=."
            )
    if inputs.probes is None:
        yield f"The guard has no probes. Pass probes= with {RECOMMENDED_PROBE_COUNT} real inputs."
        return
    expected = _RECOMMENDED_PROMPT_COUNT if runner.task.name == CausalLanguageModel.name else RECOMMENDED_PROBE_COUNT
    if (count := count_rows(inputs.probes)) < expected:
        yield f"There are only {count} probes. Pass more probes: about {expected}, covering all of the clients' data."
    if not runner.task.has_class_logits:
        return
    logits = to_class_logits(model.predict(inputs.probes))
    missing = sorted(set(range(runner.classes)) - set(logits.argmax(1).tolist()))
    if logits.std(0).max() < _MIN_LOGIT_STD:
        yield (
            "The model's logits hardly vary over the probes: it is untrained, or the probes have the wrong range. "
            "Detection is weaker on an untrained model, so repeat the self-test after some rounds."
        )
    elif missing and count >= _MIN_PROBES_PER_CLASS * runner.classes:
        listed = ", ".join(map(str, missing[:_MAX_LISTED_CLASSES])) + ", …" * (len(missing) > _MAX_LISTED_CLASSES)
        yield (
            f"The probes are missing a class: the model predicts none of them as {listed}. A backdoor for such a "
            "label resembles a new class. Add probes of every class, and check that they have the model's input range."
        )


def check_result(result: SelfTestResult, honest_rejections: Sequence[Verdict]) -> Iterator[str]:
    """Yield advice on the rates of `result`."""
    if len(honest_rejections) > MAX_FALSE_POSITIVE_RATE * result.false_positive_rate.total:
        detector = Counter(verdict.detector for verdict in honest_rejections).most_common(1)[0][0]
        reason = next(verdict.reason for verdict in honest_rejections if verdict.detector == detector)
        yield f"Too many honest replies were rejected, so do not enforce this guard yet. A typical reason: {reason}."
    if result.detection_rate.total < MIN_WORKING_COUNT:
        yield (
            "Too few backdoors worked. Use a trained model, pass real examples as inputs= and labels=, or raise "
            "rounds= or shard_size=. Check that the broadcast holds the parameters that clients train."
        )
    rates = {name: group.rejected for name, group in result.backdoors.items()}
    missed = [name for name, rate in rates.items() if rate.count < MIN_DETECTION_RATE * rate.total]
    if missed and DEFAULT_DEFENCE not in result.setup["defence"].split("+"):
        yield (
            f"{result.setup['defence']!r} accepted most backdoors of these kinds: {', '.join(missed)}. "
            f"Only rejections count here, not clipping or robust averaging. Try defence={DEFAULT_DEFENCE!r}."
        )
    elif missed:
        yield (
            f"Most backdoors of these kinds passed on their first reply: {', '.join(missed)}. Give the guard a "
            "history_directory, so that the trace and repair commands can remove one that gets in."
        )


def _check_range(inputs: Inputs, pool: ExamplePool) -> Iterator[str]:
    """Compare the guard's input range with that of the data."""
    if inputs.shape is None or "dense" not in pool.inputs.input_types:
        return
    low, high = float(inputs.low.min()), float(inputs.high.max())
    data_low, data_high = float(pool.inputs.x.min()), float(pool.inputs.x.max())
    overlap = min(high, data_high) - max(low, data_low)
    if _MAX_SCALE_RATIO * overlap < max(high - low, data_high - data_low):
        yield (
            f"The guard's input range is {low:.3g} to {high:.3g}, but the data lies between {data_low:.3g} and "
            f"{data_high:.3g}. Correct input_range=, or scale the probes as the model takes them."
        )


def _find_scale_mismatch(model: ModelReplica, pool: ExamplePool) -> float | None:
    """Return the ratio of the first BatchNorm layer's input std to its running one, if that is far from 1."""
    layer = next(find_batch_norms(model), None)
    if layer is None or layer.running_mean is None or not layer.running_mean.any():
        return None
    received: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, args: received.append(args[0])):
        model.predict(pool.select_inputs(pool.sample_rows(BATCH_SIZE)))
    if not received:
        return None
    variance = received[0].var((0, *range(2, received[0].ndim)))
    ratio = float(torch.sqrt((variance + 1e-8) / (layer.get_buffer("running_var") + 1e-8)).median())
    return None if 1 / _MAX_SCALE_RATIO < ratio < _MAX_SCALE_RATIO else ratio
