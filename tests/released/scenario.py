"""The model, guards and rounds behind the recorded data. It uses only the public API, so it runs on release 0.1.0."""

import json
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import fedward
import fedward.defences

DATA_DIRECTORY = Path(__file__).parent / "data"
INPUT_SHAPE = (1, 16, 16)
TARGET_LABEL = 2
ROUND_COUNT = 4
SAVED_ROUND = 3  # the stored guard states were saved after this round
CLIENTS = ("ann", "bob", "cy", "dee", "eve", "mallory", "trudy")
FIRST_POISONED_ROUND = {"mallory": 1, "trudy": 2}
REVIEWERS = ("ann", "bob")  # the peers that run a PeerGuard
PEER_GRAPH = {
    **dict.fromkeys(REVIEWERS, ("cy", "dee", "mallory")),
    **dict.fromkeys(("cy", "dee", "mallory"), REVIEWERS),
}

SERVER_DEFENCES = (
    "alignins",
    "contrast",
    "deepsight",
    "flame",
    "foolsgold",
    "indicator",
    "mars",
    "median",
    "multi-krum",
    "none",
    "norm-clip",
    "rflbat",
    "trimmed-mean",
)
PEER_DEFENCES = ("argus", "argus-local", "badfl", "contrast", "multi-krum", "none", "p2pcd")
CASES = [*(f"server-{name}" for name in SERVER_DEFENCES), *(f"peer-{name}" for name in PEER_DEFENCES)]
STATEFUL_CASES = (
    "server-contrast",
    "server-foolsgold",
    "server-indicator",
    "peer-argus",
    "peer-argus-local",
    "peer-badfl",
    "peer-contrast",
)
CONTRAST_VARIANTS = {
    "data-free": {"probes": None, "input_shape": INPUT_SHAPE, "input_range": (0, 1)},
    "pending-eviction": {"eviction": "approve"},
}
NODES = ("ann", "bob", "cy")  # the members of the networked group

# The other defences run with their defaults.
_SETTINGS = {
    "argus": ("Argus", {"similarity": 0.02}),
    "deepsight": ("DeepSight", {"samples": 64, "seeds": 2, "min_cluster_size": 2}),
    "indicator": (
        "Indicator",
        {"ood_size": 32, "threshold": 0.8, "penalty": 0.1, "passes": 3, "lr": 0.02, "batch_size": 16},
    ),
    "norm-clip": ("NormClip", {"bound": "median"}),
}
if "damping" in fedward.defences.Indicator.model_fields:  # the changelog's upgrade step
    _SETTINGS["indicator"][1]["damping"] = False

_SMALL_EXPERIMENT = [
    *("device=cpu", "rounds=4", "model.name=cnn", "model.width=2", "data.train_size=600", "data.test_size=100"),
    *("clients.count=4", "pretrain.epochs=4", "defence.probes=32"),
]
EXPERIMENTS = {
    "federated": ("tiny", [*_SMALL_EXPERIMENT, "clients.per_round=3", "defence.name=contrast"]),
    "peers": ("tiny-peers", [*_SMALL_EXPERIMENT, "defence.name=multi-krum"]),
}


def build_model():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(4),
        nn.Flatten(),
        nn.Linear(64, 12),
        nn.ReLU(),
        nn.Linear(12, 4),
    )


def read_tensors(name, prefix=""):
    """Return the tensors of `data/{name}.safetensors` whose keys start with `prefix`, without that prefix."""
    tensors = safetensors.torch.load((DATA_DIRECTORY / f"{name}.safetensors").read_bytes())
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def read_pins():
    return json.loads((DATA_DIRECTORY / "pins.json").read_bytes())


def read_states(case, round_number):
    """Return a round's global state, under "start", and each client's reply."""
    # Indicator changes the broadcast, so its replies were trained from another state.
    tensors = read_tensors("indicator-rounds" if case == "server-indicator" else "rounds", f"{round_number}/")
    keys = [key.removeprefix("start/") for key in sorted(tensors) if key.startswith("start/")]
    return {name: {key: tensors[f"{name}/{key}"] for key in keys} for name in ("start", *CLIENTS)}


def build_guard(case, node=REVIEWERS[0], **arguments):
    mode, name = case.split("-", 1)
    model, probes = build_model(), read_tensors("probes")
    model.load_state_dict(read_states("server-none", 1)["start"])
    defence = getattr(fedward.defences, _SETTINGS[name][0])(**_SETTINGS[name][1]) if name in _SETTINGS else name
    arguments = {"probes": probes["x"], "defence": defence, "seed": REVIEWERS.index(node)} | arguments
    if mode == "server":
        return fedward.Guard(model, **arguments)
    return fedward.PeerGuard(model, node=node, neighbours=PEER_GRAPH, labels=probes["y"], **arguments)


def build_guards(case, **arguments):
    """Return the server's guard, or each reviewer's, by the name of its state file."""
    if case.startswith("server"):
        return {case: build_guard(case, **arguments)}
    return {f"{case}-{node}": build_guard(case, node, **arguments) for node in REVIEWERS}


def load_guards(case):
    """Return `build_guards(case)` with the states that the release saved after `SAVED_ROUND`."""
    guards = build_guards(case)
    for name, guard in guards.items():
        guard.load(DATA_DIRECTORY / "states" / f"{name}.safetensors")
    return guards


def get_node_arguments():
    probes = read_tensors("probes")
    return {"probes": probes["x"], "labels": probes["y"], "defence": "argus", "seed": 0}


def review_replies(guard, states):
    weights = {client: 100 + 10 * index for index, client in enumerate(CLIENTS)}
    return guard.review({client: states[client] for client in CLIENTS}, weights=weights)


def run_round(case, guards, round_number):
    """Run one round on the stored replies, and return the review of the first guard."""
    states = read_states(case, round_number)
    if case.startswith("server"):
        guards[case].broadcast(states["start"])
        return review_replies(guards[case], states)
    peers = dict(zip(REVIEWERS, guards.values(), strict=True))
    questions = []
    for node, guard in peers.items():
        questions += guard.inspect(guard.broadcast(states[node]), {name: states[name] for name in PEER_GRAPH[node]})
    answers = [a for node, guard in peers.items() for a in guard.answer([q for q in questions if q.witness == node])]
    reviews = [guard.review([a for a in answers if a.asker == node]) for node, guard in peers.items()]
    return reviews[0]


def get_decisions(review):
    return {
        "round": review.round,
        "rejected": review.rejected,
        "evict": [client for client, verdict in review.verdicts.items() if verdict.evict],
        "targets": {client: review.verdicts[client].target for client in review.rejected},
    }


def get_scores(review):
    return {
        f"{client} {field}": getattr(verdict, field)
        for client, verdict in review.verdicts.items()
        for field in ("score", "threshold")
    }


def flatten_state(state):
    return torch.cat([state[key].flatten().float() for key in sorted(state)])
