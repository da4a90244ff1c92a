"""Steering for the fake API, as the SDK's `ResponseSteerEvent` describes it."""

import asyncio
from collections import defaultdict
from dataclasses import replace

from foldline.codec import jsonio
from foldline.simulator.server import own_input
from tests.support import items
from tests.support.sockets import Connection


class SteerableConnection(Connection):
    """While `hold` is clear, a response that has spoken waits ahead of its final event."""

    def __init__(self, upstream, socket):
        super().__init__(upstream, socket)
        self.hold = asyncio.Event()
        self.hold.set()
        self._active, self._queued = set(), defaultdict(list)

    async def _serve(self, call):
        if call.body.get("type") == "response.steer":
            return await self._steer(call)
        if queued := self._queued.pop(call.body.get("previous_response_id"), None):
            call.body = call.body | {"input": queued + own_input(call.body)}
        await super()._serve(call)
        if (ended := call.response.get("id")) in self._queued:
            await self._go_on(call, ended)
        return None

    async def _steer(self, call):
        call.purpose, target = "steer", call.body["previous_response_id"]
        steer = {"id": items.new_id("steer"), "previous_response_id": target}
        if target in self._active:
            self._queued[target] += own_input(call.body)
            await self._send(call, {"type": "response.steer.accepted", "steer": steer})
        else:
            error = {"type": "invalid_request_error", "code": "response_not_found", "message": "Not active."}
            steer["input"] = call.body["input"]
            await self._send(call, {"type": "response.steer.failed", "steer": steer, "error": error})

    async def _go_on(self, call, ended):
        if any(item["type"] == "function_call" for item in call.response["output"]):
            return await self._send(call, {"type": "response.steer.pending", "steer": {"previous_response_id": ended}})
        body = call.body | {"previous_response_id": ended, "input": []}
        self.upstream.calls.append(successor := replace(call, raw=jsonio.dumps(body), body=body, response={}))
        return await self._serve(successor)

    async def _send(self, call, event):
        if event["type"] == "response.created":
            self._active.add(event["response"]["id"])
        elif event["type"] == "response.completed":
            if any(item["type"] == "message" for item in event["response"]["output"]):
                await self.hold.wait()
            self._active.remove(event["response"]["id"])
        await super()._send(call, event)
