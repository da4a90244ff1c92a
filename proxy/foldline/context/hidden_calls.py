"""Put exchanges with recall, which the client never saw, back into what the model is sent.

With them in place, the model's reasoning still has its followers, and the upstream's cache its prefix.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from foldline.codec import jsonio
from foldline.context.history import History, digest
from foldline.context.redaction import Redactor
from foldline.formats import steps
from foldline.formats.items import Item, Kind
from foldline.formats.protocols import Format

_NO_ID = "#"  # starts the mark of an item that has no id


@dataclass(frozen=True, slots=True)
class HiddenCalls:
    """The calls to recall in one answer, with their results and where they stood."""

    shown: list[str]  # a mark for each item that the client saw of the response
    hidden: list[tuple[int, Item]]  # each with the number of shown items before it
    is_whole: bool = False  # the client saw one merged message, so `hidden` has every item, and takes its place

    @classmethod
    def of(cls, shown: Sequence[Item], hidden: list[tuple[int, Item]]) -> Self:
        if not (merged := _merged(shown)):
            return cls([item.id or _mark(item) for item in shown], hidden)
        whole = [(0, item) for item in _inserted(hidden, shown)]
        return cls([item.fingerprint.hex() for item in merged], whole, is_whole=True)

    @classmethod
    def load(cls, data: bytes, format: Format) -> Self:
        """Version 1 is an array of two, and a third element marks a whole answer. Any other shape counts as lost."""
        match jsonio.loads(data):
            case [list(shown), list(hidden), *rest] if rest in ([], ["whole"]):
                return cls(shown, [(offset, format.item(raw.encode())) for offset, raw in hidden], bool(rest))
        return cls([], [])

    def dump(self, redact: Redactor) -> bytes:
        hidden = [(offset, redact.for_store(item).raw.decode()) for offset, item in self.hidden]
        return jsonio.dumps([self.shown, hidden, *(["whole"] if self.is_whole else [])])

    def woven(self, output: Sequence[Item]) -> list[Item]:
        if self == LOST:
            return steps.detached(output)
        echo, rest = output[: len(self.shown)], output[len(self.shown) :]
        if self.is_whole:
            # Some servers repeat call ids, so only fingerprints tell this answer from another try.
            is_same = [item.fingerprint.hex() for item in echo] == self.shown
            return [*(item for _, item in self.hidden), *rest] if is_same else list(output)
        if not all(map(self._was_shown, echo)):
            return list(output)  # another try at the same answer
        if len(output) < len(self.shown):
            # The client dropped some of the response, so the hidden calls can't lean on its reasoning.
            return steps.detached([item for _, item in self.hidden]) + list(output)
        if any(not (item.id or mark.startswith(_NO_ID)) for item, mark in zip(echo, self.shown, strict=True)):
            # The client took the ids off, so a hidden call's own would name reasoning that the upstream can't find.
            return _inserted([(offset, item.detached()) for offset, item in self.hidden], output)
        return _inserted(self.hidden, output)

    def _was_shown(self, item: Item) -> bool:
        if item.id:
            return item.id in self.shown
        # An echo from which the client took the ids gets the benefit of the doubt.
        return _mark(item) in self.shown or not all(mark.startswith(_NO_ID) for mark in self.shown)


LOST = HiddenCalls([], [])  # the response had hidden calls, and they are gone


def _mark(item: Item) -> str:
    """Clients tidy a call's arguments and a piece of reasoning before they echo it."""
    return _NO_ID + ("" if item.kind is Kind.REASONING else item.call_id or item.fingerprint.hex())


def _merged(shown: Sequence[Item]) -> list[Item] | None:
    return shown[0].merged(shown) if shown else None


def _inserted(hidden: list[tuple[int, Item]], shown: Sequence[Item]) -> list[Item]:
    items = list(shown)
    for offset, item in reversed(hidden):
        items.insert(offset, item)
    return items


def key_for(history: History, shown: Sequence[Item]) -> bytes:
    """The digest by which later requests find the exchange of a response."""
    return _key(history.head, shown)


def keys_for(history: History, shown: Sequence[Item]) -> set[bytes]:
    """Some clients end each request with an instruction that the next one lacks, which makes a second key."""
    return {key_for(history, shown), _key(history.lasting_head, shown)}


def _key(head: bytes, shown: Sequence[Item]) -> bytes:
    written = (item for item in _merged(shown) or shown if item.kind is not Kind.REASONING and item.from_model)
    return digest(head, first.fingerprint) if (first := next(written, None)) else digest(head)


def key_of_output(history: History, item_id: str) -> bytes | None:
    """The key for the model output that holds an item."""
    items = history.items
    at = next((at for at in reversed(range(len(items))) if item_id and items[at].id == item_id), None)
    if at is None:
        return None
    while at and items[at - 1].from_model:
        at -= 1
    while at < len(items) and items[at].kind is Kind.REASONING:
        at += 1
    return history.digests[at] if at < len(items) and items[at].from_model else digest(history.digest_at(at))


def spliced(history: History, start: int, end: int, exchanges: Mapping[bytes, HiddenCalls]) -> list[Item]:
    items = history.items
    if not exchanges:
        return items[start:end]
    sent, done = [], start
    for at in range(start, end):
        if at >= done and (exchange := exchanges.get(history.digests[at])) and items[at].kind is not Kind.REASONING:
            first, last = at, at
            while first > done and items[first - 1].kind is Kind.REASONING:
                first -= 1
            while last < end and items[last].from_model:
                last += 1
            woven = exchange.woven(items[first:last])
            if exchange.is_whole and woven[-1].kind is Kind.RESULT:
                answered = list(takewhile(lambda item: item.kind is Kind.RESULT, items[last:end]))
                woven, last = _in_order_of_calls(woven + answered), last + len(answered)
            sent += items[done:first] + woven
            done = last
    # A response that ended in a hidden call leaves reasoning with nothing to follow it.
    return steps.without_dangling_reasoning(sent + items[done:end])


def _in_order_of_calls(items: list[Item]) -> list[Item]:
    """Sorts the last results, since many chat templates leave out the ids that tie them to their calls."""
    end = steps.last_output(items)
    places = {item.call_id: at for at, item in enumerate(items[:end]) if item.kind is Kind.CALL}
    return items[:end] + sorted(items[end:], key=lambda result: places.get(result.call_id, end))
