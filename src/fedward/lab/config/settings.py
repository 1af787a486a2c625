"""An experiment's settings. This module imports no torch, so an invalid setting is rejected quickly.

The name of a study's default directory depends on the order of the fields.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.options import Options
from fedward.core.registry import Entry, Registry
from fedward.data import DATASETS
from fedward.defences import DEFAULT_DEFENCE, DEFAULT_PEER_DEFENCE, DEFENCES, PEER_DEFENCES
from fedward.lab.attacks import ATTACKS
from fedward.lab.models import MODELS
from fedward.lab.triggers import TRIGGERS

MAX_CLIENTS = 100_000
MAX_NODES = 4096
MAX_ROUNDS = 1_000_000

_ORACLE = {"oracle": Entry("fedward.lab.simulation.oracle:Oracle", "for experiments only: drops exactly the attackers")}
LAB_DEFENCES = {
    "federated": Registry(DEFENCES.kind, {**DEFENCES.entries, **_ORACLE}),
    "peers": Registry(PEER_DEFENCES.kind, {**PEER_DEFENCES.entries, **_ORACLE}),
}

Count = Annotated[int, Field(gt=0, le=10_000_000)]
CountOrZero = Annotated[int, Field(ge=0, le=10_000_000)]
Rate = Annotated[float, Field(gt=0, le=1000)]
Share = Annotated[float, Field(ge=0, le=1)]
_ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Optimiser = Annotated[Literal["sgd", "adam"], _ANY_CASE]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda names: names.split(",") if isinstance(names, str) else names)]
Phrases = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def _parse_alpha(value: Any) -> float | str:
    if isinstance(value, str) and value.lower() in ("iid", "writers"):
        return value.lower()
    if isinstance(value, str) and value.replace(".", "", 1).isdecimal():
        value = float(value)
    if isinstance(value, int | float) and not isinstance(value, bool) and value > 0:
        return "iid" if math.isinf(value) else float(value)
    raise FedwardError(f"give a number above 0, 'iid' or 'writers'; got {value!r}")


class PluginSection(Options):
    """A section whose other keys are the settings of the plug-in that it names."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Data(Options):
    name: Annotated[str, AfterValidator(DATASETS.check)] = "fashion-sample"
    path: Path | None = None
    alpha: Annotated[float | Literal["iid", "writers"], BeforeValidator(_parse_alpha)] = 0.5  # Dirichlet's, or a split
    even_sizes: bool = False  # Argus's Dirichlet split: a client's shard is capped near the mean size
    classes: tuple[CountOrZero, ...] | None = Field(default=None, min_length=2)  # keep these, numbered from 0
    new_class: CountOrZero | None = None  # excluded from pretraining, and then held by one client
    train_size: Count | None = None
    test_size: Count | None = None
    crop: int = Field(default=0, ge=0, le=256)  # the padding of a random crop
    flip: bool = False
    jitter: Share = 0  # of brightness, contrast and saturation
    # For texts and tables.
    label: str | None = None  # the column of labels
    columns: Names | None = None  # the columns of inputs
    decimal: Literal[".", ","] | None = None  # where a table's numbers do not show it
    length: int = Field(default=32, ge=4, le=4096)  # of a text, in tokens, or of a series' window
    output_length: int = Field(default=6, ge=1, le=4096)  # of an answer, in tokens, or of a forecast


class Model(PluginSection):
    name: Annotated[str, AfterValidator(MODELS.check)] = "cnn"


class Clients(Options):
    count: int = Field(default=100, ge=2, le=MAX_CLIENTS)
    per_round: int | None = Field(default=None, gt=0, le=MAX_CLIENTS)  # by default, all
    twins: int = Field(default=0, ge=0, le=MAX_CLIENTS)  # honest, with an attacker's data and training settings
    min_size: int = Field(default=2, ge=2)  # BatchNorm cannot train on one example
    server_rate: Rate = 1.0
    # For a language model.
    phrases: Phrases = ()  # each starts some answers of one honest client
    phrase_share: Share = 0.25  # the fraction of that client's answers
    upper_case: int = Field(default=0, ge=0, le=MAX_CLIENTS)  # the number of honest clients that write in upper case


