import os
from pathlib import Path

import pytest

REAL_DATA = os.environ.get("FEDWARD_DATA")


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path_factory):
    """An empty cache, no data on the machine, and no way to the real Hub."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEDWARD_CACHE", str(directory))
    monkeypatch.delenv("FEDWARD_DATA", raising=False)
    monkeypatch.setenv("HF_ENDPOINT", "unreachable://")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    return directory


@pytest.fixture
def root(tmp_path_factory):
    """An empty directory. Names matter to the loaders, and `tmp_path` has the test's name in it."""
    return tmp_path_factory.mktemp("data")


@pytest.fixture
def real_data():
    if not REAL_DATA:
        pytest.skip("set FEDWARD_DATA to a directory with MNIST in it")
    return Path(REAL_DATA)
