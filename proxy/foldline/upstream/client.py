"""The HTTP client for one configured upstream. Nothing in a request can choose another host."""

import asyncio
import warnings
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, suppress
from functools import cached_property, lru_cache, partial
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp import compression_utils
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict
from yarl import URL

from foldline.codec import sse
from foldline.errors import ApiError, ConfigError
from foldline.upstream.exchange import SOCKET_BUFFER, HttpExchange
from foldline.upstream.headers import Headers, relayed

Body = bytes | aiohttp.StreamReader | None
NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_NEVER_ADDED = ("accept", "accept-encoding", "user-agent", "content-type")
_CONNECT_SECONDS, _TRAILER_SECONDS = 15, 1
_SETUP_SECONDS = 60  # for all that comes before a request: the name's lookup, any proxy's tunnel, and TLS
_ENCODINGS = ("gzip", "deflate", "zstd", "br")
_PACKED_BYTES, _UNPACKED_BYTES = 1 << 13, 1 << 18  # at a time. aiohttp limits the members in what it is given at once.

# It warns that a body of bytes may block the loop, but wrapping one would only add copies.
warnings.filterwarnings("ignore", "Sending a large body directly", ResourceWarning)


def parse_base(url: str) -> URL:
    try:
        base = URL(url)
    except ValueError:
        base = URL()
    if base.scheme not in ("http", "https") or not base.host:
        raise ConfigError("--upstream must be an http or https URL, such as https://api.openai.com/v1")
    if base.user or base.password:
        raise ConfigError("--upstream must hold no credential: each client sends its own")
    return base


class HandshakeRefusedError(Exception):
    """The upstream's own refusal of a WebSocket. Clients read its body and headers, so it is passed on whole."""

    def __init__(self, status: int, headers: Headers, body: bytes) -> None:
        super().__init__(status)
        self.status, self.headers, self.body = status, headers, body


def _no_websocket(status: int) -> ApiError:
    return ApiError(426, "websocket_refused", f"The upstream answered {status} and opened no WebSocket.")


def _too_large() -> ApiError:
    return ApiError(502, "upstream_answer_too_large", "The upstream's answer is past Foldline's size limit.")


async def _whole(chunk: Callable[[], Awaitable[bytes]]) -> bytes:
    body = bytearray()
    while more := await chunk():
        body += more
        if len(body) > sse.MAX_FRAME_BYTES:
            raise _too_large()
    return bytes(body)


def _decompressor(encoding: str, start: bytes) -> compression_utils.DecompressionBaseHandler:
    if encoding == "br":
        return compression_utils.BrotliDecompressor()
    if encoding == "zstd":
        return compression_utils.ZSTDDecompressor()
    return compression_utils.ZLibDecompressor(encoding, suppress_deflate_header=start[0] & 0xF != 8)


class _Decompressed:
    """A compressed body, in pieces of bounded size however tightly it is packed."""

    def __init__(self, exchange: HttpExchange, encoding: str) -> None:
        self._exchange, self._encoding = exchange, encoding
        self._decompressor: compression_utils.DecompressionBaseHandler | None = None
        self._pieces: Iterator[bytes] = iter(())

    async def read(self) -> bytes:
        await asyncio.sleep(0)  # one read from the network can hold many pieces, and other requests must run
        while not (piece := next(self._pieces, b"")) and (data := await self._exchange.read()):
            self._pieces = filter(None, self._unpack(data))
        return piece

    def _unpack(self, data: bytes) -> Iterator[bytes]:
        try:
            self._decompressor = self._decompressor or _decompressor(self._encoding, data)
            for at in range(0, len(data), _PACKED_BYTES):
                yield self._decompressor.decompress_sync(data[at : at + _PACKED_BYTES], _UNPACKED_BYTES)
                while self._decompressor.data_available:
                    yield self._decompressor.decompress_sync(b"", _UNPACKED_BYTES)
        except Exception:  # each library has errors of its own, and Brotli's may not be installed
            raise aiohttp.ClientPayloadError("the answer doesn't decompress") from None


class _PooledProtocol(ResponseHandler):
    """While reading is paused, uvloop's TLS reads ahead, and drops what it holds if it comes to the connection's end.

    So it is stopped as soon as it holds anything.
    """

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if hasattr(transport, "set_read_buffer_limits") and not transport.is_closing():
            transport.set_read_buffer_limits(high=1, low=0)


class HttpAnswer:
    """An answer whose body is yet to be read."""

    def __init__(self, upstream: "Upstream", exchange: HttpExchange, streams: bool) -> None:
        self._upstream, self._exchange = upstream, exchange
        self.status, self.headers = exchange.status, relayed(exchange.headers)
        # Some servers compress though they were asked not to.
        encoding = self.headers.popall("content-encoding", [""])[0].lower()
        self._body = _Decompressed(exchange, encoding) if encoding in _ENCODINGS else exchange
        kind = self.headers.get("content-type", "")
        self.streamed = self.status == 200 and ("event-stream" in kind or (streams and not kind))

    @property
    def is_exhausted(self) -> bool:
        return self._body is self._exchange and self._exchange.is_exhausted

    async def chunk(self) -> bytes:
        try:
            return await self._body.read()
        except NETWORK_ERRORS as error:
            raise self._upstream.failure(error) from None

    async def trailing(self) -> bytes:
        if not self.is_exhausted:
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_TRAILER_SECONDS):
                    return await self.chunk()
        return b""

    async def read(self) -> bytes:
        return await _whole(self.chunk)

    async def aclose(self) -> None:
        self._exchange.close()


