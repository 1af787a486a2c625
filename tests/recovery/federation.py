"""A small federation with one attacker, whose rounds are trained once and replayed through any guard."""

from functools import cache

from defences.contrast.scenario import add_patch, build_model, get_start, load_images, train_state

from fedward import Defence, Guard, Verdict
from fedward.core.state_dicts import average_states

FIRST_POISONED_ROUND, ROUND_COUNT = 3, 12
HONEST_CLIENTS = ("a", "b", 7)


class Flag(Defence):
    """Requests the eviction of "attacker" in `rounds`, and scores each client by `scores`."""

    keeps_contributions = True
    rounds: tuple[int, ...] = ()
    scores: dict[str, float] = {"attacker": 1.0}  # noqa: RUF012

    def decide(self, round, scores):
        for client in scores:
            is_flagged = client == "attacker" and round.number in self.rounds
            yield Verdict(client, not is_flagged, "scored", self.scores.get(client, 0), target=2, evict=is_flagged)


@cache
def get_round(number):
    """Return the broadcast and the replies of a round of plain averaging."""
    state = get_start() if number == 1 else average_states(list(get_round(number - 1)[1].values()), [1] * 4)
    replies = {client: train_state(state, (number, client), step_count=5) for client in HONEST_CLIENTS}
    options = {"trigger": add_patch, "step_count": 60} if number >= FIRST_POISONED_ROUND else {"step_count": 5}
    return state, replies | {"attacker": train_state(state, number, **options)}


def build_guard(defence="none", **options):
    return Guard(build_model(), **{"probes": load_images()[0][:128], "defence": defence, "seed": 0} | options)


def replay_rounds(guard, numbers=range(1, ROUND_COUNT + 1)):
    """Review the rounds, each of which starts from the result of the one before, and return the last review."""
    state = get_round(numbers[0])[0]
    for number in numbers:
        guard.broadcast(state)
        state = (review := guard.review(get_round(number)[1])).state
    return review


def run_empty_round(guard, state):
    guard.broadcast(state)
    return guard.review({})


def get_triggered_inputs():
    x, y = load_images()
    return add_patch(x[y == 9][:5])