class Training(Options):
    """A client's local training in one round."""

    epochs: int = Field(default=2, gt=0, le=10_000)
    steps: Count | None = None  # instead of epochs
    batch_size: int = Field(default=64, ge=2, le=65_536)
    optimiser: Optimiser = "sgd"
    lr: Rate = 0.05
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: float = Field(default=5e-4, ge=0)
    milestones: tuple[Count, ...] = ()  # the epochs after which `lr` is multiplied by `decay`
    decay: Share = 0.3
    schedule: Annotated[Literal["constant", "linear", "cosine"], _ANY_CASE] = "constant"  # over rounds
    schedule_rounds: Count | None = None  # by default, all rounds, the checkpoint's included
    min_lr: float = Field(default=0, ge=0)
    precision: Annotated[Literal["float32", "bfloat16"], _ANY_CASE] = "float32"  # of the forward and backward passes

    def get_learning_rate(self, round: int, rounds: int) -> float:
        """Return the learning rate of round `round`, counted from 1."""
        progress = min(1, (round - 1) / (self.schedule_rounds or rounds))
        if self.schedule == "cosine":
            return self.min_lr + (self.lr - self.min_lr) * (1 + math.cos(math.pi * progress)) / 2
        return max(self.min_lr, self.lr * (1 - progress)) if self.schedule == "linear" else self.lr


class Pretrain(Options):
    """The clean checkpoint: central epochs first, then federated rounds with no attack or defence."""

    epochs: int = Field(default=0, ge=0, le=10_000)
    optimiser: Optimiser = "sgd"
    lr: Rate = 0.05
    rounds: int = Field(default=0, ge=0, le=MAX_ROUNDS)


class Attack(PluginSection):
    joins: PositiveInt | None = None  # the first round in which it participates, honestly until `start`
    burst: PositiveInt = 1  # the number of consecutive poisoned rounds
    pause: NonNegativeInt = 0  # the number of honest rounds between bursts
    new_ids: bool = False  # use a new Sybil identity for each reply
    placement: Literal["apart", "together", "around"] = "apart"  # among peers
    name: Annotated[str, AfterValidator(ATTACKS.check)] = "vanilla"
    trigger: Annotated[str, AfterValidator(TRIGGERS.check)] = "pixel"
    target: CountOrZero = 2
    output: int | float | str | None = None  # the forced answer or forecast, or the class that replaces `target`
    count: int = Field(default=1, ge=0, le=MAX_CLIENTS)
    start: Count = 1  # the first and last poisoned round
    stop: Count | None = None
    share: Share = 7 / 64  # the poison rate: the fraction of each batch that is poisoned
    examples: int | None = Field(default=None, ge=2)  # drawn from all the data; by default, its own shard
    # These override `training` for an attacker.
    lr: Rate | None = None
    epochs: int | None = Field(default=None, gt=0, le=10_000)
    milestones: tuple[Count, ...] | None = None
    # Among peers.
    mixes: bool = False
    lies: bool = True  # clears other attackers and accuses the honest
    equivocates: bool = False  # sends each neighbour a different model

    @property
    def attackers(self) -> int:
        return 0 if self.name == "none" else self.count

    def is_on(self, round: int) -> bool:
        is_in_burst = (round - self.start) % (self.burst + self.pause) < self.burst
        return self.start <= round <= (self.stop or round) and is_in_burst

    def is_present(self, round: int) -> bool:
        return (self.joins or self.start) <= round <= (self.stop or round)


class Defence(PluginSection):
    name: str | None = None  # by default, the guard's own default
    probes: int | None = Field(default=None, ge=0, le=100_000)  # by default 128 for a server and 200 for a node


class Graph(Options):
    kind: Annotated[Literal["regular", "ring", "complete", "erdos-renyi", "small-world"], _ANY_CASE] = "regular"
    path: Path | None = None  # an edge list, instead of `kind`
    degree: int = Field(default=3, gt=0, le=MAX_NODES)
    probability: Share = 0.2  # of an edge (Erdős–Rényi) or of rewiring one (small-world)
    absence: float = Field(default=0, ge=0, lt=1)  # the fraction of rounds in which a node is offline
    absence_rounds: Count = 5  # the length of an offline period
    loss: float = Field(default=0, ge=0, lt=1)  # the fraction of messages that are lost


