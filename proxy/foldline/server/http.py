"""The two HTTP ends of a request that the engine serves."""

from dataclasses import dataclass

from aiohttp import web

from foldline.engine.ports import Answer
from foldline.upstream.caller import Caller
from foldline.upstream.headers import Headers


@dataclass(slots=True)
class HttpTransport:
    """Sends a request to the path that it came to, with the client's own headers."""

    caller: Caller
    path: str
    received: bytes  # still compressed, if it came so
    may_stream: bool = True

    async def send(self, body: bytes | None) -> Answer:
        upstream, headers = self.caller.upstream, self.caller.headers
        if body is not None and "content-encoding" in headers:
            headers = headers.copy()
            del headers["content-encoding"]
        url = upstream.url(self.path, self.caller.query)
        return await upstream.call("POST", url, headers, body or self.received, streams=self.may_stream)


class _Stream(web.StreamResponse):
    """Frames always follow the headers at once, so they may share a packet. pyproject.toml bounds aiohttp for this."""

    _send_headers_immediately = False


class HttpSink:
    """Writes the answer to the client's connection."""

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
