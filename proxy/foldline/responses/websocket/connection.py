"""The WebSocket door. Each `response.create` goes through the engine, in order on its lane; other frames pass."""

import asyncio
from contextlib import suppress

import aiohttp
from aiohttp import WSMsgType, web
from multidict import CIMultiDict

from foldline.context import clients
from foldline.engine.engine import own_fault, refuse
from foldline.engine.orders import MANUAL_HEADER
from foldline.errors import ApiError, UnreadableError
from foldline.formats.responses import endpoints, frames
from foldline.formats.responses.format import RESPONSES
from foldline.formats.responses.frames import Frame, warm_up_in
from foldline.responses.api import ResponsesApi
from foldline.responses.links import LaneMemory, SocketTurn
from foldline.responses.websocket.lanes import Lane, LaneSink
from foldline.responses.websocket.transports import BridgeTransport, SocketTransport
from foldline.upstream import websockets
from foldline.upstream.caller import Caller
from foldline.upstream.client import HandshakeRefusedError

_MOST_LANES, _MOST_WAITING = 32, 64
_NO_WEBSOCKET = (400, 404, 405, 426, 501)


class Connection:
    """One client's socket (the near one), with the upstream's (the far one) if it has WebSocket mode."""

    def __init__(self, api: ResponsesApi, caller: Caller, door: str) -> None:
        self._api, self._caller, self._door = api, caller, door
        self._lanes: dict[str, Lane] = {}
        self._memories: list[LaneMemory] = []
        self._turns: set[asyncio.Task[None]] = set()
        self._far: aiohttp.ClientWebSocketResponse | None = None

    async def serve(self, request: web.Request) -> web.WebSocketResponse:
        headers = CIMultiDict[str]()
        try:
            self._far, headers = await websockets.connect(self._caller, endpoints.CREATE)
        except (HandshakeRefusedError, ApiError) as error:
            if error.status not in _NO_WEBSOCKET:
                raise
        if clients.is_codex(self._caller.seen):
            # A socket has one set of headers, so Codex is told now what a checkpoint would tell it.
            headers.update(clients.REASONING_COUNTED)
        self._near = websockets.accepting(self._far, headers)
        listening = asyncio.create_task(self._listen(self._far)) if self._far is not None else None
        try:
            await self._near.prepare(request)
            async for message in self._near:
                if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    await self._from_client(message.data.encode() if message.type is WSMsgType.TEXT else message.data)
        finally:
            tasks = [*self._turns, *filter(None, [listening])]
            for task in tasks:
                task.cancel()
            await asyncio.shield(asyncio.gather(*tasks, self._hang_up(), return_exceptions=True))
        return self._near

    async def _hang_up(self) -> None:
        if self._far is not None:
            await self._far.close()

    async def drain(self) -> None:
        """Lets running responses finish, then asks the client to reconnect."""
        while self._turns:
            await asyncio.wait(self._turns)
        if hasattr(self, "_near") and self._near.prepared:
            await self._near.close(code=aiohttp.WSCloseCode.GOING_AWAY)

    async def _from_client(self, data: bytes) -> None:
        frame = Frame.read(data, trusted=False)
        if frame.type == frames.CREATE:
            if len(self._turns) >= _MOST_WAITING or (frame.lane not in self._lanes and len(self._lanes) > _MOST_LANES):
                text = f"A WebSocket may have {_MOST_LANES} lanes and {_MOST_WAITING} requests waiting."
                return await self._refuse(frame.lane, "too_many_requests", text)
            return self._begin_turn(self._lane(frame.lane), data)
        if not frame.type:
            return await self._refuse(frame.lane, "invalid_frame", "A frame must be a JSON object with a type.")
        if self._far is None:
            return await self._refuse(frame.lane, "invalid_frame", f"This upstream takes only {frames.CREATE}.")
        if frame.type == frames.STEER:
            for lane in self._lanes.values():
                if lane.sink.shown == frame.steered and isinstance(lane.transport, SocketTransport):
                    lane.steers.append(frame.steering_input)
                    data = data if lane.transport.current == frame.steered else frame.steering(lane.transport.current)
        with suppress(ConnectionError):  # the listener tells the client
            await self._far.send_frame(data, WSMsgType.TEXT)
        return None

    async def _refuse(self, lane: str, code: str, text: str) -> None:
        await refuse(LaneSink(self._near, lane), RESPONSES, ApiError(400, code, text))

    def _lane(self, name: str) -> Lane:
        if name not in self._lanes:
            transport = (
                BridgeTransport(self._caller)
                if self._far is None
                else SocketTransport(self._far, self._caller.upstream)
            )
            self._memories.append(LaneMemory(neighbours=self._memories))
            self._lanes[name] = Lane(transport, LaneSink(self._near, name), self._memories[-1])
        return self._lanes[name]

    def _begin_turn(self, lane: Lane, data: bytes | None) -> None:
        task = asyncio.create_task(self._turn(lane, data))
        self._turns.add(task)
        task.add_done_callback(self._turns.discard)

    async def _turn(self, lane: Lane, data: bytes | None) -> None:
        """`data` is None for a response that steering began."""
        async with lane.turn:
            lane.transport.request = data or frames.successor_request(lane.transport.request, lane.sink.shown)
            turn = SocketTurn(lane.transport, lane.memory, lane.queued, is_under_way=not data)
            latest, lane.queued = lane.memory.latest, []
            with suppress(ConnectionError):
                try:
                    await self._api.respond(
                        self._door, self._caller, lane.transport.request, lane.transport, lane.sink, turn
                    )
                except UnreadableError:
                    await self._refuse(lane.sink.lane, "invalid_frame", "Foldline could not read this frame as JSON.")
                except ConnectionError:
                    raise
                except Exception as error:
                    await refuse(lane.sink, RESPONSES, own_fault(error))
                if lane.memory.latest == latest:  # as upstream, a failed turn evicts the response before it
                    lane.memory.latest, lane.memory.chain = "", None
                while lane.asides:
                    await lane.sink.frame(lane.asides.pop(0))
            if MANUAL_HEADER in self._caller.seen and not warm_up_in(lane.transport.request):  # once, not at each turn
                seen = CIMultiDict(self._caller.seen)
                del seen[MANUAL_HEADER]
                self._caller = self._caller._replace(seen=seen)
            if isinstance(lane.transport, SocketTransport) and lane.transport.is_stuck:
                await self._hang_up()  # its late events would be taken for the next response's

    async def _listen(self, far: aiohttp.ClientWebSocketResponse) -> None:
        with suppress(ConnectionError):
            async for message in far:
                if message.type is WSMsgType.TEXT:
                    await self._from_upstream(Frame.read(message.data.encode()))
        for lane in self._lanes.values():
            if isinstance(lane.transport, SocketTransport) and lane.transport.answer:
                await lane.transport.answer.break_off()
        if self._turns:
            await asyncio.wait(self._turns)
        await self._near.close(code=websockets.passed_on(far.close_code))

    async def _from_upstream(self, frame: Frame) -> None:
        lane = self._lanes.get(frame.lane)
        if not (lane and isinstance(lane.transport, SocketTransport)):
            return await self._near.send_frame(frame.data, WSMsgType.TEXT)
        if frame.is_aside:
            data = lane.note_steering(lane.transport, frame)
            if lane.turn.locked() and lane.transport.answer and lane.transport.answer.over:
                return lane.asides.append(data)
            return await lane.sink.frame(data)
        if frame.type == frames.CREATED and lane.queued and lane.transport.is_idle:
            lane.transport.unasked.append(lane.transport.expect())
            self._begin_turn(lane, None)
        if not await lane.transport.deliver(frame):
            await lane.sink.frame(frame.data)
        return None
