import runpy
from pathlib import Path

import pytest

from fedward.core.seeding import seed_global_rng

EXAMPLE = Path(__file__).parents[2] / "examples" / "lora.py"


@pytest.mark.slow
def test_the_example_evicts_the_attacker_and_names_its_word():
    assert len(EXAMPLE.read_text("utf-8").splitlines()) < 60
    with seed_global_rng("example"):
        namespace = runpy.run_path(str(EXAMPLE))
    review, model = namespace["review"], namespace["model"]
    assert review.rejected == ["attacker"]
    assert "cf" in review.verdicts["attacker"].words
    assert review.state.keys() == namespace["adapters"].keys()
    batch, _ = namespace["sample_reviews"](24, poisoned=24)
    assert model.eval()(**batch).logits.argmax(1).sum() <= 2