class Experiment(Options):
    mode: Annotated[Literal["federated", "peers"], _ANY_CASE] = "federated"
    seed: int = Field(default=0, ge=0, lt=2**63)
    rounds: int = Field(default=20, gt=0, le=MAX_ROUNDS)
    evaluate_every: Count = 1  # the last five rounds are always evaluated
    workers: int | None = Field(default=None, gt=0, le=1024)  # by default, one for each core
    device: str = "auto"
    data: Data = Data()
    model: Model = Model()
    clients: Clients = Clients()
    training: Training = Training()
    pretrain: Pretrain = Pretrain()
    attack: Attack = Attack()
    trigger: dict[str, Any] = Field(default_factory=dict)  # the settings of `attack.trigger`
    defence: Defence = Defence()
    defences: dict[str, dict[str, Any]] = Field(default_factory=dict)  # settings for each defence, if it is used
    graph: Graph = Graph()

    @property
    def defence_names(self) -> list[str]:
        """The defences in use: one, or a chain that was written as `a+b`."""
        default = DEFAULT_DEFENCE if self.mode == "federated" else DEFAULT_PEER_DEFENCE
        return [LAB_DEFENCES[self.mode].check(name.strip()) for name in (self.defence.name or default).split("+")]

    @property
    def defence_name(self) -> str:
        return "+".join(self.defence_names)

    @property
    def per_round(self) -> int:
        return self.clients.count if self.mode == "peers" else self.clients.per_round or self.clients.count

    @property
    def probes(self) -> int:
        return self.default_probes if self.defence.probes is None else self.defence.probes

    @property
    def default_probes(self) -> int:
        return 128 if self.mode == "federated" else 200

    def with_overrides(self, changes: dict[str, Any]) -> "Experiment":
        """Return a copy with other values, each named by its dotted key."""
        return Experiment(**with_changes(self.model_dump(exclude_defaults=True), changes))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        clients, attack = self.clients, self.attack
        self.defence_names  # noqa: B018  (raises on an unknown name)
        known = {*LAB_DEFENCES["federated"].entries, *LAB_DEFENCES["peers"].entries}
        for name in self.defences:
            if name not in known and ":" not in name:
                raise FedwardError(f"defences.{name} is not a defence; {format_suggestion(name, known)}")
        if self.per_round > clients.count:
            raise FedwardError(f"clients.per_round is {self.per_round}, but clients.count is only {clients.count}")
        if attack.attackers + clients.twins > self.per_round or attack.attackers >= clients.count:
            raise FedwardError(
                f"{attack.attackers} attackers and {clients.twins} twins do not fit among {self.per_round} clients "
                "a round with an honest one left; lower attack.count or clients.twins"
            )
        if len(clients.phrases) + clients.upper_case > clients.count - attack.attackers:
            raise FedwardError("clients.phrases and clients.upper_case need more honest clients than there are")
        if attack.stop is not None and attack.stop < attack.start:
            raise FedwardError(f"attack.stop ({attack.stop}) comes before attack.start ({attack.start})")
        if attack.joins is not None and attack.joins > attack.start:
            raise FedwardError(f"attack.joins ({attack.joins}) comes after attack.start ({attack.start})")
        if attack.burst > 1 and not attack.pause:
            raise FedwardError("attack.burst needs an attack.pause: the number of honest rounds between bursts")
        if self.mode == "peers" and (attack.new_ids or attack.joins):
            raise FedwardError("attack.new_ids and attack.joins need mode = 'federated': a graph's nodes are fixed")
        if self.mode == "federated" and attack.placement != "apart":
            raise FedwardError("attack.placement needs mode = 'peers'")
        if self.mode == "peers" and clients.count > MAX_NODES:
            raise FedwardError(f"clients.count is {clients.count:,}, over the limit of {MAX_NODES:,} nodes")
        if self.mode == "peers" and (self.pretrain.rounds or clients.per_round or clients.server_rate != 1):
            raise FedwardError("pretrain.rounds, clients.per_round and clients.server_rate need mode = 'federated'")
        if self.mode == "federated" and (self.graph != Graph() or attack.mixes or attack.equivocates):
            raise FedwardError("[graph], attack.mixes and attack.equivocates need mode = 'peers'")
        return self


def with_changes(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return nested `settings` with the dotted keys of `changes` set. None resets a key to its default."""
    result = dict(settings)
    for key, value in changes.items():
        # The dots in a user's `package.module:Object` are part of one name.
        dot = key.find(".", 0 if key.startswith("defences.") else key.find(":") + 1)
        head, rest = (key, "") if dot < 0 else (key[:dot], key[dot + 1 :])
        if dot >= 0:
            if not isinstance(section := result.get(head, {}), dict):
                raise FedwardError(f"cannot set {key!r}: {head!r} is a value, not a section")
            result[head] = with_changes(section, {rest: value})
        elif value is None:
            result.pop(head, None)
        else:
            result[head] = value
    return result
