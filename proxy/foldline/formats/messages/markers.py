"""Cache markers. Only a marker makes the upstream cache a prefix.

A request may have four, and none that lasts an hour may follow one that lasts five minutes. Foldline's marker on a
replacement is the first among the messages, so that is the one to give way.
"""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter

from foldline.codec.jsonio import Json
from foldline.formats.items import Item, Kind
from foldline.formats.messages.items import of_messages

BRIEF: Json = {"type": "ephemeral"}

_LASTING: Json = {"type": "ephemeral", "ttl": "1h"}
_MOST = 4
_MARKABLE = (Kind.USER, Kind.RESULT, Kind.ASSISTANT, Kind.CALL)


def marked(items: Sequence[Item], end: int, marker: Json) -> list[Item]:
    """With a marker on the last of the first `end` items that can take one, unless it has one."""
    result = list(items)
    at = next((at for at in reversed(range(end)) if items[at].kind in _MARKABLE), None)
    if at is not None and not (item := of_messages(items[at])).markers:
        result[at] = item.with_marker(marker)
    return result


def within_rules(items: Sequence[Item], before: list[Json], after: list[Json]) -> list[Item]:
    """`before` are the markers on the tools and the system prompt, and `after` is the request's own, if it has one."""
    holders = [(at, of_messages(item)) for at, item in compress(enumerate(items), map(attrgetter("markers"), items))]
    result = list(items)
    while holders and len(before) + len(after) + sum(len(item.markers) for _, item in holders) > _MOST:
        at, item = holders.pop(0)
        result[at] = item.with_marker(None)
    if holders:
        (at, first), later = holders[0], [marker for _, item in holders[1:] for marker in item.markers] + after
        if _lasts(first.markers[0]) and not all(map(_lasts, before)):
            result[at] = first.with_marker(BRIEF)
        elif not _lasts(first.markers[-1]) and any(map(_lasts, later)):
            result[at] = first.with_marker(_LASTING)
    return result


def _lasts(marker: Json) -> bool:
    return marker.get("ttl") == "1h"
