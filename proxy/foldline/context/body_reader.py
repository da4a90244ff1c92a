"""Read a request's body, doing work only for its new bytes.

`read_plain` is the definition. Where a body repeats the messages of a cached one, all or up to a changed tail, `read`
parses only the rest. Both give the same request.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from foldline.context.history import History
from foldline.formats.body import ItemSpan, check_count, read_envelope, read_items, read_request
from foldline.formats.envelope import Envelope
from foldline.formats.items import Item, Kind, Sketch
from foldline.formats.join_cache import JoinCache

Absorb = Callable[[History, list[Item]], History]

BULKY_BODY = 16 << 20  # past this, a body of bulky items is sketched even if it would fit
_CLOSING_BRACE = ord("}")


class BodySketch(NamedTuple):
    """The sketches of the items of a body that is too large to keep."""

    sketches: list[Sketch]
    landmarks: list[tuple[int, bytes]]  # the two ends of a late item, and where they lay, to tell conversations apart

    def may_lead_to(self, data: bytes, shift: int) -> bool:
        """Whether `data` has the landmarks within `shift` bytes of where they lay."""
        return all(data.find(mark, max(at - shift, 0), at + len(mark) + shift) >= 0 for at, mark in self.landmarks)


class Boundaries(NamedTuple):
    """The places between messages at which reading can resume. None lies before a compaction item."""

    offsets: "array[int]"  # in bytes, from the end of the preamble
    lengths: "array[int]"  # of the history there

    def first(self, count: int) -> "Boundaries":
        return self if count == len(self.offsets) else Boundaries(self.offsets[:count], self.lengths[:count])


_NO_BOUNDARIES = Boundaries(array("q"), array("q"))


@dataclass(slots=True, eq=False)
class Body:
    """A request's bytes, and what was read from them."""

    data: bytes
    envelope: Envelope
    history: History
    added: list[Item]  # the items that were parsed for this body; all of them, unless it extends a cached one
    asks_compaction: bool  # it ended in a trigger, which `history` leaves out
    start: int = 0  # data[start:end] holds the items after the preamble; empty if the body can't be built on
    end: int = 0
    boundaries: Boundaries = _NO_BOUNDARIES
    sketched: BodySketch | None = None  # set in what the cache keeps in place of a body, which has no data or history
    joined: JoinCache = field(default_factory=JoinCache)  # it passes from each step's body to the next


class Match(NamedTuple):
    """A cached body whose items a new one repeats up to byte `end`. A sketch is only likely, so its `end` is 0."""

    known: Body
    history_at: int
    end: int
    preamble: list[Item] | None  # set where it differs from the cached one
    boundaries: int = 0  # how many of the cached body's it repeats


def read_plain(data: bytes, empty: History, absorb: Absorb, sketches: Sequence[Sketch] = ()) -> Body:
    """Raises ValueError if `data` isn't a JSON object. `empty` is the caller's history with no items."""
    envelope, spans = read_request(data, empty.format, sketches)
    if not envelope.history_at:
        items = envelope.inline_history()
        return Body(data, envelope, absorb(empty, items), items, asks_compaction=False)
    start = max([span.end for span in leading(spans)], default=envelope.history_at)
    body = _body(data, envelope, empty, spans, start, _NO_BOUNDARIES, absorb)
    if sketches and not envelope.is_delta:
        body.added = [item for item in body.added if not item.sketch]
    if len(data) > BULKY_BODY:
        for item in body.added:
            hash(item.raw)  # bytes keep their hash, so a sketch made later won't hold up the event loop
    return body


def read(data: bytes, empty: History, absorb: Absorb, match: Match | None) -> Body:
    if match and match.known.sketched:
        return read_plain(data, empty, absorb, match.known.sketched.sketches)
    if match:
        with suppress(ValueError):  # the plain path judges whatever is unusual
            return _read_rest(data, match, absorb)
    return read_plain(data, empty, absorb)


def _read_rest(data: bytes, match: Match, absorb: Absorb) -> Body:
    known, format = match.known, match.known.history.format
    spans = list(read_items(data, format, match.end, resumed=True))
    opening, closing = data[: match.history_at], data[spans[-1].end if spans else match.end :]
    same = known.data.startswith(opening) and len(closing) == len(known.data) - known.end
    same = same and known.data.endswith(closing)
    envelope = known.envelope if same else read_envelope(opening + closing, format, known.envelope)
    if envelope.history_at != match.history_at or envelope.is_delta:
        raise ValueError("that array was not a whole history")
    if known.history.expanded_from and any(span.item.kind is Kind.COMPACTION for span in spans):
        raise ValueError("a later seal stands for the earlier one, not for its contents")
    repeated = known.boundaries.first(match.boundaries)
    history = known.history.truncated(repeated.lengths[-1])
    history = history if match.preamble is None else history.with_preamble(match.preamble)
    body = _body(data, envelope, history, spans, match.end - repeated.offsets[-1], repeated, absorb)
    body.joined = known.joined
    return body


def _body(
    data: bytes,
    envelope: Envelope,
    base: History,
    spans: list[ItemSpan],
    start: int,
    repeated: Boundaries,
    absorb: Absorb,
) -> Body:
    items = [span.item for span in spans]
    check_count(len(base) + len(items))
    asks_compaction = bool(items) and items[-1].kind is Kind.TRIGGER
    history = absorb(base, items[:-1] if asks_compaction else items)
    if history.items and not (asks_compaction or envelope.is_delta):
        boundaries = _boundaries(data, start, repeated, spans, len(history))
        if boundaries.offsets:
            return Body(data, envelope, history, items, False, start, start + boundaries.offsets[-1], boundaries)
    return Body(data, envelope, history, items, asks_compaction)


def _boundaries(data: bytes, start: int, repeated: Boundaries, spans: list[ItemSpan], length: int) -> Boundaries:
    """Counted back from the end, because a compaction item may have become many items."""
    offsets, lengths, later = array("q"), array("q"), 0
    for span in reversed(spans):
        item, end = span.item, span.end
        if length <= 0 or end <= start:
            break
        # A value that is no object could go on in the next body, and a trigger means more where it is last.
        if end != later and data[end - 1] == _CLOSING_BRACE and item.kind is not Kind.TRIGGER:
            offsets.append(end - start)
            lengths.append(length)
        if item.kind is Kind.COMPACTION:
            repeated = _NO_BOUNDARIES
            break
        later, length = end, length - 1
    return Boundaries(repeated.offsets + offsets[::-1], repeated.lengths + lengths[::-1])


def leading(spans: Iterable[ItemSpan]) -> list[ItemSpan]:
    return list(takewhile(lambda span: span.item.leads, spans))
