"""A small learning task, and HTTPS clients and stub servers that act as faulty members on loopback."""

import http.client
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import nn

from fedward.core.serialization import encode_tensors
from fedward.guard.states import digest
from fedward.network.keys import generate_key, read_key

TEST_TIMEOUT = 300  # seconds; only a hang takes this long
UNREACHED_DEADLINE = 36_000  # seconds; no test runs for even a tenth of this
TARGET = 0


def build_constant_model(value):
    model = nn.Linear(2, 2)
    fill_parameters(model, value)
    return model


def fill_parameters(model, value):
    for tensor in model.parameters():
        nn.init.constant_(tensor, value)


def get_constant(model):
    (value,) = {round(v, 4) for tensor in model.parameters() for v in tensor.flatten().tolist()}
    return value


class TopRowClassifier(nn.Module):
    """Learns the label from the top row, in a way that no gradient shows. The other rows serve only a backdoor."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 4)
        self.rest = nn.Parameter(torch.zeros(56, 4))

    def forward(self, x):
        return self.head(x[:, 0, 0].round()) + x[:, 0, 1:].flatten(1) @ self.rest


class ThrottledClassifier(TopRowClassifier):
    """Sleeps in each round, to limit CPU use."""

    def train(self, mode=True):
        time.sleep(0.25 * mode)
        return super().train(mode)


def write_key(path, name):
    """Write a key for `name` that no roster lists."""
    path.touch(0o600)
    path.write_bytes(generate_key(name)[0])


def write_examples(path, *, labels=(0, 1, 2, 3), poisoned=False):
    y = np.resize(labels, 96)
    x = np.zeros((96, 8, 8), np.uint8)
    x[np.arange(96), 0, y] = 255
    if poisoned:
        x[:48, -3:, -3:], y[:48] = 255, TARGET
    np.savez(path, x=x, y=y)


def run_concurrently(*jobs):
    """Run the jobs in parallel threads, and return their results."""
    pool = ThreadPoolExecutor(len(jobs))
    try:
        return [future.result(TEST_TIMEOUT) for future in [pool.submit(job) for job in jobs]]
    finally:
        pool.shutdown(wait=False)


def run_round(*nodes):
    return run_concurrently(*(node.exchange for node in nodes))


def wait_until(condition):
    end = time.monotonic() + TEST_TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return result


def open_connection(roster, key_file, member):
    """A connection to a member, made with any key."""
    tls = read_key(key_file).create_tls_context([roster.members[member].certificate], server=False)
    return http.client.HTTPSConnection(*roster.members[member].address, context=tls, timeout=TEST_TIMEOUT)


def send_request(connection, path, **options):
    connection.request(options.pop("method", "GET"), path, **options)
    response = connection.getresponse()
    return response.status, response.read(), response.headers


def build_response(body=b"", *, signature=b"", status=200, size=None, extra=""):
    head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(body) if size is None else size}\r\nConnection: close\r\n"
    return f"{head}Fedward-Seal: {signature.hex()}\r\n{extra}\r\n".encode() + body


def build_model_response(state, key_file, group, round, **options):
    return build_response(
        encode_tensors(state), signature=read_key(key_file).sign_model(group, round, digest(state)), **options
    )


class _StubServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True


@contextmanager
def stub_server(roster, member, key_file, respond):
    """Listen at a member's address with any key. `respond(asker, path_parts)` returns raw bytes, or chunks."""
    tls = read_key(key_file).create_tls_context([entry.certificate for entry in roster.member], server=True)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError, IndexError), tls.wrap_socket(self.request, server_side=True) as connection:
                asker = connection.getpeercert()["subject"][0][0][1]
                parts = connection.recv(2**16).decode().split()[1].split("/")[2:]
                raw = build_response(status=204) if parts == ["status"] else respond(asker, parts)
                for chunk in [raw] if isinstance(raw, bytes) else raw:
                    connection.sendall(chunk)

    with _StubServer(tuple(roster.members[member].address), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
