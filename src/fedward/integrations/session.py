"""What the adapters share: a guard with a state file, whose verdicts go to the framework's log."""

import logging
from collections.abc import ItemsView
from pathlib import Path
from typing import Any

from fedward.core.records import Review
from fedward.guard.server import Aggregator, Guard, RoundReview
from fedward.guard.transaction import atomic
from fedward.guard.validation import InvalidReplyError


class MalformedReply(dict[str, Any]):
    """Replaces a reply that cannot be decoded, so that the guard rejects and logs it with the reason `error`."""

    def __init__(self, error: str) -> None:
        super().__init__()
        self._error = error

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        raise InvalidReplyError(self._error)


class GuardSession:
    """Restores `guard` from `state_file` if that exists, and saves it there after each round."""

    def __init__(self, guard: Guard, state_file: str | Path | None, logger: logging.Logger, observe_only: bool) -> None:
        self.guard, self._logger, self._observe_only = guard, logger, observe_only
        self._state_file = None if state_file is None else Path(state_file).expanduser().absolute()
        if self._state_file:
            if self._state_file.exists():
                guard.load(self._state_file)
            guard.save(self._state_file)  # an unwritable path raises before any training

    def finish_review(self, round_review: RoundReview, aggregate: Aggregator | None = None) -> Review:
        """Finish the round and save the guard. If either raises, the guard and its verdict log are unchanged."""

        @atomic
        def finish_and_save(guard: Guard) -> Review:
            review = round_review.finish(aggregate=aggregate)
            if self._state_file:
                guard.save(self._state_file)
            return review

        return finish_and_save(self.guard)

    def log_review(self, review: Review, client_noun: str) -> None:
        """Log each rejection, clipped update and pending eviction. `client_noun` is the framework's term."""
        logger, rejection = self._logger, "would reject" if self._observe_only else "rejected"
        logger.info("fedward: accepted %d of %d replies", len(review.accepted), len(review.verdicts))
        for client, verdict in review.verdicts.items():
            if not verdict.accepted:
                logger.warning("fedward: %s %s %s: %s", rejection, client_noun, client, verdict.reason)
            elif "clip_factor" in verdict.evidence:
                logger.info("fedward: clipped %s %s: %s", client_noun, client, verdict.reason)
        for client in self.guard.pending:
            logger.warning("fedward: the eviction of %s %s awaits your approval", client_noun, client)
        for removal in review.removals:
            logger.warning("fedward: %s", removal)
        if review.note:
            logger.warning("fedward: %s", review.note)
