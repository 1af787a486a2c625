"""The HTTPS server that serves a node's models and answers to the members that are authorised to read them."""

import asyncio
import logging
import re
import time
from collections import defaultdict

from aiohttp import web
from aiohttp.http import HttpProcessingError

from fedward.core.errors import FedwardError
from fedward.network.keys import PrivateKey
from fedward.network.message_cache import MessageCache
from fedward.network.protocol import PATH_PREFIX, ROUND_PATTERN, SIGNATURE_HEADER, Message, NodeStatus
from fedward.network.roster import Address, Roster
from fedward.network.scheduler import MAX_TIMEOUT_FACTOR, RoundScheduler

# Limits per member.
MAX_REQUESTS_PER_SECOND = 100
MAX_REQUEST_BURST = 300
MAX_CONNECTIONS = 8

_HANDSHAKE_TIMEOUT = 20
_MAX_LONG_POLL_SECONDS = 10
_CHUNK_BYTES = 2**18
_PATH = re.compile(rf"{PATH_PREFIX}/(?:status|model/({ROUND_PATTERN})|answer/({ROUND_PATTERN})/([^/]+))")

_logger = logging.getLogger(__name__)
# A malformed request gets status 400, and must not also flood the log with tracebacks.
_logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


class Server(web.Server):
    """Runs on the transport's event loop."""

    def __init__(self, roster: Roster, key: PrivateKey, scheduler: RoundScheduler) -> None:
        super().__init__(
            self._handle_request,
            handler_cancellation=True,
            logger=_logger,
            access_log=None,
            auto_decompress=False,
            lingering_time=0,  # the body of a rejected request is not drained
            read_bufsize=2**12,
            max_line_size=2**10,
            max_field_size=2**10,
        )
        self._roster, self._scheduler, self._name = roster, scheduler, key.certificate.name
        self.models, self.answers = MessageCache(scheduler.status.round), MessageCache(scheduler.status.round)
        certificates = [roster.members[name].certificate for name in roster.get_contacts(self._name)]
        self._tls_context = key.create_tls_context(certificates, server=True)
        self._names_by_certificate = {certificate.der: certificate.name for certificate in certificates}
        self._transports: dict[str, list[asyncio.Transport]] = defaultdict(list)
        self._bucket_full_times: dict[str, float] = {}  # when each member's token bucket is full again

    async def listen(self, address: Address) -> None:
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                self, *address, ssl=self._tls_context, ssl_handshake_timeout=_HANDSHAKE_TIMEOUT
            )
        except (OSError, UnicodeError) as error:
            raise FedwardError(f"cannot listen on {address}: {error}") from None

    async def close(self) -> None:
        self._listener.close()
        self._names_by_certificate = {}  # rejects connections whose handshake is in progress
        for transports in self._transports.values():
            for transport in transports:
                transport.abort()
        await self.shutdown(1)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if (member := self._identify_member(transport)) is None:
            transport.abort()
            return
        # Closing the oldest connection keeps stale ones from locking out a member that crashed.
        self._transports[member] = [*(other for other in self._transports[member] if not other.is_closing()), transport]
        if len(self._transports[member]) > MAX_CONNECTIONS:
            self._transports[member].pop(0).abort()

    def _identify_member(self, transport: asyncio.Transport | None) -> str | None:
        # Only the roster's exact certificate matches, not one that a member issued for another name.
        tls = transport and transport.get_extra_info("ssl_object")
        return self._names_by_certificate.get(tls.getpeercert(binary_form=True)) if tls else None

    def _consume_rate_token(self, member: str) -> bool:
        now = time.monotonic()
        full_time = max(now, self._bucket_full_times.get(member, now)) + 1 / MAX_REQUESTS_PER_SECOND
        if is_allowed := full_time <= now + MAX_REQUEST_BURST / MAX_REQUESTS_PER_SECOND:
            self._bucket_full_times[member] = full_time
        return is_allowed

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        message = await self._route_request(request)
        headers = self._scheduler.status.to_headers()
        if isinstance(message, int):
            empty_response = web.Response(status=message, headers=headers)
            if message in (400, 413):
                empty_response.force_close()
            return empty_response
        response = web.StreamResponse(headers={**headers, SIGNATURE_HEADER: message.signature.hex()})
        response.content_length = len(message.body)
        try:
            # Chunks and a timeout keep a slow reader from holding a copy of the body, or an expired model.
            async with asyncio.timeout(MAX_TIMEOUT_FACTOR * self._roster.deadline):
                await response.prepare(request)
                for offset in range(0, len(message.body), _CHUNK_BYTES):
                    await response.write(message.body[offset : offset + _CHUNK_BYTES])
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
        return response

    async def _route_request(self, request: web.BaseRequest) -> Message | int:
        """Return the requested message, or else an HTTP status."""
        if (member := self._identify_member(request.transport)) is None:
            return 403
        if not self._consume_rate_token(member):
            return 429
        if request.body_exists:
            return 413
        if request.method != "GET" or not (match := _PATH.fullmatch(request.raw_path)):
            return 400
        if status := NodeStatus.from_headers(request.headers):
            self._scheduler.statuses[member] = status
        model_round, answer_round, sender = match[1], match[2], match[3] or self._name
        if not (model_round or answer_round):
            return 204
        if not self._roster.graph.has_edge(member, sender):
            return 403
        cache = self.models if model_round else self.answers
        timeout = min(self._roster.deadline / 4, _MAX_LONG_POLL_SECONDS)
        return await cache.get_message(member, int(model_round or answer_round), sender, timeout)
