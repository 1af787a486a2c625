"""fedward run tiny --set defence.name=my_defence:LongUpdates --set defence.factor=1.5"""

from statistics import median

from fedward import Defence, Verdict


class LongUpdates(Defence):
    """Rejects an update whose L2 norm is over `factor` times the round's median."""

    factor: float = 2.0

    def decide(self, round, scores):
        norms = {client: round.norm(reply) for client, reply in round.replies.items()}
        limit = self.factor * median(norms.values())
        for client, norm in norms.items():
            reason = f"its update has L2 norm {norm:.2f}, and the limit is {limit:.2f}"
            yield Verdict(client, norm <= limit, reason, score=norm, threshold=limit)
