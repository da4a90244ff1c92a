"""One lane of a client's WebSocket: the way back to the client, and the steering that is under way."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from aiohttp import WSMsgType, web

from foldline.codec import jsonio, sse
from foldline.errors import ApiError
from foldline.formats import errors
from foldline.formats.items import Item
from foldline.formats.responses import frames
from foldline.formats.responses.frames import Frame
from foldline.responses.links import LaneMemory
from foldline.responses.websocket.transports import BridgeTransport, SocketTransport
from foldline.upstream.headers import Headers


@dataclass
class LaneSink:
    """Sends each event of an answer as a frame on one lane."""

    socket: web.WebSocketResponse
    lane: str
    shown: str = ""  # the id of the response that the client was last told of

    async def whole(self, status: int, headers: Headers, body: bytes) -> None:
        error = errors.error_in(jsonio.load_object(body))
        unexplained = ApiError(status, "upstream_error", f"The upstream answered {status}, with no stream.")
        await self.frame(
            frames.error_frame(status if status >= 400 else 502, error or errors.error_object(unexplained))
        )

    async def begin(self, status: int, headers: Headers) -> None:
        self.shown = ""

    async def send(self, events: bytes, *, last: bool = False) -> None:
        for event in sse.split(events):
            if (data := sse.data_of(event)).startswith(b"{"):
                self.shown = self.shown or Frame.read(data).response_id
                await self.frame(data)

    async def frame(self, data: bytes) -> None:
        await self.socket.send_frame(frames.on_lane(data, self.lane), WSMsgType.TEXT)


@dataclass
class Lane:
    """One `stream_id` of a connection. Its turns run one at a time, in order."""

    transport: SocketTransport | BridgeTransport
    sink: LaneSink
    memory: LaneMemory = field(default_factory=LaneMemory)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # fair, so first in, first out
    steers: deque[list[Item]] = field(default_factory=deque)  # sent, and not yet acknowledged
    queued: list[Item] = field(default_factory=list)  # accepted, for the next response
    asides: list[bytes] = field(default_factory=list)  # wait for the final event that they followed

    def note_steering(self, transport: SocketTransport, frame: Frame) -> bytes:
        """Accepted input joins the history upstream, so it must join Foldline's. Returns the frame for the client."""
        if frame.type == frames.STEER_ACCEPTED and self.steers:
            self.queued += self.steers.popleft()
        elif frame.type == frames.STEER_FAILED:
            lost = [item.fingerprint for item in frame.steering_input]
            if self.steers and [item.fingerprint for item in self.steers[0]] == lost:
                self.steers.popleft()
            else:
                self.queued = [item for item in self.queued if item.fingerprint not in lost]
        disguised = frame.steered == transport.current != self.sink.shown and self.sink.shown
        return frame.steering(self.sink.shown) if disguised else frame.data
