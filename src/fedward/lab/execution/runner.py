"""Runs a simulation in segments of a few seconds. Each segment is a pure function of the saved state."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import NamedTuple

from fedward.core.records import State
from fedward.core.serialization import pack_tree, unpack_tree
from fedward.lab.config.settings import Experiment
from fedward.lab.simulation.base import Simulation
from fedward.lab.simulation.decentralized import DecentralizedSimulation
from fedward.lab.simulation.federated import FederatedSimulation
from fedward.lab.simulation.trigger_images import encode_trigger_images
from fedward.results.summary import Record

SEGMENT_SECONDS = 3.0


class RunSegment(NamedTuple):
    records: list[Record]
    state: State  # the packed simulation state or, after the last round, the final model
    trigger_images: bytes | None = None  # set after the last round


def build_simulation(experiment: Experiment, start: State, executor: Executor | None = None) -> Simulation:
    simulation_type = FederatedSimulation if experiment.mode == "federated" else DecentralizedSimulation
    return simulation_type(experiment, start, executor)


def iterate_segments(
    experiment: Experiment, start: State, saved: State | None, seconds: float, executor: Executor | None
) -> Iterator[RunSegment]:
    """Run from the checkpoint `start`, or resume from the `saved` state, and yield a segment about every `seconds`."""
    start_time = time.perf_counter()
    simulation = build_simulation(experiment, start, executor)
    if saved is not None:
        simulation.load_state_dict(unpack_tree(saved, simulation.context.device))
        # Restoring a large run is slow, so its segments are longer.
        seconds = max(seconds, min(10 * SEGMENT_SECONDS, 20 * (time.perf_counter() - start_time)))
    pending: list[Callable[[], Record]] = []
    start_time = time.perf_counter()
    while simulation.round < experiment.rounds:
        if not pending or time.perf_counter() - start_time <= seconds:
            pending.append(simulation.start_round())
            continue
        completed, state, start_time = pending, pack_tree(simulation.state_dict()), time.perf_counter()
        # The next round keeps the other workers busy while one evaluates the previous round.
        pending = [] if executor is None else [simulation.start_round()]
        yield RunSegment([get_record() for get_record in completed], state)
    records = [get_record() for get_record in pending]
    images = encode_trigger_images(simulation.context, simulation.recovered_triggers, simulation.attack_memories)
    yield RunSegment(records, simulation.get_final_model(), images)


def run_segment(experiment: Experiment, start: State, saved: State | None, seconds: float) -> RunSegment:
    return next(iterate_segments(experiment, start, saved, seconds, None))
