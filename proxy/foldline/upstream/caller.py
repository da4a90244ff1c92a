"""Calls to the upstream in a client's name."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import NamedTuple
from urllib.parse import urlencode

from foldline.codec import jsonio, sse
from foldline.codec.jsonio import Json
from foldline.formats.outcome import Outcome
from foldline.formats.protocols import Reply
from foldline.upstream.client import HttpAnswer, Upstream
from foldline.upstream.headers import Headers, own_call_headers, relayed

PURPOSE_HEADER = "x-foldline-purpose"


class Caller(NamedTuple):
    """A client, with the upstream that it addressed. Its credential goes to that upstream alone."""

    upstream: Upstream
    headers: Headers  # those that go upstream
    query: str
    seen: Mapping[str, str]  # all that the client sent, whatever the names' case

    endpoint: str = ""  # where its requests go, if that isn't the format's usual path

    @classmethod
    def of(cls, upstream: Upstream, headers: Mapping[str, str], query: str, endpoint: str = "") -> "Caller":
        return cls(upstream, relayed(headers), query, headers, endpoint)

    async def post(self, path: str, body: bytes, changes: Mapping[str, str], *, streams: bool = True) -> HttpAnswer:
        """A body of Foldline's own. `changes` are to the headers."""
        url, headers = self.upstream.url(path, self.query), own_call_headers(self.headers, changes)
        return await self.upstream.call("POST", url, headers, body, streams=streams)

    async def pass_on(self, method: str, path: str) -> tuple[int, Headers, bytes]:
        """A request of the client's that has no body, and its whole answer."""
        url = self.upstream.url(path, self.query)
        async with aclosing(await self.upstream.call(method, url, self.headers, None, streams=False)) as answer:
            return answer.status, answer.headers, await answer.read()

    async def fetch(
        self, path: str, query: Sequence[tuple[str, str]] = (), body: bytes | None = None
    ) -> tuple[int, Json]:
        """A GET, or a POST if there is a body."""
        url = self.upstream.url(path, "&".join(filter(None, [self.query, urlencode(query)])))
        method, headers = "POST" if body else "GET", own_call_headers(self.headers, {})
        async with aclosing(await self.upstream.call(method, url, headers, body, streams=False)) as answer:
            return answer.status, jsonio.load_object(await answer.read())


async def read_outcome(answer: HttpAnswer, reply: Reply) -> Outcome:
    """Reads the answer to a call that no client sees."""
    async with aclosing(answer):
        if not answer.streamed:
            reply.take_body(answer.status, await answer.read())
            pause = answer.headers.get("retry-after", "")[:6]
            reply.outcome.retry_after = int(pause) if pause.isdecimal() else 0
            return reply.outcome
        framer = sse.Framer()
        reply.begin(answer.status)
        while not reply.over and (chunk := await answer.chunk()):
            reply.feed(framer.feed(chunk))
        reply.feed(framer.rest())
        return reply.outcome
