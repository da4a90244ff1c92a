"""Everything that Foldline doesn't govern passes through here, as streams of the bytes received."""

import asyncio
import time

import aiohttp
import structlog
from aiohttp import web

from foldline import metrics
from foldline.upstream import websockets
from foldline.upstream.caller import Caller
from foldline.upstream.client import NETWORK_ERRORS
from foldline.upstream.headers import blank_controls, relayed

log = structlog.get_logger()
Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay(request: web.Request, caller: Caller, path: str, body: bytes | None = None) -> web.StreamResponse:
    metrics.RELAYED.inc()
    started, upstream, headers = time.monotonic(), caller.upstream, caller.headers.copy()
    if body is None and request.content_length is not None:
        headers["content-length"] = str(request.content_length)
    data = request.content if body is None and request.body_exists else body
    answer = await upstream.open(request.method, upstream.url(path, caller.query), headers, data)
    try:
        passed = [(name, blank_controls(value)) for name, value in relayed(answer.headers).items()]
        response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=passed)
        response.content_length = answer.content_length
        await response.prepare(request)
        while chunk := await _next_chunk(answer, request):
            await response.write(chunk)
        return response
    finally:
        answer.release()
        ms = round(1000 * (time.monotonic() - started))
        log.info(
            "request",
            door="relay",
            method=request.method,
            endpoint=path.partition("/")[0][:40],
            status=answer.status,
            ms=ms,
        )


async def _next_chunk(answer: aiohttp.ClientResponse, request: web.Request) -> bytes:
    try:
        return await answer.content.readany()
    except NETWORK_ERRORS:
        if request.transport:  # the client must not take half an answer for a whole one
            request.transport.abort()
        return b""


async def tunnel(request: web.Request, caller: Caller, path: str) -> web.WebSocketResponse:
    """A WebSocket to another endpoint, frame for frame."""
    metrics.RELAYED.inc()
    far, headers = await websockets.connect(caller, path)
    async with far:
        near = websockets.accepting(far, headers)
        await near.prepare(request)
        await asyncio.gather(_pump(near, far), _pump(far, near))
    return near


async def _pump(source: Socket, target: Socket) -> None:
    async for message in source:
        if message.type is aiohttp.WSMsgType.TEXT:
            await target.send_str(message.data)
        elif message.type is aiohttp.WSMsgType.BINARY:
            await target.send_bytes(message.data)
    await target.close(code=websockets.passed_on(source.close_code))
