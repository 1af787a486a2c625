import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedward.network.protocol import NodeStatus
from fedward.network.scheduler import RoundScheduler


def build_scheduler(round, **others):
    """A node with the neighbours a and b and the witnesses v and w, and a deadline of 10."""
    scheduler = RoundScheduler("ab", "abvw", 10, round)
    scheduler.end_round(isolated=False)
    for member, reported_round in others.items():
        scheduler.statuses[member] = NodeStatus(reported_round)
    return scheduler


@pytest.mark.parametrize(
    ("others", "evicted", "expected"),
    [
        pytest.param({"a": 6, "b": 6, "v": 7, "w": 7}, "", 6, id="witnesses may be a round ahead"),
        pytest.param({"a": 20, "b": 21, "v": 21, "w": 19}, "", 21, id="the group has advanced"),
        pytest.param({"a": 20, "v": 20}, "", 20, id="half of the contacts are offline"),
        pytest.param({"a": 10**9, "b": 5, "v": 5, "w": 5}, "", 6, id="one false report"),
        pytest.param({"a": 10**9}, "", 6, id="one false report, and no other contact online"),
        pytest.param({"a": 10**9, "b": 20, "v": 20}, "", 20, id="one false report cannot extend a skip"),
        pytest.param({"a": 99, "b": 99, "v": 5}, "a", 6, id="evicted members do not count"),
    ],
)
def test_choose_next_round(others, evicted, expected):
    assert build_scheduler(5, **others).choose_next_round(evicted) == expected


@given(st.lists(st.integers(0, 10**6), min_size=4, max_size=4))
def test_next_round_increases_and_never_exceeds_two_reports(rounds):
    number = build_scheduler(50, **dict(zip("abvw", rounds, strict=True))).choose_next_round(())
    assert 51 <= number <= max(51, sorted(rounds)[-2])


@given(st.integers(3, 12), st.data())
def test_minority_cannot_force_skip_whichever_contacts_are_online(contact_count, data):
    contacts = [str(index) for index in range(contact_count)]
    attacker_count = (contact_count - 1) // 2
    online_count = data.draw(st.integers(attacker_count, contact_count))
    scheduler = RoundScheduler(contacts[:2], contacts, 10, 0)
    for index, member in enumerate(contacts[:online_count]):
        scheduler.statuses[member] = NodeStatus(10**9 if index < attacker_count else 0)
    assert scheduler.choose_next_round(()) == 1


def test_single_contact_is_a_quorum():
    scheduler = RoundScheduler("a", "a", 10, 0)
    scheduler.statuses["a"] = NodeStatus(9)
    assert scheduler.choose_next_round(()) == 9


def test_new_isolated_or_leading_node_waits_for_all():
    isolated = build_scheduler(5)
    isolated.end_round(isolated=True)
    nodes = (
        RoundScheduler("a", "a", 10, 0),
        isolated,
        build_scheduler(50, a=50, b=7, v=7),
        build_scheduler(5, a=5, b=5, v=1),
    )
    for scheduler in nodes:
        scheduler.choose_next_round(())
    assert [scheduler.waits_for_all for scheduler in nodes] == [True, True, True, False]


def test_repeated_timeouts_back_off_exponentially():
    scheduler, full_timeout_rounds = build_scheduler(0), []
    for round in range(1, 201):
        for member in "abvw":
            scheduler.statuses[member] = NodeStatus(round - 1)
        scheduler.status = NodeStatus(scheduler.choose_next_round(()))
        full_timeout_rounds += [round] * (scheduler.get_timeout("model", "a") == 10)
        scheduler.record_timeout("model", "a")
    assert full_timeout_rounds == [1, 3, 6, 11, 20, 37, 70, 135, 200]
    assert [scheduler.get_timeout(*arguments) for arguments in (("model", "a"), ("answer", "a"))] == [1, 10]
    scheduler.statuses["a"] = NodeStatus(198)
    assert scheduler.get_timeout("model", "a") == 0
    scheduler.record_delivery("model", "a")
    assert scheduler.get_timeout("model", "a") == 10


def test_evicted_member_gets_short_timeout():
    scheduler = build_scheduler(5)
    scheduler.choose_next_round("a")
    assert [scheduler.get_timeout("model", member) for member in "ab"] == [1, 10]
