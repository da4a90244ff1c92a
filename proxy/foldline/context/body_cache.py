"""Remember the last body of each live conversation, and find the one that a new body repeats.

Of a body that is too large to keep, the cache keeps a sketch of each item, and none of its bytes. The next
body brings those again, so old images take no room between steps, and are neither parsed nor kept during one.
"""

import re
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable
from functools import cache
from itertools import chain, islice

from foldline.context.body_reader import BULKY_BODY, Body, BodySketch, Match, leading
from foldline.context.history import History
from foldline.formats.body import read_items
from foldline.formats.items import BULKY_BYTES, Item, Sketch, by_source

Probe = tuple[int, bytes]  # a power of two, and the bytes that end that far into a body's history

_MOST_BODIES = 2_048  # a lookup past a changed preamble tries each of an account's
_PREAMBLE_BYTES = 256_000  # a changed preamble is looked past if it is within this
_END_BYTES = 64
_SKETCHED_BYTES = 1 << 16  # a smaller body is quick to read and count anew
_SKETCH_WEIGHT = 500
_LANDMARK_BYTES, _LANDMARK_ITEMS = 160, 8
_SKETCHES_SEARCHED = 8  # for past a changed preamble. The others must be in place, but for the spaces between items
_SPACES = 200


class BodyCache:
    """The last body of each live conversation, whole or sketched, within `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._weight = capacity, 0
        self._accounts: OrderedDict[Body, bytes] = OrderedDict()  # oldest first
        self._whole: dict[bytes, dict[Probe, list[Body]]] = {}  # by account
        self._sketched: dict[bytes, dict[Body, BodySketch]] = {}

    def __len__(self) -> int:
        return len(self._accounts)

    def match(self, data: bytes, empty: History) -> Match | None:
        account = empty.seed
        if whole := self._whole.get(account):
            # The search for a second array would go through all of a large body.
            for found in islice(_array_opening(empty.format.history_key).finditer(data, 0, BULKY_BODY), 3):
                if match := _in_place(data, found.end(), whole) or _past_preamble(data, found.end(), whole):
                    return match
        if len(data) >= _SKETCHED_BYTES:
            for tried, (body, sketched) in enumerate(reversed(self._sketched.get(account, {}).items())):
                if sketched.may_lead_to(data, _PREAMBLE_BYTES if tried < _SKETCHES_SEARCHED else _SPACES):
                    return Match(body, 0, 0, None)
        return None

    def remember(self, body: Body, replaces: Body | None) -> None:
        account = body.history.seed
        if replaces and replaces in self._accounts:
            self._drop(replaces)
        if body.end and body not in self._accounts:
            is_bulky = len(body.data) > max(BULKY_BODY, BULKY_BYTES * len(body.history))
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
        self._whole.setdefault(account, {}).setdefault(_probe_of(body), []).append(body)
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
        index = self._sketched if body.sketched else self._whole
        if body.sketched:
            del self._sketched[account][body]
        elif len(alike := self._whole[account][probe := _probe_of(body)]) > 1:
            alike.remove(body)
        else:
            del self._whole[account][probe]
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


def _probe(data: bytes, at: int, power: int) -> Probe:
    end = at + (1 << power)
    return power, data[max(end - _END_BYTES, at) : end]


def _probe_of(body: Body) -> Probe:
    """From the second quarter of its history, which its next step is likely to repeat, and no other."""
    at = body.envelope.history_at
    return _probe(body.data, at, max((body.end - at).bit_length() - 2, 0))


def _in_place(data: bytes, at: int, whole: dict[Probe, list[Body]]) -> Match | None:
    for power in reversed(range((len(data) - at).bit_length())):
        alike = whole.get(_probe(data, at, power))
        if alike and (match := _exact(data, at, alike) or _changed_tail(data, at, alike)):
            return match
    return None


def _exact(data: bytes, at: int, bodies: list[Body]) -> Match | None:
    for body in sorted(bodies, key=lambda body: body.envelope.history_at - body.end):
        items = memoryview(body.data)[body.envelope.history_at : body.end]
        end = at + len(items)
        if data.endswith(items[-_END_BYTES:], at, end) and data.startswith(items, at):
            return Match(body, at, end, None, len(body.boundaries.offsets))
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


def _past_preamble(data: bytes, at: int, whole: dict[Probe, list[Body]]) -> Match | None:
    """For clients whose system message tells the time."""
    led = [body for body in chain(*whole.values()) if body.history.preamble and not body.history.expanded_from]
    try:
        spans = leading(read_items(data[at : at + _PREAMBLE_BYTES], led[0].history.format, 0)) if led else []
    except (ValueError, RecursionError):
        return None
    if not spans:
        return None
    start, preamble = at + spans[-1].end, [span.item for span in spans]
    return _longest(_repeated(data, at, start, body, preamble) for body in led if _shares_middle(data, start, body))
