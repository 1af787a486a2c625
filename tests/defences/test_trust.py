import pytest

from fedward.defences.argus.trust import Trust


@pytest.mark.parametrize(
    ("confirmations", "states"),
    [
        ("....", "tttt"),
        ("x.x.x", "ttttt"),
        ("xxx..", "tseee"),
        ("xx.x", "tsse"),
        ("xx..x", "tssse"),
        ("xx...x.", "tsssttt"),
        ("xx...xxx", "tsssttse"),
    ],
)
def test_transitions_match_paper(confirmations, states):
    trust = Trust()
    assert "".join((trust := trust.advance(mark == "x")).state[0] for mark in confirmations) == states
