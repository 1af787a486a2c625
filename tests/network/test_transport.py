"""What a node does with wrong requests and wrong replies, over real TLS."""

import http.client
import socket
import ssl
import threading
from contextlib import closing
from datetime import UTC, datetime

import pytest
import safetensors.torch
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from network.helpers import (
    TEST_TIMEOUT,
    build_constant_model,
    build_model_response,
    build_response,
    get_constant,
    open_connection,
    run_round,
    send_request,
    stub_server,
    write_key,
)

from fedward import FedwardError
from fedward.network import server
from fedward.network.keys import read_key

CONNECTION_ERRORS = (OSError, http.client.HTTPException)
STATE = build_constant_model(9).state_dict()


@pytest.fixture
def connect_as(group):
    """Connects to `a`, which has round_counts one round on the path a - b - c - d."""
    group.provision("ab bc cd")
    run_round(*(group.start_node(name, build_constant_model(5)) for name in "abcd"))
    return lambda name: closing(open_connection(group.roster, group.get_key_path(name), "a"))


def test_neighbour_gets_safetensors_over_tls_1_3(connect_as):
    with connect_as("b") as connection:
        status, body, _ = send_request(connection, "/v1/model/1")
        assert (status, connection.sock.version()) == (200, "TLSv1.3")
    assert safetensors.torch.load(body)["bias"].tolist() == [5, 5]


def test_member_gets_only_authorised_messages(connect_as):
    with connect_as("c") as witness, connect_as("b") as neighbour, connect_as("d") as distant:
        assert [send_request(witness, f"/v1/{path}")[0] for path in ("model/1", "answer/1/b", "answer/1/x")] == [
            403,
            200,
            403,
        ]
        assert [send_request(neighbour, f"/v1/{path}")[0] for path in ("answer/1/b", "model/0", "model/x")] == [
            403,
            410,
            400,
        ]
        with pytest.raises(CONNECTION_ERRORS):
            send_request(distant, "/v1/status")


def test_connection_requires_roster_key(connect_as, group):
    write_key(group.get_key_path("duplicate"), "b")
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    address = group.roster.members["a"].address
    for connection in (
        open_connection(group.roster, group.get_key_path("duplicate"), "a"),
        http.client.HTTPSConnection(*address, context=anonymous, timeout=TEST_TIMEOUT),
        http.client.HTTPConnection(*address, timeout=TEST_TIMEOUT),
    ):
        with closing(connection), pytest.raises(CONNECTION_ERRORS):
            send_request(connection, "/v1/status")


def test_certificate_issued_by_member_is_rejected(connect_as, group):
    witness = read_key(group.get_key_path("c"))
    issuer, subject = (x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]) for name in "cb")
    dates = datetime(2000, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)
    forged = x509.CertificateBuilder(issuer, subject, witness.signer.public_key(), 1, *dates)
    (group.directory / "forged").write_bytes(forged.sign(witness.signer, None).public_bytes(serialization.Encoding.PEM))
    tls = witness.create_tls_context([group.roster.members["a"].certificate], server=False)
    tls.load_cert_chain(group.directory / "forged", witness.path)
    connection = http.client.HTTPSConnection(*group.roster.members["a"].address, context=tls, timeout=TEST_TIMEOUT)
    with closing(connection), pytest.raises(CONNECTION_ERRORS):
        send_request(connection, "/v1/model/1")


def test_request_is_rejected_before_body_is_read(connect_as, caplog):
    for headers, status in (({"Content-Length": str(2**40)}, 413), ({"Filler": "x" * 2000}, 400)):
        with connect_as("b") as connection:
            assert send_request(connection, "/v1/model/2", method="POST", headers=headers)[0] == status
    assert not caplog.records


def test_rate_limit_is_per_member(connect_as, monkeypatch):
    monkeypatch.setattr(server, "MAX_REQUESTS_PER_SECOND", 1e-4)
    monkeypatch.setattr(server, "MAX_REQUEST_BURST", 5.5)
    with connect_as("b") as flooder, connect_as("c") as other:
        assert [send_request(flooder, "/v1/status")[0] for _ in range(7)] == [204] * 5 + [429] * 2
        assert send_request(other, "/v1/status")[0] == 204


