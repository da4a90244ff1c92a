"""The fake API's WebSocket mode: lanes that each run in order and remember only their latest response."""

import asyncio
import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from foldline.codec import jsonio
from foldline.simulator.rules import Refusal

_MOST_LANES = 32


@dataclass
class _Lane:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    latest: object = None


class Connection:
    def __init__(self, upstream, socket):
        self.upstream, self.socket = upstream, socket
        self._lanes = defaultdict(_Lane)
        self._running = []

    def cached(self, response_id):
        held = (lane.latest for lane in self._lanes.values())
        return next((kept for kept in held if kept and kept.response["id"] == response_id), None)

    def start(self, call):
        self._running.append(asyncio.create_task(self._serve(call)))

    def cancel(self):
        for task in self._running:
            task.cancel()

    async def _serve(self, call):
        try:
            self._check(call.body)
            await self._run(call, self._lanes[call.body.get("stream_id")])
        except Refusal as refusal:
            call.refusal = refusal
            await self._send(call, {"type": "error", "status": refusal.status, "error": refusal.error})
        except (asyncio.CancelledError, ConnectionError):
            call.cancelled = call.response.get("status") != "completed"

    def _check(self, frame):
        if frame.get("type") != "response.create":
            raise Refusal("Expected a JSON frame of type 'response.create'.", code="invalid_value", param="type")
        if frame.get("background"):
            raise Refusal("Unsupported parameter: 'background'.", code="unsupported_parameter", param="background")
        if frame.get("stream_id") not in self._lanes and len(self._lanes) >= _MOST_LANES:
            raise Refusal("Too many streams.", code="websocket_stream_limit_reached", param="stream_id")

    async def _run(self, call, lane):
        numbers = itertools.count()
        async with lane.turn:
            try:
                async for event in self.upstream.run(call):
                    await self._send(call, event | {"sequence_number": next(numbers)})
            finally:
                lane.latest = call.kept  # None after a failure, which evicts the one before

    async def _send(self, call, event):
        lane = {"stream_id": call.body["stream_id"]} if call.body.get("stream_id") else {}
        await self.socket.send_str(jsonio.dumps(event | lane).decode())
