"""What recall searches: the client's history, and whatever the client has thrown away that the archive still has."""

from collections import Counter
from collections.abc import Iterable, Iterator

from foldline.formats.items import Item, Kind
from foldline.formats.stored import decode_stored
from foldline.state.request import Request
from foldline.store import Store


def discarded(store: Store, request: Request) -> tuple[list[Item], list[Item]]:
    """The histories that the client compacted away, and this one as it was archived."""
    history, record = request.history, request.conversation.record

    def items_to(end: str) -> list[Item]:
        segments = store.segments(end) or []
        return [item for segment in segments for item in decode_stored(segment.items, history.format)]

    own = store.find_segment(record.root, history.newest_first()) if history.is_restated else None
    return [item for end in record.archives.split() for item in items_to(end)], items_to(own[0]) if own else []


def with_originals(items: list[Item], archived: list[Item]) -> list[Item]:
    """`items`, with each result that the client has since changed as it first was."""
    originals = dict(_results(archived))
    changed = {item: originals[key] for key, item in _results(items) if key in originals}
    return [changed.get(item, item) for item in items]


def _results(items: Iterable[Item]) -> Iterator[tuple[tuple[str, int], Item]]:
    seen = Counter[str]()  # some servers repeat ids
    for item in items:
        if item.kind is Kind.RESULT:
            seen[item.call_id] += 1
            yield (item.call_id, seen[item.call_id]), item
