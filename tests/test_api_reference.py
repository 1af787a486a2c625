"""The generator of docs/api.md. `make lint` runs it on Fedward itself."""

import runpy
from pathlib import Path

import pytest

script = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "api.py"))

SOURCE = '''
__all__ = ["Counter"]
DEFAULT_STEP = 2


class _Base:
    def add(self, *, step=DEFAULT_STEP) -> int:
        """Add to the count.

        Args:
            step: The increment.
        """


class Counter(_Base):
    """Counts.

    Attributes:
        limit: The maximum.
    """

    limit: int | None = None
    start: int = Field(default=1, gt=0)  # the first value
'''


@pytest.fixture
def update_page(tmp_path):
    def update_page(source, *, check):
        (tmp_path / "sample.py").write_text(source)
        reference = script["Reference"](tmp_path, "sample", {"All": ["sample"]})
        return script["update_page"](reference, tmp_path / "api.md", check=check)

    return update_page


def test_page_has_fields_defaults_and_inherited_methods(update_page, tmp_path):
    assert update_page(SOURCE, check=False) == []
    assert {
        "from sample import Counter",
        r"| `limit` | `int \| None` | `None` | The maximum. |",
        "| `start` | `int` | `1` | The first value. |",
        "**`Counter.add(*, step=2) -> int`**",
        "| `step` | The increment. |",
    } <= set((tmp_path / "api.md").read_text("utf-8").splitlines())


def test_stale_page_fails_check(update_page):
    update_page(SOURCE, check=False)
    assert update_page(SOURCE, check=True) == []
    assert update_page(SOURCE.replace("Counts.", "Tallies."), check=True) == ["api.md is stale; run `make api`"]


def test_undocumented_public_members_are_errors(update_page):
    errors = update_page(
        SOURCE + "    total: int\n    def reset(self): ...\n    def _private(self): ...\n", check=False
    )
    assert [error.split()[0] for error in errors] == ["sample.Counter.total", "sample.Counter.reset"]
