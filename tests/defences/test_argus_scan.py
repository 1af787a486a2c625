import torch
from hypothesis import given
from hypothesis import strategies as st

from fedward.defences.argus.scan import _find_best_target


@given(st.integers(0, 2**32), st.integers(2, 12), st.sampled_from([0.1, 1, 5]))
def test_early_stopping_does_not_change_best_target(seed, classes, strength):
    rng = torch.Generator().manual_seed(seed)
    x, labels = torch.randn(40, classes, generator=rng), torch.randint(classes, (40,), generator=rng)
    triggers = torch.diag(strength * torch.rand(classes, generator=rng))
    testing = torch.randint(40, (classes, 30), generator=rng)
    hits = [
        sum(
            target == (x[row] + triggers[target]).argmax() and target not in (x[row].argmax(), labels[row])
            for row in rows
        )
        for target, rows in enumerate(testing)
    ]
    assert _find_best_target(lambda inputs, rows: inputs, x, labels, triggers, testing) == (
        hits.index(max(hits)),
        max(hits),
    )
