"""Provisions a group's keys and roster. No function overwrites a file, and one that fails leaves no new file."""

import os
import secrets
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import networkx as nx

from fedward.core.errors import FedwardError, format_suggestion
from fedward.network.keys import generate_key
from fedward.network.roster import DEFAULT_DEADLINE, MAX_MEMBERS, MAX_NEIGHBOURS, Address, Member, Roster, parse_name

_DEFAULT_DEGREE = 3


def write_member(output_directory: Path, name: str, address: str) -> Member:
    """Write one member's private NAME.key, and NAME.toml, its public roster entry."""
    key, member = _generate_member(name, address)
    _create_files(output_directory, {f"{member.name}.key": key, f"{member.name}.toml": member.to_toml().encode()})
    return member


def write_roster(path: Path, members: Sequence[Member], **settings: Any) -> Roster:
    """Merge members' entries into a roster file. `settings` are the keyword arguments of `write_group`."""
    roster = _build_roster(members, **settings)
    _create_files(path.parent, {path.name: roster.to_toml().encode()})
    return roster


def write_group(
    output_directory: str | Path, members: Sequence[str] | Mapping[str, str | None], **settings: Any
) -> Roster:
    """Write roster.toml and each member's NAME.key.

    Args:
        output_directory: Where to write the files.
        members: Names, or a dict from name to address. A member with no address gets a free loopback port.
        **settings: `degree`, the number of neighbours per member (by default 3), or `links`, a dict of each
            member's neighbours; and `deadline`, the seconds that a node waits for another.
    """
    entries = list(members.items()) if isinstance(members, Mapping) else [(name, None) for name in members]
    if not 2 <= len(entries) <= MAX_MEMBERS:
        raise FedwardError(f"a group has 2 to {MAX_MEMBERS:,} members, not {len(entries):,}")
    with ExitStack() as sockets:  # they stay open together, so that their ports differ

        def reserve_address() -> Address:
            return Address(*sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname())

        keys = dict(_generate_member(name, reserve_address() if host is None else host) for name, host in entries)
    roster = _build_roster(list(keys.values()), **settings)
    files = {f"{member.name}.key": key for key, member in keys.items()}
    _create_files(Path(output_directory), {**files, "roster.toml": roster.to_toml().encode()})
    return roster


def _generate_member(name: str, address: str | Address) -> tuple[bytes, Member]:
    key, certificate = generate_key(parse_name(name))
    return key, Member(name=name, address=Address.parse(address), certificate=certificate)


def _build_roster(
    members: Sequence[Member],
    *,
    degree: int | None = None,
    links: Mapping[str, Sequence[str]] | None = None,
    deadline: float | None = None,
) -> Roster:
    names = [member.name for member in members]
    if listed_links := {member.name: member.neighbours for member in members if member.neighbours}:
        if degree is not None:
            raise FedwardError(f"the entry of {min(listed_links)!r} lists neighbours; remove them, or omit the degree")
        links = links or listed_links
    if links is None and len(set(names)) == len(names) > 1:  # Roster rejects other lists of names
        degree = min(_DEFAULT_DEGREE, len(names) - 1) if degree is None else degree
        minimum, maximum = min(2, len(names) - 1), min(len(names) - 1, MAX_NEIGHBOURS)
        if not minimum <= degree <= maximum:
            raise FedwardError(f"with {len(names)} members, degree must be from {minimum} to {maximum}; got {degree}")
        # A Harary graph stays connected when any `degree − 1` members are offline.
        graph = nx.hkn_harary_graph(degree, len(names))
        links = {name: [names[other] for other in sorted(graph[index])] for index, name in enumerate(names)}
    links = {parse_name(name): neighbours for name, neighbours in (links or {}).items()}
    if unknown := sorted(links.keys() - names):
        raise FedwardError(f"links has {unknown[0]!r}, which is not a member; {format_suggestion(unknown[0], names)}")
    linked = tuple(Member(**{**dict(member), "neighbours": links.get(member.name, ())}) for member in members)
    deadline = DEFAULT_DEADLINE if deadline is None else deadline
    return Roster(group=f"group-{secrets.token_hex(4)}", deadline=deadline, member=linked)


def _create_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Create all of the files or none. Only the owner can read a .key file."""
    directory = directory.expanduser()
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as rollback:
        for name, content in contents.items():
            if os.path.lexists(path := directory / name):
                raise FedwardError(f"{path} exists already; choose another directory or name, or remove it")
            path.touch(0o600 if path.suffix == ".key" else 0o666, exist_ok=False)
            rollback.callback(path.unlink)
            path.write_bytes(content)
        rollback.pop_all()
