"""The HTTPS client that fetches messages from other members, within size limits and timeouts."""

import asyncio
import re
import ssl
from functools import cache

import aiohttp

from fedward.network.keys import PrivateKey
from fedward.network.protocol import PATH_PREFIX, SIGNATURE_HEADER, FetchError, Message, NodeStatus
from fedward.network.roster import Roster
from fedward.network.scheduler import RoundScheduler

_MIN_RETRY_DELAY, _MAX_RETRY_DELAY = 0.05, 1.0
_STATUS_REASONS = {
    400: "it runs another version of Fedward",
    403: "its roster lists different neighbours from this node's",
    404: "it has no such model",
    410: "it has advanced to a later round",
}


class UnreachableError(FetchError):
    """The connection failed before a response began, so the request can be retried."""


class DeadlineError(FetchError):
    """The timeout expired."""


class Client:
    """Runs on the transport's event loop."""

    def __init__(self, roster: Roster, key: PrivateKey, scheduler: RoundScheduler) -> None:
        self._members, self._scheduler = roster.members, scheduler
        # Each member's TLS context trusts only that member's certificate.
        self._get_context = cache(lambda name: key.create_tls_context([roster.members[name].certificate], server=False))
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def exchange_status(self, member: str, timeout: float) -> None:
        try:
            await asyncio.wait_for(self._send_request(member, "status", 0), timeout)
        except (FetchError, TimeoutError):
            self._scheduler.statuses.pop(member, None)

    async def fetch_message(self, member: str, path: str, max_bytes: int, timeout: float, end_time: float) -> Message:
        """Poll `path` for `timeout` seconds. The timeout restarts while `member` is busy, until `end_time`."""
        loop, statuses = asyncio.get_running_loop(), self._scheduler.statuses
        failure_count, reason = 0, ""  # of consecutive connection failures
        try:
            async with asyncio.timeout_at(min(loop.time() + timeout, end_time)) as timer:
                while True:
                    try:
                        if message := await self._send_request(member, path, max_bytes):
                            return message
                        failure_count = 0
                        if member in statuses and statuses[member].busy and not timer.expired():
                            timer.reschedule(min(loop.time() + timeout, end_time))
                    except UnreachableError as error:
                        statuses.pop(member, None)
                        failure_count, reason = failure_count + 1, str(error)
                        if failure_count > 1 and not self._scheduler.waits_for_all:
                            raise
                    await asyncio.sleep(min(_MIN_RETRY_DELAY * (1 + failure_count), _MAX_RETRY_DELAY))
        except TimeoutError:
            raise DeadlineError(reason if failure_count else "it missed the deadline") from None

    async def _send_request(self, member: str, path: str, max_bytes: int) -> Message | None:
        """Return None if `member` has no message yet."""
        address, headers = self._members[member].address, self._scheduler.status.to_headers()
        url, context = f"https://{address}{PATH_PREFIX}/{path}", self._get_context(member)
        try:
            response = await self.session.get(url, ssl=context, headers=headers, allow_redirects=False)
        except aiohttp.ClientConnectorCertificateError:
            raise UnreachableError(f"the server at {address} does not have its key") from None
        except (aiohttp.ClientConnectorError, ValueError):  # an invalid host name raises ValueError
            raise UnreachableError(f"it cannot be reached at {address}") from None
        except (aiohttp.ClientConnectionError, OSError):
            raise UnreachableError("it dropped the connection: it stopped, or its roster lacks this node") from None
        except aiohttp.ClientError:
            raise FetchError("its response is not HTTP") from None
        async with response:
            if status := NodeStatus.from_headers(response.headers):
                self._scheduler.statuses[member] = status
            if response.status in (202, 204, 429):
                return None
            if response.status != 200:
                raise FetchError(_STATUS_REASONS.get(response.status, f"it returned HTTP status {response.status}"))
            return await _read_message(response, max_bytes)


async def _read_message(response: aiohttp.ClientResponse, max_bytes: int) -> Message:
    size, signature = response.headers.get("Content-Length", ""), response.headers.get(SIGNATURE_HEADER, "")
    if not re.fullmatch("[0-9]{1,20}", size):
        raise FetchError("its response has no valid Content-Length")
    if int(size) > max_bytes:
        raise FetchError(f"its message of {int(size):,} bytes is over the limit of {max_bytes:,}")
    try:
        body = await response.content.readexactly(int(size))
    except (aiohttp.ClientError, EOFError, ssl.SSLError, ConnectionError):
        raise FetchError("its message was truncated") from None
    return Message(body, bytes.fromhex(signature) if re.fullmatch("[0-9a-f]{128}", signature) else b"")
