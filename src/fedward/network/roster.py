"""The roster: a group's members, their addresses, and the graph along which they exchange models."""

import hashlib
import ipaddress
import json
import re
import tomllib
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import networkx as nx
from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.files import read_text
from fedward.core.options import Options
from fedward.network.keys import Certificate

ROSTER_FORMAT = 1
DEFAULT_DEADLINE = 120.0
MAX_MEMBERS = 4096
MAX_NEIGHBOURS = 255
_MAX_FILE_BYTES = 2**24
_KEY_ALIASES = {"members": "member", "neighbors": "neighbours"}


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: Any, default_port: int = 0) -> Self:
        match = re.fullmatch(r"(?:([a-z0-9_.-]{1,253})|\[([0-9a-f:.]+)\])(?::([0-9]{1,5}))?", str(text).strip().lower())
        if not match or not 0 < (port := int(match[3] or default_port)) < 2**16:
            raise FedwardError(f"expected an address like 10.0.0.5:7400, [::1]:7400 or host:7400; got {text!r:.80}")
        return cls(match[1] or match[2], port)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_name(name: Any) -> str:
    """Return a member or group name in lower case. A valid name is safe in a URL, a file name and a terminal."""
    text = str(name).strip().lower() if type(name) in (str, int) else ""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,63}", text):
        raise FedwardError(f"a name is a letter or digit, then up to 63 of a-z, 0-9 and ._- ; got {name!r:.80}")
    return text


Name = Annotated[str, BeforeValidator(parse_name)]


class Member(Options):
    """One `[[member]]` table of a roster."""

    name: Name
    address: Annotated[Address, PlainValidator(lambda text: Address.parse(text))]
    neighbours: tuple[Name, ...] = ()
    certificate: Annotated[Certificate, PlainValidator(Certificate.parse)]

    @model_validator(mode="after")
    def _validate_name(self) -> Self:
        if self.certificate.name != self.name:
            raise FedwardError(f"this is the certificate of {self.certificate.name!r}, not of {self.name!r}")
        if self.name in self.neighbours:
            raise FedwardError(f"{self.name!r} is listed as its own neighbour")
        return self

    def to_toml(self) -> str:
        return "[[member]]\n" + _format_toml(**dict(self) | {"address": str(self.address)})


class Roster(Options):
    """The contents of a roster file."""

    format: int = Field(default=ROSTER_FORMAT, ge=1)
    group: Name  # signatures are valid only within this group
    deadline: float = Field(default=DEFAULT_DEADLINE, gt=0, le=7 * 86_400)
    member: tuple[Member, ...]

    @cached_property
    def members(self) -> dict[str, Member]:
        return {member.name: member for member in self.member}

    @cached_property
    def graph(self) -> nx.Graph:
        """The undirected graph of neighbours. It is complete if no member lists any."""
        links = {member.name: member.neighbours for member in self.member}
        if any(links.values()):
            return nx.Graph(links)
        if len(links) > MAX_NEIGHBOURS + 1:
            raise FedwardError(f"a member can have up to {MAX_NEIGHBOURS} neighbours; list each one's `neighbours`")
        return nx.complete_graph(links)

    def get_contacts(self, name: str) -> list[str]:
        """Return the members within two hops of `name`: its neighbours, and their neighbours as witnesses."""
        return sorted(nx.single_source_shortest_path_length(self.graph, name, 2).keys() - {name})

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for equivalent rosters, whatever their formatting."""
        entries = sorted((m.name, m.address, str(m.certificate), sorted(self.graph[m.name])) for m in self.member)
        return hashlib.sha256(json.dumps([self.group, self.deadline, entries]).encode()).hexdigest()[:32]

    def to_toml(self) -> str:
        header = _format_toml(format=self.format, group=self.group, deadline=self.deadline)
        return "\n".join([header, *map(Member.to_toml, self.member)])

    @model_validator(mode="after")
    def _validate_members(self) -> Self:
        if len(self.member) < 2:
            raise FedwardError(f"a group needs two or more [[member]] entries, got {len(self.member)}")
        owners: dict[tuple[str, Any], Member] = {}
        for member in self.member:
            for item in (("name", member.name), ("address", member.address), ("key", member.certificate.public_key)):
                if other := owners.get(item):
                    raise FedwardError(f"two members, {other.name!r} and {member.name!r}, have the same {item[0]}")
                owners[item] = member
        for name, degree in self.graph.degree:
            if name not in self.members:
                raise FedwardError(f"the neighbour {name!r} is not a member; {format_suggestion(name, self.members)}")
            if degree > MAX_NEIGHBOURS:
                raise FedwardError(f"{name!r} has {degree} neighbours, over the limit of {MAX_NEIGHBOURS}")
        if not nx.is_connected(self.graph):
            component = sorted(min(nx.connected_components(self.graph), key=len))
            raise FedwardError(f"{component!r:.80} are disconnected from the other members; add to their `neighbours`")
        return self


def read_roster(path: str | Path) -> Roster:
    settings = read_roster_settings(path)
    try:
        return Roster(**settings)
    except FedwardError as error:
        raise FedwardError(f"{path}: {error}") from None


def read_roster_settings(path: str | Path) -> dict[str, Any]:
    """Read a whole or partial roster. The result's "member" is a tuple of validated `Member` objects."""
    text = read_text(Path(path).expanduser(), _MAX_FILE_BYTES)
    if "PRIVATE KEY-----" in text:
        raise FedwardError(f"{path} holds a private key, which must stay with its owner; use the .toml file")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise FedwardError(f"{path} is not valid TOML: {error}") from None
    settings = _normalise_keys(table, path)
    if isinstance(version := settings.get("format"), int) and version > ROSTER_FORMAT:
        raise FedwardError(f"{path} has format {version}, from a later version of Fedward; upgrade to read it")
    entries = settings.get("member")
    if not (entries and isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise FedwardError(f"{path} lists no members; start each one's entry with [[member]]")
    if len(entries) > MAX_MEMBERS:
        raise FedwardError(f"{path} has {len(entries):,} members, over the limit of {MAX_MEMBERS:,}")
    members = []
    for number, entry in enumerate((_normalise_keys(entry, path) for entry in entries), 1):
        try:
            members.append(Member(**entry))
        except FedwardError as error:
            raise FedwardError(f"{path}, member {number} ({entry.get('name')!r:.70}): {error}") from None
    return {**settings, "member": tuple(members)}


def _normalise_keys(table: dict[str, Any], path: str | Path) -> dict[str, Any]:
    normalised: dict[str, Any] = {}
    for raw_key, value in table.items():
        if (key := _KEY_ALIASES.get(raw_key.strip().lower(), raw_key.strip().lower())) in normalised:
            raise FedwardError(f"{path} spells the key {key!r} in two ways; use one")
        normalised[key] = value
    return normalised


def _format_toml(**values: Any) -> str:
    # The values are numbers, ASCII strings and lists of strings, whose JSON is also valid TOML.
    return "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in values.items() if value)
