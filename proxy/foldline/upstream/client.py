"""The HTTP client for one configured upstream. Nothing in a request can choose another host."""

import asyncio
import warnings
import zlib
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import lru_cache, partial
from urllib.request import getproxies, proxy_bypass

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from foldline.codec import sse
from foldline.codec.compression import zstd
from foldline.errors import ApiError, ConfigError
from foldline.upstream.exchange import HttpExchange
from foldline.upstream.headers import Headers, relayed

Body = bytes | aiohttp.StreamReader | None
NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_SOCKET_BUFFER = 1 << 16
_NEVER_ADDED = ("accept", "accept-encoding", "user-agent", "content-type")
_CONNECT_SECONDS, _TRAILER_SECONDS = 15, 1
_INFLATE = partial(zlib.decompressobj, zlib.MAX_WBITS | 32)  # takes a gzip or a zlib header
_DECOMPRESSORS: dict[str, Callable[[], "zlib._Decompress | zstd.ZstdDecompressor"]] = {
    "gzip": _INFLATE,
    "deflate": _INFLATE,
    "zstd": zstd.ZstdDecompressor,
}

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


class HttpAnswer:
    """An answer whose body is yet to be read."""

    def __init__(self, upstream: "Upstream", exchange: HttpExchange, streams: bool) -> None:
        self._upstream, self._exchange = upstream, exchange
        self.status, self.headers = exchange.status, relayed(exchange.headers)
        # Some servers compress though they were asked not to.
        decompressor = _DECOMPRESSORS.get(self.headers.popall("content-encoding", [""])[0].lower())
        self._decompressor = decompressor() if decompressor else None
        kind = self.headers.get("content-type", "")
        self.streamed = self.status == 200 and ("event-stream" in kind or (streams and not kind))

    @property
    def is_exhausted(self) -> bool:
        return self._exchange.is_exhausted

    async def chunk(self) -> bytes:
        try:
            while (data := await self._exchange.read()) and self._decompressor:
                if len(data := self._decompressor.decompress(data, sse.MAX_FRAME_BYTES)) == sse.MAX_FRAME_BYTES:
                    raise _too_large()
                if data:
                    break
            return data
        except (*NETWORK_ERRORS, zlib.error, zstd.ZstdError, EOFError) as error:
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
        self.session = self._session()
        # The pool is asked for a connection with this, and adds any proxy's credential to its headers.
        self._route = aiohttp.ClientRequest(
            "GET",
            self.base,
            skip_auto_headers=_NEVER_ADDED,
            proxy=URL(self.proxy) if self.proxy else None,
            loop=asyncio.get_running_loop(),
        )

    def _session(self, *middlewares: aiohttp.ClientMiddlewareType) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=self._connector,
            connector_owner=False,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS, sock_read=self.timeout),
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
        if isinstance(error, TimeoutError):
            return ApiError(504, "upstream_timeout", f"The upstream {self.name} stopped answering.")
        return ApiError(502, "upstream_disconnected", f"The connection to {self.name} broke ({type(error).__name__}).")

    async def open(self, method: str, url: URL, headers: Headers, data: Body) -> aiohttp.ClientResponse:
        """A call that is passed on unread, in both directions."""
        request = self.session.request(method, url, headers=headers, data=data, allow_redirects=False, proxy=self.proxy)
        try:
            # aiohttp's own clock starts only once the body is written, and a large one may never be.
            may_block = isinstance(data, bytes) and len(data) > _SOCKET_BUFFER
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
