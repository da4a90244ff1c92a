"""Read request bodies, doing work only for their new bytes.

`read_plain` is the definition. `BodyCache` remembers the last body of each live conversation; where a new body
repeats its messages, all or up to a changed tail, `read` parses only the rest. Both give the same request.

Of a body that is too large to keep, the cache keeps a sketch of each item, and none of its bytes. The next
body brings those again, so old images take no room between steps, and are neither parsed nor kept during one.
"""

import re
from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, takewhile
from typing import NamedTuple

from foldline.context.history import History
from foldline.formats.body import ItemSpan, check_count, read_envelope, read_items, read_request
from foldline.formats.envelope import Envelope
from foldline.formats.items import BULKY_BYTES, Item, Kind, Sketch, by_source
from foldline.formats.join_cache import JoinCache

Absorb = Callable[[History, list[Item]], History]

_MOST_BODIES = 2_048  # a lookup tries each of an account's
_PREAMBLE_BYTES = 256_000  # a changed preamble is looked past if it is within this
_END_BYTES = 64
_SKETCHED_BYTES = 1 << 20  # a smaller body is quick to read anew
_BULKY_BODY = 16 << 20  # past this, a body of bulky items is sketched even if it would fit
_SKETCH_WEIGHT = 500
_LANDMARK_BYTES, _LANDMARK_ITEMS, _SKETCHES_TRIED = 160, 8, 32


class BodySketch(NamedTuple):
    """The sketches of the items of a body that is too large to keep."""

    sketches: list[Sketch]
    landmarks: list[tuple[int, bytes]]  # the two ends of a late item, and where they lay, to tell conversations apart

    def may_lead_to(self, data: bytes) -> bool:
        return all(
            data.startswith(mark, at) or data.find(mark, max(at - _PREAMBLE_BYTES, 0), at + _PREAMBLE_BYTES) >= 0
            for at, mark in self.landmarks
        )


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
    start = max([span.end for span in _leading(spans)], default=envelope.history_at)
    body = _body(data, envelope, empty, spans, start, _NO_BOUNDARIES, absorb)
    if sketches and not envelope.is_delta:
        body.added = [item for item in body.added if not item.sketch]
    if len(data) > _BULKY_BODY:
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
    for item, end in reversed(spans):
        if length <= 0 or end <= start:
            break
        # A value that is no object could go on in the next body, and a trigger means more where it is last.
        if end != later and data[end - 1 : end] == b"}" and item.kind is not Kind.TRIGGER:
            offsets.append(end - start)
            lengths.append(length)
        if item.kind is Kind.COMPACTION:
            repeated = _NO_BOUNDARIES
            break
        later, length = end, length - 1
    return Boundaries(repeated.offsets + offsets[::-1], repeated.lengths + lengths[::-1])


def _leading(spans: Iterable[ItemSpan]) -> list[ItemSpan]:
    return list(takewhile(lambda span: span.item.leads, spans))


