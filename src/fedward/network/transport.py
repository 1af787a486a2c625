"""Exchanges a round's messages on a background thread, so that a node serves others while it trains or scans."""

import asyncio
import threading
from collections.abc import Collection, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from fedward.network.client import Client, DeadlineError
from fedward.network.keys import PrivateKey
from fedward.network.protocol import FetchError, Message, NodeStatus
from fedward.network.roster import Address, Roster
from fedward.network.scheduler import MAX_TIMEOUT_FACTOR, MessageType, RoundScheduler
from fedward.network.server import Server

_FIRST_STATUS_TIMEOUT = 5
_DRAIN_POLL_INTERVAL = 0.1

Failures = dict[str, str]  # the reason for each member that did not deliver


class Transport:
    """Owns the event loop. Pass its coroutines to `run_coroutine`, from one thread."""

    def __init__(self, roster: Roster, key: PrivateKey, address: Address, round: int) -> None:
        self._name, self._deadline = key.certificate.name, roster.deadline
        self._neighbours, self._contacts = sorted(roster.graph[self._name]), roster.get_contacts(self._name)
        self._scheduler = RoundScheduler(self._neighbours, self._contacts, roster.deadline, round)
        self._status_tasks: dict[str, asyncio.Task[None]] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=f"fedward {self._name}", daemon=True)
        self._thread.start()
        try:
            self.run_coroutine(self._open_sockets(roster, key, address))
        except BaseException:
            self._stop_loop()
            raise

    def run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after KeyboardInterrupt

    def close(self) -> None:
        self.run_coroutine(self._close_sockets())
        self._stop_loop()

    async def choose_next_round(self, evicted: Collection[object]) -> int:
        if not self._status_tasks:
            self._announce_status()
            await asyncio.wait(self._status_tasks.values(), timeout=min(self._deadline, _FIRST_STATUS_TIMEOUT))
        return self._scheduler.choose_next_round(evicted)

    async def exchange_models(self, round: int, own: Message, max_bytes: int) -> tuple[dict[str, Message], Failures]:
        """Publish this node's model, and fetch each neighbour's."""
        self._scheduler.status = NodeStatus(round, busy=True)
        self._server.models.publish_round(round, {self._name: own})
        self._announce_status()
        messages, failures = await self._fetch_all("model", [(name, "") for name in self._neighbours], max_bytes)
        return {member: message for (member, _), message in messages.items()}, failures

    async def exchange_answers(
        self, own_answers: Mapping[str, Message], requests: Collection[tuple[str, str]], max_bytes: int
    ) -> tuple[dict[tuple[str, str], Message], Failures]:
        """Publish this node's answers, keyed by sender, and fetch one for each (witness, sender) in `requests`."""
        self._server.answers.publish_round(self._scheduler.status.round, own_answers)
        return await self._fetch_all("answer", requests, max_bytes)

    async def end_round(self, *, isolated: bool) -> None:
        self._scheduler.end_round(isolated=isolated)
        self._server.answers.publish_round(self._scheduler.status.round, {})  # in case the round failed early

    async def drain_requests(self) -> None:
        """Wait up to one deadline for the contacts to finish this node's last round."""

        async def wait_for_member(member: str) -> None:
            while self._scheduler.expects_requests_from(member):
                await self._client.exchange_status(member, self._deadline)
                await asyncio.sleep(_DRAIN_POLL_INTERVAL)

        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(wait_for_member, self._contacts)), self._deadline)

    async def _fetch_all(
        self, message_type: MessageType, requests: Collection[tuple[str, str]], max_bytes: int
    ) -> tuple[dict[tuple[str, str], Message], Failures]:
        """Fetch a message for each (member, sender). Requests to one member are sequential, within one timeout."""
        messages, failures = {}, {}

        async def fetch_from_member(member: str) -> None:
            if not (timeout := self._scheduler.get_timeout(message_type, member)):
                failures[member] = "it was late, and has not caught up"
                return
            end_time, has_delivered = self._loop.time() + MAX_TIMEOUT_FACTOR * timeout, False
            for sender in (sender for target, sender in requests if target == member):
                path = f"{message_type}/{self._scheduler.status.round}/{sender}".rstrip("/")
                try:
                    message = await self._client.fetch_message(member, path, max_bytes, timeout, end_time)
                    messages[member, sender], has_delivered = message, True
                except FetchError as error:
                    failures[member] = str(error)
                    if isinstance(error, DeadlineError):
                        self._scheduler.record_timeout(message_type, member)
                        return
            if has_delivered:
                self._scheduler.record_delivery(message_type, member)

        await asyncio.gather(*map(fetch_from_member, {member for member, _ in requests}))
        return dict(sorted(messages.items())), dict(sorted(failures.items()))

    def _announce_status(self) -> None:
        for member in self._contacts:
            if member not in self._status_tasks or self._status_tasks[member].done():
                self._status_tasks[member] = asyncio.create_task(self._client.exchange_status(member, self._deadline))

    async def _open_sockets(self, roster: Roster, key: PrivateKey, address: Address) -> None:
        self._server = Server(roster, key, self._scheduler)
        await self._server.listen(address)
        self._client = Client(roster, key, self._scheduler)

    async def _close_sockets(self) -> None:
        await self._server.close()
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in other_tasks:
            task.cancel()
        await asyncio.gather(*other_tasks, return_exceptions=True)
        await self._client.session.close()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
