"""What a door gives the engine, and what the engine needs of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from multidict import CIMultiDict

from foldline.formats.items import Item

if TYPE_CHECKING:
    from foldline.responses.chains import Chain

Headers = CIMultiDict[str]


class Answer(Protocol):
    """The upstream's answer to one call. A stream is server-sent events, however it travelled."""

    status: int
    headers: Headers
    streamed: bool

    @property
    def is_exhausted(self) -> bool:
        """Nothing more will come."""

    async def chunk(self) -> bytes:
        """Empty at the end."""

    async def trailing(self) -> bytes:
        """What comes soon after the final event; empty at the end."""

    async def read(self) -> bytes: ...

    async def close(self) -> None:
        """Cancels the call, if it is still running."""


class Line(Protocol):
    """How the client's turns reach the upstream."""

    is_socket: bool  # the client may chain on responses that it didn't store
    passes_ids: bool  # the upstream can be asked about a previous response that Foldline doesn't know

    def holds(self, response_id: str, stored: bool) -> bool:
        """Whether the upstream can continue from that response."""

    async def send(self, body: bytes | None) -> Answer:
        """None sends the client's own bytes."""


class Sink(Protocol):
    """The way back to the client: one call of `whole`, or one of `begin` and any of `send`."""

    async def whole(self, status: int, headers: Headers, body: bytes) -> None: ...

    async def begin(self, status: int, headers: Headers) -> None: ...

    async def send(self, frames: bytes, *, last: bool = False) -> None: ...


class Caller(NamedTuple):
    """Who asks: enough to make a call in their name."""

    headers: Headers  # those that go upstream
    query: str
    seen: Mapping[str, str]  # all that the client sent, whatever the names' case


@dataclass(slots=True)
class LaneMemory:
    """A WebSocket lane's latest response. Nothing else may have it, so it lives as long as the lane."""

    latest: str = ""
    chain: "Chain | None" = None
    neighbours: "list[LaneMemory]" = field(default_factory=list)  # all the lanes of its connection


class Incoming(NamedTuple):
    door: str
    caller: Caller
    data: bytes
    line: Line
    compact_endpoint: bool = False
    queued: Sequence[Item] = ()  # input that the upstream puts ahead of this request's
    lane: LaneMemory | None = None
    under_way: bool = False  # the upstream began this response by itself, so there is nothing to rewrite