class BodyCache:
    """The last body of each live conversation, whole or sketched, within `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._weight = capacity, 0
        self._accounts: OrderedDict[Body, bytes] = OrderedDict()  # oldest first
        # For each whole body: how far past the input's bracket its items end, and their last bytes.
        self._ends: dict[bytes, dict[Body, tuple[int, bytes]]] = {}
        self._sketched: dict[bytes, dict[Body, BodySketch]] = {}

    def __len__(self) -> int:
        return len(self._accounts)

    def match(self, data: bytes, empty: History) -> Match | None:
        account = empty.seed
        if ends := self._ends.get(account):
            # The search for a second array would go through all of a large body.
            for found in islice(_array_opening(empty.format.history_key).finditer(data, 0, _BULKY_BODY), 3):
                at = found.end()
                if match := _exact(data, at, ends) or _changed_tail(data, at, ends) or _past_preamble(data, at, ends):
                    return match
        if len(data) >= _SKETCHED_BYTES:
            for body, sketched in islice(reversed(self._sketched.get(account, {}).items()), _SKETCHES_TRIED):
                if sketched.may_lead_to(data):
                    return Match(body, 0, 0, None)
        return None

    def remember(self, body: Body, replaces: Body | None) -> None:
        account = body.history.seed
        if replaces and replaces in self._accounts:
            self._drop(replaces)
        if body.end and body not in self._accounts:
            is_bulky = len(body.data) > max(_BULKY_BODY, BULKY_BYTES * len(body.history))
            if is_bulky or _weight(body) > self._capacity:
                self._keep_sketched(body, account)
            else:
                self._keep_whole(body, account)
        while self._weight > self._capacity or len(self._accounts) > _MOST_BODIES:
            oldest, its_account = next(iter(self._accounts.items()))
            self._drop(oldest)
            self._keep_sketched(oldest, its_account)

    def clear(self) -> None:
        for body in list(self._accounts):
            self._drop(body)

    def _keep_whole(self, body: Body, account: bytes) -> None:
        self._accounts[body] = account
        ending = body.data[max(body.end - _END_BYTES, body.start) : body.end]
        self._ends.setdefault(account, {})[body] = (body.end - body.envelope.history_at - len(ending), ending)
        self._weight += _weight(body)

    def _keep_sketched(self, body: Body, account: bytes) -> None:
        items = body.history.preamble + body.history.items
        # What came out of a seal is not in the body.
        if (
            len(body.data) < _SKETCHED_BYTES
            or body.history.expanded_from
            or _sketched_weight(len(items)) > self._capacity
        ):
            return
        sketched = BodySketch([Sketch(run[0]) for run, _ in by_source(items)], _landmarks(body))
        kept = Body(
            b"",
            body.history.format.envelope({}, {}, 0),
            body.history.emptied(),
            [],
            asks_compaction=False,
            sketched=sketched,
        )
        self._accounts[kept] = account
        self._sketched.setdefault(account, {})[kept] = sketched
        self._weight += _weight(kept)

    def _drop(self, body: Body) -> None:
        account = self._accounts.pop(body)
        index = self._sketched if body.sketched else self._ends
        del index[account][body]
        if not index[account]:
            del index[account]
        self._weight -= _weight(body)


@cache
def _array_opening(key: str) -> re.Pattern[bytes]:
    return re.compile(rb'"%b"[ \t\r\n]*:[ \t\r\n]*\[' % key.encode())


def _landmarks(body: Body) -> list[tuple[int, bytes]]:
    """From the largest of the last items, since some clients end with a note that the next request lacks."""
    late = body.history.items[: -_LANDMARK_ITEMS - 1 : -1]
    largest = max(late, key=lambda item: item.size)
    end = body.end - sum(item.size + 1 for item in late[: late.index(largest)])
    closing = largest.raw[-_LANDMARK_BYTES:]
    return [(end - len(largest.raw), largest.raw[:_LANDMARK_BYTES]), (end - len(closing), closing)]


def _sketched_weight(items: int) -> int:
    return _SKETCH_WEIGHT * items + 2_000


def _weight(body: Body) -> int:
    if body.sketched:
        return _sketched_weight(len(body.sketched.sketches))
    return len(body.data) + body.history.weight + 6 * (len(body.data) - body.end + body.envelope.history_at) + 2_000


def _exact(data: bytes, at: int, ends: dict[Body, tuple[int, bytes]]) -> Match | None:
    likely = [body for body, (offset, ending) in ends.items() if data.startswith(ending, at + offset)]
    for body in sorted(likely, key=lambda body: body.envelope.history_at - body.end):
        items = memoryview(body.data)[body.envelope.history_at : body.end]
        if data.startswith(items, at):
            return Match(body, at, at + len(items), None, len(body.boundaries.offsets))
    return None


def _changed_tail(data: bytes, at: int, bodies: Iterable[Body]) -> Match | None:
    """For clients that move a reminder or a cache marker at each step, or that edit their last messages."""
    starts = ((body, at + body.start - body.envelope.history_at) for body in bodies)
    return _longest(
        _repeated(data, at, start, body, None)
        for body, start in starts
        if _shares_middle(data, start, body) and data.startswith(_preamble_of(body), at)
    )


def _preamble_of(body: Body) -> memoryview:
    return memoryview(body.data)[body.envelope.history_at : body.start]


def _shares_middle(data: bytes, start: int, body: Body) -> bool:
    """A quick test that passes over other conversations, and over a body of which little would be reused."""
    offsets = body.boundaries.offsets
    end = offsets[max(bisect_right(offsets, offsets[-1] // 2) - 1, 0)]
    begin = max(end - _END_BYTES, 0)
    return data.startswith(body.data[body.start + begin : body.start + end], start + begin)


def _repeated(data: bytes, at: int, start: int, body: Body, preamble: list[Item] | None) -> Match | None:
    """The longest run of whole messages of `body` that `data` has from byte `start`. Found by bisection."""
    offsets, known = body.boundaries.offsets, memoryview(body.data)[body.start : body.end]
    same, most, done = 0, len(offsets), 0
    while same < most:
        middle = (same + most + 1) // 2
        if data.startswith(known[done : offsets[middle - 1]], start + done):
            same, done = middle, offsets[middle - 1]
        else:
            most = middle - 1
    return Match(body, at, start + done, preamble, same) if same else None


def _longest(matches: Iterable[Match | None]) -> Match | None:
    return max(filter(None, matches), key=lambda match: match.end, default=None)


def _past_preamble(data: bytes, at: int, ends: dict[Body, tuple[int, bytes]]) -> Match | None:
    """For clients whose system message tells the time."""
    led = [body for body in ends if body.history.preamble and not body.history.expanded_from]
    try:
        spans = _leading(read_items(data[at : at + _PREAMBLE_BYTES], led[0].history.format, 0)) if led else []
    except (ValueError, RecursionError):
        return None
    if not spans:
        return None
    start, preamble = at + spans[-1].end, [span.item for span in spans]
    return _longest(_repeated(data, at, start, body, preamble) for body in led if _shares_middle(data, start, body))
