"""Put exchanges with recall, which the client never saw, back into what the model is sent.

With them in place, the model's reasoning still has its followers, and the upstream's cache its prefix.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from foldline.codec import jsonio
from foldline.context.history import History, digest
from foldline.context.redaction import Redactor
from foldline.formats import steps
from foldline.formats.items import Item, Kind
from foldline.formats.protocols import Format


@dataclass(frozen=True, slots=True)
class HiddenCalls:
    """The calls to recall in one answer, with their results and where they stood."""

    shown: list[str]  # the ids of the items that the client saw of the response
    hidden: list[tuple[int, Item]]  # each with the number of shown items before it

    @classmethod
    def load(cls, data: bytes, format: Format) -> Self:
        """Version 1 is an array of two. Any other shape counts as lost."""
        match jsonio.loads(data):
            case [list(shown), list(hidden)]:
                return cls(shown, [(offset, format.item(raw.encode())) for offset, raw in hidden])
        return cls([], [])

    def dump(self, redact: Redactor) -> bytes:
        hidden = [(offset, redact.for_store(item).raw.decode()) for offset, item in self.hidden]
        return jsonio.dumps([self.shown, hidden])

    def woven(self, output: Sequence[Item]) -> list[Item]:
        if self == LOST:
            return steps.detached(output)
        if any(item.id and item.id not in self.shown for item in output[: len(self.shown)]):
            return list(output)  # another try at the same answer
        if len(output) < len(self.shown):
            # The client dropped some of the response, so the hidden calls can't lean on its reasoning.
            return steps.detached([item for _, item in self.hidden]) + list(output)
        items = list(output)
        for offset, item in reversed(self.hidden):
            items.insert(offset, item)
        return items


LOST = HiddenCalls([], [])  # the response had hidden calls, and they are gone


def key_for(history: History, shown: Sequence[Item]) -> bytes:
    """The digest by which later requests find the exchange of a response."""
    first = next((item for item in shown if item.kind is not Kind.REASONING and item.from_model), None)
    return history.head_after([first]) if first else digest(history.head)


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
            sent += items[done:first] + exchange.woven(items[first:last])
            done = last
    # A response that ended in a hidden call leaves reasoning with nothing to follow it.
    return steps.without_dangling_reasoning(sent + items[done:end])
