"""The HTTP door for requests that Foldline governs: creating and compacting responses."""

from dataclasses import dataclass

from aiohttp import web

from foldline.formats.responses import endpoints
from foldline.state.ports import Answer, Caller, Headers
from foldline.upstream.client import Upstream


@dataclass(slots=True)
class HttpLine:
    upstream: Upstream
    caller: Caller
    path: str
    received: bytes  # still compressed, if it came so
    is_socket: bool = False
    passes_ids: bool = True

    def holds(self, response_id: str, stored: bool) -> bool:
        return stored

    async def send(self, body: bytes | None) -> Answer:
        headers = self.caller.headers
        if body is not None and "content-encoding" in headers:
            headers = headers.copy()
            del headers["content-encoding"]
        url = self.upstream.url(self.path, self.caller.query)
        return await self.upstream.call(
            "POST", url, headers, body or self.received, streams=self.path == endpoints.CREATE
        )


class _Stream(web.StreamResponse):
    _send_headers_immediately = False  # frames always follow at once, and can share a packet with them


class HttpSink:
    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response: web.StreamResponse | None = None

    @property
    def answered(self) -> web.StreamResponse:
        if self.response is None:
            raise RuntimeError("the engine gave no answer")
        return self.response

    async def whole(self, status: int, headers: Headers, body: bytes) -> None:
        self.response = web.Response(status=status, headers=headers, body=body)
        await self.response.prepare(self._request)
        await self.response.write_eof()

    async def begin(self, status: int, headers: Headers) -> None:
        self.response = _Stream(status=status, headers=headers)
        await self.response.prepare(self._request)

    async def send(self, frames: bytes, *, last: bool = False) -> None:
        await (self.answered.write_eof(frames) if last else self.answered.write(frames))
