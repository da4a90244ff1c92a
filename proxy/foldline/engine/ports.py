"""What the engine is given for each request: a way to the upstream, a way back, and a source for its history."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from foldline.context.body_reader import Absorb, Body
from foldline.context.history import History
from foldline.formats.envelope import Changes
from foldline.formats.items import Item
from foldline.formats.outcome import Outcome
from foldline.formats.protocols import Format, Reply
from foldline.policy import Settings
from foldline.state.prompt import Prompt
from foldline.state.request import Request
from foldline.store.records import Record
from foldline.upstream.caller import Caller
from foldline.upstream.headers import Headers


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

    async def aclose(self) -> None:
        """Cancels the call, if it is still running."""


class Transport(Protocol):
    """How a client's request reaches the upstream."""

    async def send(self, body: bytes | None) -> Answer:
        """None sends the client's own bytes."""


class Sink(Protocol):
    """The way back to the client: one call of `whole`, or one of `begin` and any of `send`."""

    async def whole(self, status: int, headers: Headers, body: bytes) -> None: ...

    async def begin(self, status: int, headers: Headers) -> None: ...

    async def send(self, frames: bytes, *, last: bool = False) -> None: ...


class LoadedHistory(NamedTuple):
    """A request's whole history, and what follows from where it was found."""

    history: History
    origin: str = ""  # the conversation that it came out of, where its digests may not tell
    known_by: Sequence[str] = ()  # the ids that it was asked for by, which may be an erased conversation's
    is_counted: bool = True  # false if it was just fetched, so that counting it will take a while
    can_rewrite: bool = True
    allows_recall: bool = True
    generates: bool = True  # false for a request that only warms a cache
    reaches_upstream: bool = True  # false where Foldline answers it, which proves nothing about the credential
    is_aside: bool = False  # a question about the history, which the conversation will go on without
    keeps_answer: bool = False  # `record` must run before the client sees the answer end
    may_detach: bool = False  # the client may leave once the answer has an id, and fetch it later
    look_up: Callable[[str], Awaitable[None]] | None = None  # finds what its items refer to, in one account's records


class HistorySource(Protocol):
    """Where one request's history is kept: in its body, or partly upstream. `tests/sources` holds each to this."""

    loaded: LoadedHistory
    transport: Transport
    # Set if the request asks for a compaction, not for an answer. It replies, and returns the status.
    compact_for_client: Callable[[Prompt, Sink], Awaitable[int]] | None

    @property
    def reply(self) -> Reply: ...

    @property
    def shown_items_stand_alone(self) -> bool:
        """Whether what the client is shown will be sent again without the hidden calls among it."""

    def begin(self, *, hold: bool) -> None:
        """Starts a new `reply`."""

    def client_threshold(self, request: Request) -> int | None:
        """The size at which the client asked to be compacted, if the upstream can't do that."""

    def outgoing(self, prompt: Prompt, changes: Changes) -> tuple[list[Item], Changes] | None:
        """The items and changes that make the model see `prompt`. None where the client's own bytes do."""

    def repair(self, prompt: Prompt) -> Prompt | None:
        """The prompt to send again, if the refusal in `reply` has to do with where the history is kept."""

    async def record(self, prompt: Prompt, shown: list[Item], unsent: list[Item]) -> list[Record]:
        """Keeps an answer for the request that will continue it. `unsent` are results that the upstream still lacks."""

    def finished(self, prompt: Prompt, outcome: Outcome) -> None:
        """Called once the client has its answer."""


class Incoming(NamedTuple):
    """A request as it arrived."""

    door: str  # the way in, as logs and metrics name it
    format: Format
    caller: Caller
    data: bytes
    open_source: Callable[[Body, str, Settings], Awaitable[HistorySource]]  # given the body, account and settings
    absorb: Absorb = History.extended  # how the body's items make a history
