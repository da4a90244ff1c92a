"""The two ends of a proxied WebSocket."""

import aiohttp
from aiohttp import web

from foldline.codec.jsonio import MAX_BODY_BYTES
from foldline.upstream.caller import Caller
from foldline.upstream.headers import Headers


async def connect(caller: Caller, path: str) -> tuple[aiohttp.ClientWebSocketResponse, Headers]:
    """The upstream's socket and its handshake's headers. Raises HandshakeRefusedError or ApiError."""
    offered = [name.strip() for name in caller.seen.get("sec-websocket-protocol", "").split(",") if name.strip()]
    return await caller.upstream.open_socket(
        caller.upstream.url(path, caller.query), caller.headers, offered, MAX_BODY_BYTES
    )


def accepting(upstream_socket: aiohttp.ClientWebSocketResponse | None, headers: Headers) -> web.WebSocketResponse:
    """The client's end, agreeing to what the upstream agreed to."""
    protocols = [upstream_socket.protocol] if upstream_socket is not None and upstream_socket.protocol else []
    near = web.WebSocketResponse(max_msg_size=MAX_BODY_BYTES, protocols=protocols, compress=False)
    near.headers.extend(headers)
    return near


def passed_on(close_code: int | None) -> int:
    """Some codes only describe a closing, and may not be sent."""
    if close_code in (1006, 1015):
        return 1011
    return close_code if close_code and close_code != 1005 else 1000
