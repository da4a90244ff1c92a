"""How a WebSocket client's turns reach the upstream: on a lane of its socket, or over HTTP where it has none."""

import asyncio

import aiohttp
from multidict import CIMultiDict

from foldline.codec import sse
from foldline.engine.ports import Answer
from foldline.errors import ApiError
from foldline.formats.responses import endpoints, frames, reply
from foldline.formats.responses.frames import CREATED, ERROR, Frame
from foldline.upstream.caller import Caller
from foldline.upstream.client import NETWORK_ERRORS, Upstream
from foldline.upstream.headers import Headers

_BUFFERED_FRAMES = 4_096  # past this the upstream's socket waits for the client
_FAILED_EVENT_SECONDS = 2  # how long `response.failed` may lag behind `error`


class SocketAnswer:
    """One response's frames, as server-sent events."""

    status, streamed = 200, True

    def __init__(self, timeout: float) -> None:
        self.headers: Headers = CIMultiDict()
        self.over = False  # its last frame has arrived
        self._frames: asyncio.Queue[bytes | None] = asyncio.Queue(_BUFFERED_FRAMES)
        self._timeout, self._created, self._erred = timeout, False, False

    @property
    def is_exhausted(self) -> bool:
        return self.over and self._frames.empty()

    async def put(self, frame: Frame) -> None:
        self._created |= frame.type == CREATED
        self._erred |= frame.type == ERROR
        self.over = frame.is_final or frame.refuses_request or (self._erred and not self._created)
        await self._frames.put(sse.wrap(frame.data))

    async def break_off(self) -> None:
        await self._frames.put(None)

    async def chunk(self) -> bytes:
        if self.is_exhausted:
            return b""
        first = await self._next() if self._frames.empty() else self._frames.get_nowait()
        frames = [first, *(self._frames.get_nowait() for _ in range(self._frames.qsize()))]
        self.over |= frames[-1] is None
        return b"".join(filter(None, frames))

    async def _next(self) -> bytes | None:
        try:
            async with asyncio.timeout(_FAILED_EVENT_SECONDS if self._erred else self._timeout):
                return await self._frames.get()
        except TimeoutError:
            if self._erred:
                return None
            raise ApiError(504, "upstream_timeout", "The upstream stopped answering.") from None

    read = trailing = chunk

    async def aclose(self) -> None:
        """A failed response's last event must not be taken for the next one's."""
        while self._erred and await self.chunk():
            pass


class SocketTransport:
    """One lane of the upstream's socket."""

    passes_ids = True

    def __init__(self, socket: aiohttp.ClientWebSocketResponse, upstream: Upstream) -> None:
        self._socket, self._upstream = socket, upstream
        self.request = b""  # the client's frame
        self.answer: SocketAnswer | None = None
        self.latest = ""  # the response that the upstream has cached for this lane
        self.current = ""  # the response that it is making or made last
        self.unasked: list[SocketAnswer] = []  # begun by steering

    def holds(self, response_id: str, stored: bool) -> bool:
        return stored or response_id == self.latest

    @property
    def is_idle(self) -> bool:
        return self.answer is None or self.answer.over

    @property
    def is_stuck(self) -> bool:
        """A response was given up on while the upstream may still be making it."""
        return not self.is_idle and self.answer not in self.unasked

    def expect(self) -> SocketAnswer:
        self.answer = SocketAnswer(self._upstream.timeout)
        return self.answer

    async def send(self, body: bytes | None) -> Answer:
        if self.unasked:
            return self.unasked.pop(0)
        answer = self.expect()
        try:
            async with asyncio.timeout(self._upstream.timeout):
                await self._socket.send_frame(body or self.request, aiohttp.WSMsgType.TEXT)
        except NETWORK_ERRORS as error:
            raise self._upstream.failure(error) from None
        return answer

    async def deliver(self, frame: Frame) -> bool:
        """False if no response is waiting for it."""
        if self.answer is None or self.answer.over:
            return False
        if frame.type == CREATED:
            self.current = frame.response_id
        elif frame.is_final or frame.type == ERROR:
            self.latest = "" if frame.is_failure else frame.response_id
        await self.answer.put(frame)
        return True


class _WarmUp(SocketAnswer):
    """Foldline's own answer to a warm-up, where the upstream has no socket to warm."""

    def __init__(self, model: str) -> None:
        super().__init__(0)
        self._frames.put_nowait(reply.as_stream(reply.own_response(model, [], 0, 0)))
        self.over = True


class BridgeTransport:
    """For an upstream with no WebSocket. It may keep no state either, so each turn carries its whole context."""

    passes_ids = False

    def __init__(self, caller: Caller) -> None:
        self._caller, self.request = caller, b""

    def holds(self, response_id: str, stored: bool) -> bool:
        return False

    async def send(self, body: bytes | None) -> Answer:
        body = body or self.request
        if warm_up := frames.warm_up_in(body):
            return _WarmUp(warm_up.model)
        marked = frames.envelope_if(body, b"responses_lite")
        headers = marked.own_call_headers(self._caller.seen, marked.model) if marked else {}
        return await self._caller.post(endpoints.CREATE, frames.over_http(body), headers)