def test_downloads_and_connections_are_limited(connect_as, group):
    with connect_as("b") as connection:
        assert [send_request(connection, "/v1/model/1")[0] for _ in range(4)] == [200, 200, 200, 429]  # b had it once
    connections = [
        open_connection(group.roster, group.get_key_path("b"), "a") for _ in range(server.MAX_CONNECTIONS + 1)
    ]
    assert {send_request(connection, "/v1/status")[0] for connection in connections} == {204}
    assert send_request(connections[1], "/v1/status")[0] == 204
    with pytest.raises(CONNECTION_ERRORS):
        send_request(connections[0], "/v1/status")
    for connection in connections:
        connection.close()


def test_node_listens_on_loopback_by_default(group, caplog):
    roster = group.provision("ab")
    port = roster.members["a"].address.port
    (group.directory / "roster.toml").write_text(roster.to_toml().replace(f"127.0.0.1:{port}", f"a.invalid:{port}"))
    node = group.start_node("a")
    socket.create_connection(("127.0.0.1", port)).close()
    assert node.address == ("127.0.0.1", port)
    assert "listens on loopback only" in caplog.text
    with pytest.raises(FedwardError, match="cannot listen on"):
        group.start_node("b", listen=f"127.0.0.1:{port}")
    assert group.start_node("b", listen="localhost").address == ("localhost", roster.members["b"].address.port)


def stream_endless_body():
    yield build_response(size=2**40)
    threading.Event().wait(2 * TEST_TIMEOUT)


@pytest.mark.parametrize(
    ("respond", "expected_message"),
    [
        (lambda build_valid: build_valid(STATE)[:-5], "truncated"),
        (lambda build_valid: build_response(safetensors.torch.save(STATE)[:-5]), "not a valid safetensors file"),
        (lambda build_valid: stream_endless_body(), "1,099,511,627,776 bytes is over the limit"),
        (lambda build_valid: b"HTTP/1.1 200 X\r\nTransfer-Encoding: chunked\r\n\r\n", "no valid Content-Length"),
        (lambda build_valid: build_valid(STATE, round=0), "not signed for round 1"),
        (lambda build_valid: build_valid(STATE, group="last-year"), "not signed for round 1"),
        (lambda build_valid: build_valid(STATE, signer="b"), "not signed for round 1"),
        (lambda build_valid: build_valid(STATE)[:-1] + b"\0", "not signed for round 1"),
        (lambda build_valid: build_response(b"\x80\x04K\x01."), "not a valid safetensors file"),
        (lambda build_valid: build_response(status=307, extra="Location: /v1/status\r\n"), "status 307"),
        (lambda build_valid: b"hello\r\n\r\n", "not HTTP"),
    ],
    ids="truncated short oversized unsized replayed regrouped relayed altered pickled redirected garbled".split(),  # noqa: SIM905
)
def test_invalid_model_is_skipped_immediately(group, respond, expected_message):
    roster = group.provision("ab ax")

    def build_valid(state, signer="x", round=1, **options):
        return build_model_response(
            state, group.get_key_path(signer), options.pop("group", roster.group), round, **options
        )

    model = build_constant_model(0)
    nodes = group.start_node("a", model), group.start_node("b", build_constant_model(2))
    with stub_server(roster, "x", group.get_key_path("x"), lambda *_: respond(build_valid)):
        review, _ = run_round(*nodes)
    assert (list(review.verdicts), get_constant(model)) == (["b"], 1)
    assert expected_message in nodes[0].missing["x"]


def test_member_cannot_impersonate_another_server(group):
    roster = group.provision("ab ax")
    a, b, x = (group.start_node(name) for name in "abx")
    run_round(a, b, x)
    x.close(linger=False)
    with stub_server(
        roster,
        "x",
        group.get_key_path("b"),
        lambda *_: build_model_response(STATE, group.get_key_path("x"), roster.group, 2),
    ):
        review, _ = run_round(a, b)
    assert (review.accepted, "does not have its key" in a.missing["x"]) == (["b"], True)


def test_signed_model_with_nan_is_rejected_by_guard(group):
    roster = group.provision("ax")
    wrong = {**STATE, "bias": STATE["bias"] * float("nan")}
    with stub_server(
        roster,
        "x",
        group.get_key_path("x"),
        lambda *_: build_model_response(wrong, group.get_key_path("x"), roster.group, 1),
    ):
        assert "NaN" in group.start_node("a").exchange().verdicts["x"].reason
