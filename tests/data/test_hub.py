import hashlib
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from data.writers import assert_examples_equal, encode_parquet, make_images

from fedward.core.errors import FedwardError
from fedward.data.load import load_dataset

X, COMMIT = make_images(4), "c" * 40
TRAIN, TEST = "mnist/train-00000-of-00001.parquet", "mnist/test-00000-of-00001.parquet"
FILES = {"README.md": b"notes", TRAIN: encode_parquet(X[:2], label=[3, 4]), TEST: encode_parquet(X[2:], label=[4, 3])}


class Hub(BaseHTTPRequestHandler):
    """Lists FILES, and responds with the contents in `server.served`."""

    def do_HEAD(self):
        self.send_headers(FILES[self.get_file_name()])

    def do_GET(self):
        if self.path.startswith("/api/datasets/ylecun/mnist"):
            siblings = [{"rfilename": name, "size": len(content)} for name, content in FILES.items()]
            body = json.dumps({"id": "ylecun/mnist", "sha": COMMIT, "siblings": siblings}).encode()
        elif self.get_file_name() in FILES:
            self.server.fetched.append(self.get_file_name())
            body = self.server.served[self.get_file_name()]
        else:
            return self.send_error(404)
        self.send_headers(body)
        return self.wfile.write(body[: self.server.disconnect_after])

    def get_file_name(self):
        return self.path.removeprefix(f"/datasets/ylecun/mnist/resolve/{COMMIT}/")

    def send_headers(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.served, server.fetched, server.disconnect_after = dict(FILES), [], None
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)  # whatever the environment sets
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def stop_server(hub):
    hub.shutdown()
    hub.server_close()


def test_dataset_is_downloaded_once(hub):
    assert_examples_equal(load_dataset("mnist").train, X[:2], [3, 4])
    assert hub.fetched == [TRAIN, TEST]
    stop_server(hub)
    assert_examples_equal(load_dataset("mnist").test, X[2:], [4, 3])


@pytest.mark.parametrize(
    ("body", "message"),
    [(FILES[TEST][:-9], "should be of size"), (bytes(len(FILES[TEST])), "unusable and is removed")],
    ids=["cut", "garbled"],
)
def test_corrupt_download_is_removed_and_retry_succeeds(hub, cache, body, message):
    hub.served[TEST] = body
    with pytest.raises(FedwardError, match=message):
        load_dataset("mnist")
    assert {path.name for path in cache.rglob("*")} <= {"downloads", "mnist.lock"}
    hub.served = FILES
    assert_examples_equal(load_dataset("mnist").test, X[2:], [4, 3])


def test_repeated_disconnect_raises(hub, cache, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    hub.disconnect_after = len(FILES[TRAIN]) // 2
    with pytest.raises(FedwardError, match=r"downloading ylecun/mnist .* failed"):
        load_dataset("mnist")
    assert hub.fetched[0] == TRAIN
    assert not [path for path in (cache / "downloads").iterdir() if path.is_dir()]


def test_offline_error_names_the_dataset_and_remedy(hub):
    stop_server(hub)
    with pytest.raises(FedwardError, match=r"cifar10 is not on this machine.*cs\.toronto\.edu.*data\.path"):
        load_dataset("cifar10")