class Upstream:
    """One API's base URL, with its pool of connections."""

    def __init__(self, url: str, timeout: float) -> None:
        self.base, self.timeout = parse_base(url), timeout
        self.name = str(self.base.with_query(None)).rstrip("/")
        self.url = lru_cache(64)(self._url)
        # Read once: aiohttp's own `trust_env` looks at the environment and at .netrc on each request.
        local = self.base.host in ("localhost", "127.0.0.1", "::1") or proxy_bypass(self.base.host or "")
        self.proxy = None if local else getproxies().get(self.base.scheme)
        self._connector = aiohttp.TCPConnector(limit=0)
        self._connector._factory = partial(_PooledProtocol, asyncio.get_running_loop())  # type: ignore[assignment]
        self.session = self._session()

    @cached_property
    def _route(self) -> aiohttp.ClientRequest:
        """The pool is asked for a connection with this, and adds any proxy's credential to its headers."""
        try:
            proxy = URL(self.proxy) if self.proxy else None
        except ValueError:
            raise aiohttp.InvalidURL("the proxy's") from None
        loop = asyncio.get_running_loop()
        return aiohttp.ClientRequest("GET", self.base, skip_auto_headers=_NEVER_ADDED, proxy=proxy, loop=loop)

    def _session(self, *middlewares: aiohttp.ClientMiddlewareType) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=self._connector,
            connector_owner=False,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(
                connect=min(self.timeout, _SETUP_SECONDS), sock_connect=_CONNECT_SECONDS, sock_read=self.timeout
            ),
            skip_auto_headers=_NEVER_ADDED,
            max_field_size=1 << 16,
            middlewares=middlewares,
        )

    async def close(self) -> None:
        await self.session.close()
        await self._connector.close()

    def _url(self, path: str, query: str = "") -> URL:
        """`path` and `query` are percent-encoded already. A path with a leading slash starts at the host's root."""
        query = "&".join(filter(None, [self.base.raw_query_string, query]))

        start = str(self.base.origin()) if path.startswith("/") else f"{self.name}/"
        return URL(start + path + (f"?{query}" if query else ""), encoded=True)

    def failure(self, error: Exception) -> ApiError:
        """What the client is told of one of NETWORK_ERRORS."""
        if isinstance(error, aiohttp.ClientConnectorError):
            cause = error.os_error.strerror or type(error.os_error).__name__
            return ApiError(502, "upstream_unreachable", f"Foldline can't reach {self.name}: {cause}")
        if isinstance(error, aiohttp.ClientHttpProxyError):
            cause = f"the network's proxy answered {error.status}"
            return ApiError(502, "upstream_unreachable", f"Foldline can't reach {self.name}: {cause}")
        if isinstance(error, TimeoutError):
            return ApiError(504, "upstream_timeout", f"The upstream {self.name} stopped answering.")
        return ApiError(502, "upstream_disconnected", f"The connection to {self.name} broke ({type(error).__name__}).")

    async def open(self, method: str, url: URL, headers: Headers, data: Body) -> aiohttp.ClientResponse:
        """A call that is passed on unread, in both directions."""
        request = self.session.request(method, url, headers=headers, data=data, allow_redirects=False, proxy=self.proxy)
        try:
            # aiohttp's own clock starts only once the body is written, and a large one may never be.
            may_block = isinstance(data, bytes) and len(data) > SOCKET_BUFFER
            return await (self._in_time(request) if may_block else request)
        except NETWORK_ERRORS as error:
            raise self.failure(error) from None

    async def open_socket(
        self, url: URL, headers: Headers, protocols: list[str], most_bytes: int
    ) -> tuple[aiohttp.ClientWebSocketResponse, Headers]:
        """A WebSocket, and the headers that it was accepted with. Raises HandshakeRefusedError or ApiError."""
        answered: Headers = CIMultiDict()

        async def watch(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
            response = await send(request)
            answered.extend(relayed(response.headers))
            if response.status == 101:
                return response
            with closing(response):
                if response.status < 400:  # `ws_connect` would follow a redirect to any host, credential and all
                    raise _no_websocket(response.status)
                raise HandshakeRefusedError(response.status, answered, await _whole(response.content.readany))

        try:
            # `ws_connect` shows its response only to a session's middleware. The socket outlives the session.
            async with self._session(watch) as session:
                socket = await session.ws_connect(
                    url, headers=headers, protocols=protocols, max_msg_size=most_bytes, proxy=self.proxy
                )
        except aiohttp.WSServerHandshakeError as error:
            raise _no_websocket(error.status) from None
        except NETWORK_ERRORS as error:
            raise self.failure(error) from None
        return socket, answered

    async def _in_time(self, request: Awaitable[aiohttp.ClientResponse]) -> aiohttp.ClientResponse:
        async with asyncio.timeout(self.timeout):
            return await request

    async def call(self, method: str, url: URL, headers: Headers, body: bytes | None, *, streams: bool) -> HttpAnswer:
        """A call whose answer Foldline reads."""
        try:
            try:
                exchange = await self._exchange(method, url, headers, body)
            except aiohttp.ServerDisconnectedError:
                if method == "POST":
                    raise
                exchange = await self._exchange(method, url, headers, body)  # a pooled connection may have just closed
        except NETWORK_ERRORS as error:
            raise self.failure(error) from None
        return HttpAnswer(self, exchange, streams)

    async def _exchange(self, method: str, url: URL, headers: Headers, body: bytes | None) -> HttpExchange:
        exchange = HttpExchange(await self._connector.connect(self._route, [], self.session.timeout), self.timeout)
        try:
            sent = self._route.headers.copy()
            sent.extend(headers)
            sent["accept-encoding"] = "identity"
            if body is not None or method == "POST":
                sent["content-length"] = str(len(body or b""))
            target = str(url) if self.proxy and url.scheme == "http" else url.raw_path_qs
            await exchange.send(method, target, sent, body or b"")
        except BaseException:
            exchange.close()
            raise
        return exchange
