import subprocess
import sys

import pytest
import torch

import fedward
from fedward import FedwardError
from fedward.core.errors import format_suggestion
from fedward.core.files import read_text, write_atomically
from fedward.core.options import Options
from fedward.core.seeding import derive_seed, seed_global_rng

IMPORTS = """
import sys, fedward
assert "torch" not in sys.modules
import torch
fedward.Guard(torch.nn.Linear(2, 2), input_shape=(2,)), fedward.PeerGuard
print(*sorted({"matplotlib", "dask", "distributed", "flwr", "typer", "fedward.lab"} & set(sys.modules)))
"""


@pytest.mark.slow
def test_import_loads_no_plotting_dask_or_flower():
    assert subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True, check=True).stdout == "\n"


def test_every_public_name_exists():
    assert [getattr(fedward, name).__name__ for name in dir(fedward)] == dir(fedward)
    assert not hasattr(fedward, "Gaurd")


class Settings(Options):
    rate: float = 1
    verbose: bool = False


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rat": 1}, "did you mean 'rate'"),
        ({"rate": "fast"}, "'fast'"),
        ({"rate": 1e999}, "finite"),
        ({"rate": True}, "number"),
    ],
)
def test_invalid_options_are_explained(values, message):
    with pytest.raises(FedwardError, match=message):
        Settings(**values)


def test_options_are_frozen():
    with pytest.raises(ValueError, match="frozen"):
        Settings(verbose=True).rate = 2


def test_long_list_of_choices_is_truncated():
    assert format_suggestion("?", "ba") == "choose from a, b"
    assert len(format_suggestion("?", map(str, range(10_000)))) < 400


def test_failed_write_leaves_only_the_old_file(tmp_path):
    write_atomically(tmp_path / "file", "old")
    with pytest.raises(TypeError):
        write_atomically(tmp_path / "file", None)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_owner_only_file_stays_owner_only(tmp_path):
    write_atomically(tmp_path / "file", "old", private=True)
    write_atomically(tmp_path / "file", "new")
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_text_limit_is_in_bytes(tmp_path):
    (tmp_path / "file").write_text("ααα", encoding="utf-8")
    assert read_text(tmp_path / "file", 6) == "ααα"
    with pytest.raises(FedwardError, match="limit of 5"):
        read_text(tmp_path / "file", 5)


def test_seeds_never_change():
    # Every published figure depends on this.
    assert derive_seed(0, "guard") == 3923654587620126493


def test_seed_global_rng_depends_only_on_the_key_and_restores_the_state():
    def draw(*key):
        with seed_global_rng(*key):
            return torch.rand(1).item()

    before = torch.get_rng_state()
    assert draw(1, 23) == draw(1, 23) != draw(12, 3)
    assert torch.equal(torch.get_rng_state(), before)
