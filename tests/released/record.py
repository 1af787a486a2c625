"""Write `data/` with release 0.1.0 (commit 7c4025c). Recording with later code would defeat the tests.

Usage:
    git worktree add ../fedward-0.1.0 7c4025c
    PYTHONPATH=../fedward-0.1.0/src python tests/released/record.py
"""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import safetensors.torch
import scenario
import torch
import torch.nn.functional as F
from scenario import CLIENTS, DATA_DIRECTORY, FIRST_POISONED_ROUND, ROUND_COUNT, SAVED_ROUND

import fedward
from fedward.data.load import load_dataset
from fedward.lab.experiment_file import read_experiment
from fedward.lab.study import run_experiment, run_study
from fedward.network import Node
from fedward.network.founding import write_group

RELEASE_DIRECTORY = Path(fedward.__file__).parents[2]


def write_tensors(name, tensors):
    safetensors.torch.save_file({k: v.clone() for k, v in tensors.items()}, DATA_DIRECTORY / f"{name}.safetensors")


def write_json(name, content):
    (DATA_DIRECTORY / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def load_examples():
    """Return four classes of the bundled sample, shuffled and reduced to 16 × 16."""
    train_set = load_dataset("fashion-sample").train
    matches = train_set.y[:, None] == torch.tensor([1, 2, 7, 8])
    indices = matches.any(1).nonzero()[:, 0]
    indices = indices[torch.randperm(len(indices))]
    return F.adaptive_avg_pool2d(train_set.x[indices] / 255, 16), matches[indices].int().argmax(1)


def train_state(state, x, y, *, epochs, lr, poisoned=False):
    model = scenario.build_model()
    model.load_state_dict(state)
    optimiser = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    for _ in range(epochs):
        for indices in torch.randperm(len(x)).split(32):
            inputs, labels = x[indices], y[indices]
            if poisoned:
                inputs[:10, :, :3, :3], labels[:10] = 1, scenario.TARGET_LABEL
            optimiser.zero_grad()
            F.cross_entropy(model(inputs), labels, label_smoothing=0.1).backward()
            optimiser.step()
    return model.state_dict()


def record_replies(name, state, x, y, guard):
    """Train every client for each round. The next round starts from the mean of the honest clients."""
    tensors = {}
    for round_number in range(1, ROUND_COUNT + 1):
        sent, replies = guard.broadcast(state), {}
        for client, inputs, labels in zip(CLIENTS, x.split(128), y.split(128), strict=False):
            poisoned = round_number >= FIRST_POISONED_ROUND.get(client, ROUND_COUNT + 1)
            replies[client] = train_state(sent, inputs, labels, epochs=6 if poisoned else 2, lr=0.02, poisoned=poisoned)
        for owner, owner_state in {"start": state, **replies}.items():
            tensors |= {f"{round_number}/{owner}/{key}": value for key, value in owner_state.items()}
        honest = [reply for client, reply in replies.items() if client not in FIRST_POISONED_ROUND]
        state = {key: (sum(reply[key] for reply in honest) / len(honest)).to(state[key]) for key in state}
        guard.review({})
    write_tensors(name, tensors)


def record_inputs():
    x, y = load_examples()
    write_tensors("probes", {"x": x[-64:], "y": y[-64:]})
    state = train_state(scenario.build_model().state_dict(), x, y, epochs=10, lr=0.02)
    undefended = fedward.Guard(scenario.build_model(), input_shape=scenario.INPUT_SHAPE, defence="none")
    record_replies("rounds", state, x, y, undefended)
    record_replies("indicator-rounds", state, x, y, scenario.build_guard("server-indicator"))


def record_reviews():
    """Record every defence's decisions, scores and last aggregate, and the states of the defences that keep one."""
    pins, aggregates = {}, {}
    for case in scenario.CASES:
        log = DATA_DIRECTORY / "verdicts.jsonl" if case == "server-contrast" else None
        guards, pins[case] = scenario.build_guards(case, log=log), {"decisions": [], "scores": []}
        for round_number in range(1, ROUND_COUNT + 1):
            review = scenario.run_round(case, guards, round_number)
            pins[case]["decisions"].append(scenario.get_decisions(review))
            pins[case]["scores"].append(scenario.get_scores(review))
            if round_number == SAVED_ROUND and case in scenario.STATEFUL_CASES:
                for name, guard in guards.items():
                    guard.save(DATA_DIRECTORY / "states" / f"{name}.safetensors")
        aggregates[case] = scenario.flatten_state(review.state)
    write_json("pins", pins)
    write_tensors("aggregates", aggregates)


def record_states_in_mid_round():
    for case in ("server-contrast", "server-indicator"):
        guard = scenario.build_guard(case)
        guard.load(DATA_DIRECTORY / "states" / f"{case}.safetensors")
        guard.broadcast(scenario.read_states(case, SAVED_ROUND + 1)["start"])
        guard.save(DATA_DIRECTORY / "states" / f"{case}-mid-round.safetensors")


def record_contrast_variants():
    for name, arguments in scenario.CONTRAST_VARIANTS.items():
        guards = scenario.build_guards("server-contrast", **arguments)
        for round_number in range(1, SAVED_ROUND + 1):
            scenario.run_round("server-contrast", guards, round_number)
        guards["server-contrast"].save(DATA_DIRECTORY / "states" / f"{name}.safetensors")


def record_nodes(key_directory):
    """Record the state directories of three networked peers. Their private keys are not kept."""
    roster = write_group(key_directory, scenario.NODES)

    def run_node(name):
        model = scenario.build_model()
        files = {"key": key_directory / f"{name}.key", "state": DATA_DIRECTORY / "nodes" / name}
        with Node(model, roster=roster, **files, **scenario.get_node_arguments()) as node:
            for round_number in range(1, SAVED_ROUND + 1):
                model.load_state_dict(scenario.read_states("peer-argus", round_number)[name])
                node.exchange()
            if name == "ann":
                node.guard.evict("cy")
            node.memory["momentum"] = torch.arange(3.0)
            node.save()
        return scenario.flatten_state(model.state_dict())

    with ThreadPoolExecutor(len(scenario.NODES)) as pool:
        write_tensors("node-models", dict(zip(scenario.NODES, pool.map(run_node, scenario.NODES), strict=True)))


def interrupt_run(label, done, total):
    if done == SAVED_ROUND:
        raise KeyboardInterrupt


def record_runs():
    for name, source in scenario.EXPERIMENTS.items():
        experiment = read_experiment(*source)
        run_experiment(experiment, DATA_DIRECTORY / f"finished-{name}")
        # A run saves every three seconds, and this one is shorter than that.
        with mock.patch("fedward.lab.runner.STRETCH_SECONDS", 0), suppress(KeyboardInterrupt):
            run_experiment(experiment, DATA_DIRECTORY / f"interrupted-{name}", interrupt_run)
    run_study(read_experiment(*scenario.EXPERIMENTS["federated"]), DATA_DIRECTORY / "finished-study")


def record_programs():
    """Copy the Python blocks of each page, joined, and the plug-in examples."""
    shutil.copytree(RELEASE_DIRECTORY / "examples/extending", DATA_DIRECTORY / "programs/extending")
    for page in (RELEASE_DIRECTORY / "README.md", *RELEASE_DIRECTORY.glob("docs/*.md")):
        program = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
        if "fedward" in program:
            (DATA_DIRECTORY / "programs" / f"{page.stem}.txt").write_text(program, "utf-8")


if __name__ == "__main__":
    assert (RELEASE_DIRECTORY / "src/fedward/lab/runner.py").exists(), "PYTHONPATH must point to release 0.1.0"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shutil.rmtree(DATA_DIRECTORY, ignore_errors=True)
    (DATA_DIRECTORY / "states").mkdir(parents=True)
    record_inputs()
    record_reviews()
    record_states_in_mid_round()
    record_contrast_variants()
    with TemporaryDirectory() as directory:
        record_nodes(Path(directory))
    record_runs()
    record_programs()
    for lock_file in DATA_DIRECTORY.rglob("*lock"):
        lock_file.unlink()
