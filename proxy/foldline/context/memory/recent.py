"""Read a history's calls and messages from the newest backwards, parsing no more of it than is asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from foldline.context.memory import text_actions
from foldline.context.memory.intents import intent_of
from foldline.context.memory.outcomes import CallResult, outcome_of
from foldline.context.memory.state import Intent
from foldline.formats.calls import Call, Redact, Result, arguments_of
from foldline.formats.items import Item, Kind

_FURTHEST_CALL = 5_000  # items before its result
_KEPT_ASIDE = 60  # entries: writing a checkpoint looks at these again
_ENTRIES = (Kind.RESULT, Kind.HOSTED, Kind.USER, Kind.ASSISTANT)


@dataclass(frozen=True, slots=True)
class Exchange:
    """A call, and how it ended."""

    position: int  # of its result
    folder: str  # the working directory
    call: Call
    intent: Intent
    outcome: CallResult

    @property
    def failed(self) -> bool:
        return bool(self.outcome.error or self.outcome.exit_code or self.outcome.verdict == "refused")


@dataclass(frozen=True, slots=True)
class Message:
    """What the user or the model wrote."""

    position: int
    text: str
    is_users: bool


class Recent:
    """Iterates over exchanges and messages, newest first. A second pass reuses what the first has parsed."""

    def __init__(self, items: Sequence[Item], folder: str, redact: Redact) -> None:
        self._items, self.folder, self._redact = items, folder, redact
        self._parsed: list[Exchange | Message] = []
        self._unread = self._length = len(items)

    def extend(self, items: Sequence[Item], redact: Redact) -> list[Exchange | Message]:
        """Goes on to `items`, which begin with those that it had. Returns the new entries, oldest first."""
        known, self._length = self._length, max(len(items), self._length)
        self._items, self._redact = items, redact
        new = [entry for at in range(known, len(items)) for entry in self._read(at)]
        self._parsed[:0] = reversed(new)
        return new

    def set_aside(self) -> None:
        """Lets go of the history, its older entries and the credentials to redact, until `extend` is called."""
        self._items, self._redact = (), str
        if len(self._parsed) > _KEPT_ASIDE:
            self._unread = self._parsed[_KEPT_ASIDE].position + 1
            self._parsed = [entry for entry in self._parsed if entry.position >= self._unread]

    def __iter__(self) -> Iterator[Exchange | Message]:
        done = 0
        while done < len(self._parsed) or self._unread:
            if done < len(self._parsed):
                yield self._parsed[done]
                done += 1
            else:
                self._unread -= 1
                self._parsed += reversed(self._read(self._unread))

    def messages(self, within: int) -> Iterator[Message]:
        """Those among the newest `within` results and messages. It parses no call."""
        newest = (at for at in reversed(range(self._length)) if self._at(at).kind in _ENTRIES)
        for at in islice(newest, within):
            if self._at(at).kind in (Kind.USER, Kind.ASSISTANT):
                yield from (entry for entry in self._read(at) if isinstance(entry, Message))

    def _at(self, position: int) -> Item:
        return self._items[position].referent or self._items[position]

    def _read(self, at: int) -> Sequence[Exchange | Message]:
        item, redact = self._at(at), self._redact
        if item.kind in (Kind.RESULT, Kind.HOSTED):
            asked = item if item.kind is Kind.HOSTED else self._call_of(at)
            return [self._exchange(at, asked.call(redact) if asked else Call("", {}), item.result(redact))]
        if item.kind not in (Kind.USER, Kind.ASSISTANT):
            return []
        text = redact(item.text)

        def action() -> str:
            return redact(self._at(at - 1).text) if at and self._at(at - 1).kind is Kind.ASSISTANT else ""

        if item.kind is Kind.USER and text_actions.is_observation(text, action):
            pairs = text_actions.exchanges(action(), text)
            return [
                self._exchange(at, Call(call.name, arguments_of(call.arguments, redact)), result)
                for call, result in pairs
            ]
        return [Message(at, text, item.kind is Kind.USER)]

    def _call_of(self, at: int) -> Item | None:
        earlier = map(self._at, reversed(range(max(at - _FURTHEST_CALL, 0), at)))
        wanted = self._at(at).call_id
        return next((item for item in earlier if item.kind is Kind.CALL and item.call_id == wanted), None)

    def _exchange(self, at: int, call: Call, result: Result) -> Exchange:
        intent = intent_of(call, self.folder)
        return Exchange(at, self.folder, call, intent, outcome_of(result, intent.purpose, self._redact))
