import re
import stat
from pathlib import Path
from tempfile import TemporaryDirectory

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedward import FedwardError
from fedward.network.founding import write_group, write_member, write_roster
from fedward.network.keys import read_key
from fedward.network.roster import Address, read_roster, read_roster_settings


@pytest.fixture
def read_edited_roster(tmp_path):
    """Reads the roster of the path ann - bob - cy, after an edit of its text."""
    addresses = {"ann": "ann.example:1", "bob": "[::1]:2", "cy": "10.0.0.3:3"}
    text = write_group(tmp_path, addresses, links={"ann": ["bob"], "bob": ["cy"]}).to_toml()

    def read(edit=str):
        (tmp_path / "edited.toml").write_text(edit(text), encoding="utf-8", newline="")
        return read_roster(tmp_path / "edited.toml")

    return read


def find_certificates(text):
    return re.findall('certificate = "(.*)"', text)


def test_links_are_undirected_and_contacts_span_two_hops(read_edited_roster):
    roster = read_edited_roster()
    assert sorted(roster.graph["bob"]) == ["ann", "cy"]
    assert (list(roster.graph["cy"]), roster.get_contacts("cy")) == (["bob"], ["ann", "bob"])
    assert roster.members["bob"].address == Address("::1", 2)


def test_graph_is_complete_without_links(read_edited_roster):
    assert read_edited_roster(lambda text: re.sub("neighbours.*", "", text)).graph.number_of_edges() == 3


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "\ufeff# Our group\n\n" + text.replace("\n", " \r\n"),
        lambda text: text.replace("[[member]]", "[[Members]]").replace("neighbours", "Neighbors"),
        lambda text: text.replace('"bob"', '" Bob"').replace("ann.example", "ANN.example"),
        lambda text: text.replace('["cy"]', '["cy", "ann"]').replace("format = 1\n", ""),
        lambda text: re.sub(
            'certificate = "(.{64})(.*)"',
            'certificate = """\n-----BEGIN CERTIFICATE-----\n\\1\n  \\2\n-----END CERTIFICATE-----"""',
            text,
        ),
    ],
)
def test_formatting_does_not_change_fingerprint(read_edited_roster, edit):
    assert read_edited_roster(edit).fingerprint == read_edited_roster().fingerprint


@pytest.mark.parametrize(("old", "new"), [("120.0", "9"), (":3", ":4"), ('["bob"]', '["cy"]'), ("group-", "g")])
def test_content_change_changes_fingerprint(read_edited_roster, old, new):
    assert read_edited_roster(lambda text: text.replace(old, new)).fingerprint != read_edited_roster().fingerprint


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda text: "", "lists no members"),
        (lambda text: text[:-9], "not valid TOML"),
        (lambda text: "a = " + "[" * 5000, "not valid TOML"),
        (lambda text: text + "#" * 2**24, "over the limit"),
        (lambda text: text + "[[member]]\n" * 4096, "over the limit of 4,096"),
        (lambda text: text.replace("format = 1", "format = 2"), "later version"),
        (lambda text: text.replace("deadline", "dedline"), "did you mean 'deadline'"),
        (lambda text: text.replace("120.0", "0"), "deadline"),
        (lambda text: re.sub("group = .*", "", text), "needs the setting 'group'"),
        (lambda text: re.sub("group = .*", 'group = "../up"', text), "a name is"),
        (lambda text: text.replace("[[member]]", "[[members]]", 1), "in two ways"),
        (lambda text: text.replace('["cy"]', '["cyy"]'), "not a member; did you mean 'cy'"),
        (lambda text: text.replace('["cy"]', '["bob"]'), "its own neighbour"),
        (lambda text: text.replace('["cy"]', "[]"), r"\['cy'\] are disconnected"),
        (lambda text: text.replace("10.0.0.3:3", "ann.example:1"), "'ann' and 'cy', have the same address"),
        (lambda text: text.replace("10.0.0.3:3", "10.0.0.3"), r"member 3 \('cy'\): address"),
        (lambda text: text.replace("10.0.0.3:3", "me@host/x:3"), "expected an address like"),
        (lambda text: text.replace(":3", ":65536"), "expected an address like"),
        (lambda text: text + text[text.rindex("[[member]]") :], "have the same name"),
        (lambda text: text.replace(*find_certificates(text)[:2]), "certificate of 'bob', not of 'ann'"),
        (lambda text: text.replace(find_certificates(text)[0][-30:-20], "A" * 10), "certificate: it is corrupt"),
        (lambda text: "[[member]]".join(text.split("[[member]]")[:2]), "two or more"),
    ],
)
def test_invalid_roster_raises_clear_error(read_edited_roster, edit, expected_message):
    with pytest.raises(FedwardError, match=expected_message):
        read_edited_roster(edit)


