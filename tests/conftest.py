import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

import fedward.guard.base
from fedward.core.seeding import derive_seed

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# Tests run side by side, one to a core.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--seed", default="0", help="other random draws, to find tests that pass by luck")


def reseed(config, name):
    """A guard rejects some honest replies by design, so a test that drew afresh would fail now and then."""
    seed = derive_seed(config.getoption("seed"), name) % 2**32
    random.seed(seed)
    torch.manual_seed(seed)
    fedward.guard.base.secrets = SimpleNamespace(randbits=random.Random(seed + 1).getrandbits)


def pytest_collectstart(collector):
    reseed(collector.config, collector.nodeid)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    reseed(request.config, fixturedef.argname)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    reseed(item.config, item.nodeid)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDWARD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real datasets that FEDWARD_DATA names."""
    if "FEDWARD_DATA" not in os.environ:
        pytest.skip("set FEDWARD_DATA to a folder of real datasets")
    return Path(os.environ["FEDWARD_DATA"])
