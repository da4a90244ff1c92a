"""What a wire format provides to the core and the engine. `tests/formats` holds every format to it."""

from collections.abc import Hashable, Sequence
from typing import Protocol

from foldline.codec.jsonio import Json
from foldline.errors import ApiError
from foldline.formats.envelope import Changes, Envelope
from foldline.formats.items import Item
from foldline.formats.outcome import Outcome


class Reply(Protocol):
    """The client's one answer, made from the upstream's as it comes. A *round* is one upstream call.

    Whatever needs no change passes as the bytes received. The end of a stream is held back until `finish`.
    """

    @property
    def outcome(self) -> Outcome:
        """Of the current round."""

    @property
    def started(self) -> bool:
        """The client has been given bytes."""

    @property
    def has_output(self) -> bool:
        """The client has been given some of this round, so it can't be sent again."""

    @property
    def over(self) -> bool:
        """This round needs no more bytes."""

    @property
    def called_hidden_tool(self) -> bool: ...

    def expect(self, envelope: Envelope, changes: Changes, hidden_tool: str) -> None:
        """Says how the request was changed, so that the answer shows no trace of it."""

    def begin(self, status: int) -> None:
        """Starts a round that is streamed."""

    def feed(self, frames: bytes) -> bytes:
        """Takes whole server-sent events, and returns what the client may see now."""

    def take_body(self, status: int, body: bytes) -> None:
        """Takes a round that came as one body."""

    def next_round(self) -> None:
        """The model goes on after a hidden call, so this round's visible output will precede the next one's."""

    def finish(self) -> bytes:
        """The end of a streamed answer."""

    def body(self) -> bytes:
        """The whole of an answer that isn't streamed."""

    def failure(self, error: Json) -> bytes:
        """Ends a stream that the client has begun to see with an error."""


class SummaryPlan(Protocol):
    """One way to ask for a summary. The first plan keeps all that the upstream's cache depends on."""

    @property
    def changes(self) -> Changes: ...

    def items(self, history: list[Item], prompt: str) -> list[Item]:
        """`history`, closed with the request for a summary."""

    def fallback(self, outcome: Outcome) -> "SummaryPlan | None":
        """A plainer plan, after the upstream refused this one or the model called a tool."""


class Format(Hashable, Protocol):
    """One API's shapes. It has no state."""

    name: str
    provider: str  # whose API it is, as traces name them
    path: str  # of its endpoint, under the API's base
    history_key: str  # the field of a request that holds the history
    digest_salt: bytes  # keeps its histories' digests apart from another format's

    binds_reasoning: bool  # reasoning may be valid only after the very history that it was made after

    def envelope(self, encoded: dict[str, bytes], values: Json, history_at: int) -> Envelope: ...

    def split(self, raw: bytes, value: object) -> Sequence[Item]:
        """The items in one element of a request's history."""

    def item(self, raw: bytes, value: object = None) -> Item:
        """The item whose own bytes are `raw`."""

    def message(self, text: str, role: str = "user") -> Item:
        """A message of Foldline's own. The role is "user", "assistant" or "developer"."""

    def tool(self, name: str, description: str, parameters: Json) -> bytes:
        """A tool's definition, encoded."""

    def carried(self, folded: Sequence[Item], tool_budget: int) -> list[Item]:
        """What stays in force when these items are folded: loaded tools, settings, calls that are still running."""

    def arranged(self, replacement: list[Item], unanswered: Sequence[Item]) -> list[Item]:
        """A new replacement with its recent steps, made valid ahead of `unanswered`. What needs no change stays."""

    def restored(self, stored: list[Item], history: Sequence[Item]) -> list[Item]:
        """A replacement out of the store, with the tool credentials that were kept out of it."""

    def reply(self, *, hold: bool) -> Reply:
        """With `hold`, a stream's opening is kept back until its first output, so that it can be resent unseen."""

    def summary_plan(self, envelope: Envelope, model: str, items: Sequence[Item], tokens: int) -> SummaryPlan:
        """For a summary of `items` by `model`, of at most `tokens`."""

    def error_body(self, error: ApiError) -> bytes: ...

    def overflow_error(self) -> ApiError:
        """In the words that this API's clients recognise."""
