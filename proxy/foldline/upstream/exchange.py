"""One HTTP request and its answer, on a connection borrowed from aiohttp's pool.

aiohttp still connects, through TLS and any proxy, and keeps the connections. Its session is passed over because it
costs as much as all of Foldline's own work on a step, and runs Python for each event of a stream. llhttp doesn't.
"""

import asyncio

import httptools
from aiohttp import ClientPayloadError, ServerDisconnectedError
from aiohttp.connector import Connection
from multidict import CIMultiDict

from foldline.upstream.headers import Headers, blank_controls

_MOST_HEAD_BYTES = 1 << 20
_MOST_UNREAD_BYTES = 1 << 18  # past this, a slow client holds the upstream back
# Events that come faster than this are read in batches, since a read and a write for each would take a whole core.
_BURST_EVENTS, _BURST_SECONDS = 16, 0.001
SOCKET_BUFFER = 1 << 16  # a larger body may have to wait for the upstream to read it


class HttpExchange(asyncio.Protocol):
    """It holds the connection until the answer is complete, or `close` is called. Its `on_` methods are llhttp's."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        if not (transport := connection.transport) or transport.is_closing():
            connection.close()
            raise ServerDisconnectedError
        self.status = 0
        self.headers: Headers = CIMultiDict()
        self._connection, self._transport, self._timeout = connection, transport, timeout
        self._pooled_protocol = self._transport.get_protocol()
        self._loop = asyncio.get_running_loop()
        self._unread: list[bytes] = []
        self._unread_bytes = self._burst_events = 0
        self._burst_end = 0.0
        self._waiter: asyncio.Future[None] | None = None
        self._error: Exception | None = None
        self._is_complete = self._is_reusable = self._has_no_body = self._is_large = False
        self.on_body = self._unread.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        # As lenient with servers as aiohttp's own client is.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    async def send(self, method: str, target: str, headers: Headers, body: bytes) -> None:
        """Returns once the answer's headers have come, even if the upstream hasn't taken the whole body."""
        lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers.items()), "\r\n"]
        head = "\r\n".join(lines).encode(errors="surrogateescape")
        if not head.count(b"\n") == head.count(b"\r") == len(lines):
            raise ValueError("a header holds a line break")
        self._has_no_body, self._is_large = method == "HEAD", len(body) > SOCKET_BUFFER
        self._transport.set_protocol(self)
        self._transport.writelines([head, body] if body else [head])  # asyncio never finishes writing an empty piece
        while not self.status:
            await self._progress()

    @property
    def is_exhausted(self) -> bool:
        return self._is_complete and not self._unread

    async def read(self) -> bytes:
        """All of the body that has come since the last call. Empty at its end."""
        while not (self._unread or self._is_complete):
            await self._progress()
        data = b"".join(self._unread)
        self._unread.clear()
        if self._unread_bytes > _MOST_UNREAD_BYTES:
            self._resume()
        self._unread_bytes = 0
        return data

    def close(self) -> None:
        """The connection goes back to the pool only if nothing is left on it, in either direction."""
        if self._parser:
            self._parser = None  # it refers back to this object
            if not self._transport.is_closing():
                self._transport.set_protocol(self._pooled_protocol)
                if self._is_reusable and not self._transport.get_write_buffer_size():
                    self._transport.resume_reading()
                    self._connection.release()
                    return
                self._transport.abort()
            self._connection.close()

    def data_received(self, data: bytes) -> None:
        if not self._parser:
            return
        events = len(self._unread)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._is_reusable = False
            self._fail(ClientPayloadError("the answer isn't valid HTTP"))
            return
        self._unread_bytes += len(data)
        if self._is_complete:
            self.close()
        elif self.status:
            self._pace(len(self._unread) - events)
        elif self._unread_bytes > _MOST_HEAD_BYTES:
            self._fail(ClientPayloadError("the answer's headers are too long"))
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._pooled_protocol.connection_lost(exc)
        is_framed = "content-length" in self.headers or "chunked" in self.headers.get("transfer-encoding", "").lower()
        self._is_complete |= bool(self.status) and not (exc or is_framed or self._error)
        self._fail(ServerDisconnectedError())

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise ClientPayloadError("a second answer to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # a trailer is dropped
            text = blank_controls(value.decode(errors="surrogateescape")).strip(" \t")
            self.headers.add(name.decode(errors="surrogateescape"), text)

    def on_headers_complete(self) -> None:
        if self._parser and (status := self._parser.get_status_code()) >= 200:
            self.status, self._is_complete = status, self._has_no_body
        else:
            self.headers.clear()  # the real answer follows

    def on_message_complete(self) -> None:
        if self.status and self._parser:
            # A refusal may leave the body unread, in buffers that the transport doesn't count: TLS's and the kernel's.
            may_be_clogged = self._is_large and self.status >= 300
            self._is_complete, self._is_reusable = True, self._parser.should_keep_alive() and not may_be_clogged

    def _pace(self, events: int) -> None:
        if (now := self._loop.time()) > self._burst_end:
            self._burst_end, self._burst_events = now + _BURST_SECONDS, 0
        self._burst_events += events
        if self._unread and self._unread_bytes > _MOST_UNREAD_BYTES:
            self._transport.pause_reading()
        elif self._burst_events > _BURST_EVENTS:
            self._transport.pause_reading()
            self._loop.call_later(_BURST_SECONDS, self._resume)

    def _resume(self) -> None:
        if self._parser and not self._transport.is_closing():
            self._transport.resume_reading()

    async def _progress(self) -> None:
        if self._error:
            raise self._error
        self._waiter = self._loop.create_future()
        silence = self._loop.call_later(self._timeout, self._fail, TimeoutError())
        try:
            await self._waiter
        finally:
            silence.cancel()

    def _fail(self, error: Exception) -> None:
        """What has come is still read first."""
        self._error = self._error or error
        self.close()
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