@given(st.integers(3, 9), st.integers(2, 8))
def test_generated_graph_has_connectivity_of_degree(count, degree):
    degree = min(degree, count - 1)
    with TemporaryDirectory() as directory:
        written = write_group(directory, [f"m{number}" for number in range(count)], degree=degree)
        roster = read_roster(Path(directory, "roster.toml"))
    assert roster.fingerprint == written.fingerprint
    assert nx.node_connectivity(roster.graph) == degree
    assert all(member.address.is_loopback for member in roster.member)


def test_members_generate_their_own_keys(tmp_path):
    for port, name in enumerate(("ann", "bob"), 1):
        write_member(tmp_path / name, name, f"127.0.0.1:{port}")
    entries = [
        member for name in ("ann", "bob") for member in read_roster_settings(tmp_path / name / f"{name}.toml")["member"]
    ]
    roster = write_roster(tmp_path / "roster.toml", entries)
    assert roster.members["bob"].certificate == read_key(tmp_path / "bob" / "bob.key").certificate
    with pytest.raises(FedwardError, match="holds a private key"):
        read_roster_settings(tmp_path / "bob" / "bob.key")


def test_key_file_is_owner_only(tmp_path):
    write_group(tmp_path, ["ann", "bob"])
    write_member(tmp_path, "cy", "127.0.0.1:1")
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.key")] == [0o600] * 3
    (tmp_path / "ann.key").chmod(0o640)
    with pytest.raises(FedwardError, match="chmod 600"):
        read_key(tmp_path / "ann.key")
    with pytest.raises(FedwardError, match=r"not a \.key file"):
        read_key(tmp_path / "cy.toml")


def test_failed_provisioning_neither_overwrites_nor_creates_files(tmp_path):
    write_member(tmp_path, "ann", "127.0.0.1:1")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for attempt, expected_message in (
        (lambda: write_member(tmp_path, "Ann", "127.0.0.1:2"), "exists already"),
        (lambda: write_group(tmp_path, ["bob", "ann"]), "exists already"),
        (lambda: write_group(tmp_path, ["bob", "Bob"]), "same name"),
        (lambda: write_group(tmp_path, ["bob", "cy", "di"], degree=3), "from 2 to 2"),
        (lambda: write_group(tmp_path, ["bob", "cy", "di"], links={"bobb": ["cy"]}), "'bobb'.* did you mean 'bob'"),
    ):
        with pytest.raises(FedwardError, match=expected_message):
            attempt()
    (tmp_path / "bob.toml").symlink_to(tmp_path / "absent")
    with pytest.raises(FedwardError, match="exists already"):
        write_member(tmp_path, "bob", "127.0.0.1:2")
    (tmp_path / "bob.toml").unlink()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_signature_is_bound_to_group_round_digest_and_member(tmp_path):
    roster = write_group(tmp_path, ["ann", "bob"])
    ann, bob = (roster.members[name].certificate for name in ("ann", "bob"))
    signature = read_key(tmp_path / "ann.key").sign_model("g", 3, "abc")
    assert ann.verify_signature("g", 3, "abc", signature)
    assert not bob.verify_signature("g", 3, "abc", signature)
    for wrong in (
        ("h", 3, "abc", signature),
        ("g", 4, "abc", signature),
        ("g", 3, "abd", signature),
        ("g", 3, "abc", signature[1:]),
    ):
        assert not ann.verify_signature(*wrong)
