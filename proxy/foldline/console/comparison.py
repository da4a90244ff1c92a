"""The request at which a checkpoint was installed: as it would have been sent, and as it was.

Leading instructions are on neither side, since a checkpoint leaves them alone.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from foldline.console import lookup
from foldline.console.archive import REDACTED, cursor_position, format_of, items_in, read_chain
from foldline.formats.items import Item
from foldline.store import Store, queries
from foldline.store.records import Checkpoint


@dataclass(slots=True)
class Entry:
    """An item on one side of a comparison, and what the checkpoint did with it."""

    item: Item
    fate: str  # "kept" or "cut" on both sides; "folded" only before, and "written" only after


@dataclass(slots=True)
class Comparison:
    """A request's items before and after a checkpoint. `before` is empty if they were not archived."""

    checkpoint: queries.CheckpointInfo
    before: list[Entry]
    after: list[Entry]
    notes: list[str]

    @staticmethod
    def tally(entries: list[Entry]) -> str:
        return ", ".join(f"{count:,} {fate}" for fate, count in Counter(entry.fate for entry in entries).most_common())


def compare(store: Store, checkpoint: Checkpoint) -> Comparison:
    format = format_of(lookup.conversation(store, checkpoint.conversation))
    info, replacement = queries.info_of(checkpoint), items_in(checkpoint.replacement, format)
    if not checkpoint.segment:
        note = f"Its {checkpoint.folded_items:,} folded items were not archived, so only the replacement can be shown."
        return Comparison(info, [], [Entry(item, "written") for item in replacement], [note])
    chain, previous = read_chain(store, checkpoint.segment, format), store.checkpoint(checkpoint.previous)
    earlier, start = (
        (items_in(previous.replacement, format), cursor_position(store, chain, previous)) if previous else ([], 0)
    )
    before = [Entry(item, "folded") for item in (*earlier, *chain.items(start))]
    after = [Entry(item, "written") for item in (*replacement, *chain.items(cursor_position(store, chain, checkpoint)))]
    _pair_up(before, after)
    return Comparison(info, before, after, [REDACTED] * chain.redacted)


def _pair_up(before: list[Entry], after: list[Entry]) -> None:
    """From the end, because of two equal items it is the later that a checkpoint keeps."""
    unpaired = defaultdict(list)
    for entry in before:
        unpaired[_identity(entry.item)].append(entry)
    for entry in reversed(after):
        if originals := unpaired[_identity(entry.item)]:
            original = originals.pop()
            original.fate = entry.fate = "kept" if _content(original.item) == _content(entry.item) else "cut"


def _identity(item: Item) -> tuple[str, str] | bytes:
    """The same for a call or result and a shortened copy of it."""
    return (item.type, item.call_id) if item.call_id else _content(item)


def _content(item: Item) -> bytes:
    """The fingerprint of the text that is shown, since only one side may have kept that of a redacted original."""
    return type(item)(item.raw).fingerprint
