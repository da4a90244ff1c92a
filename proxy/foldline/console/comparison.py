"""The request at which a checkpoint was installed: as it would have been sent, and as it was.

Leading instructions are on neither side, since a checkpoint leaves them alone.
"""

from collections import Counter
from dataclasses import dataclass

from foldline.console import fates, lookup
from foldline.console.archive import REDACTED, cursor_position, format_of, items_in, read_chain
from foldline.formats.items import Item
from foldline.store import Store
from foldline.store.records import Checkpoint

_SHADOW = "This checkpoint was made in shadow mode. The model was sent the whole history, and lost nothing."


@dataclass(slots=True)
class Entry:
    """An item, and what a checkpoint did with it."""

    item: Item
    fate: str  # one of `fates.MEANINGS`
    number: int = 0  # its place in the raw history, from 1; 0 for an item of a replacement


@dataclass(slots=True)
class Comparison:
    """A request's items before and after a checkpoint. `before` is empty if they were not archived."""

    checkpoint: Checkpoint
    before: list[Entry]
    after: list[Entry]
    notes: list[str]

    @staticmethod
    def tally(entries: list[Entry]) -> str:
        return ", ".join(f"{count:,} {fate}" for fate, count in Counter(entry.fate for entry in entries).most_common())


def is_shadow(checkpoint: Checkpoint) -> bool:
    return checkpoint.tenant.endswith("-shadow")


def compare(store: Store, checkpoint: Checkpoint) -> Comparison:
    format = format_of(lookup.conversation(store, checkpoint.conversation))
    replacement = items_in(checkpoint.replacement, format)
    after, notes = [Entry(item, fates.origin(item)) for item in replacement], [_SHADOW] * is_shadow(checkpoint)
    if not checkpoint.segment:
        notes.append(
            f"Its {checkpoint.folded_items:,} folded items were not archived, so only the replacement is shown."
        )
        return Comparison(checkpoint, [], after, notes)
    chain, previous = read_chain(store, checkpoint.segment, format), store.checkpoint(checkpoint.previous)
    earlier = items_in(previous.replacement, format) if previous else []
    start = cursor_position(store, chain, previous) if previous else 0
    cursor = max(cursor_position(store, chain, checkpoint), start)
    replaced = [*earlier, *chain.items(start, cursor)]
    numbers = [0] * len(earlier) + list(range(start + 1, cursor + 1))
    before = list(map(Entry, replaced, fates.judge(replaced, replacement), numbers))
    for entry in before[: len(earlier)]:
        if entry.fate == "kept" and fates.origin(entry.item) == "cut":  # it stays as the last checkpoint cut it
            entry.fate = "cut"
    untouched = [Entry(item, "kept", number) for number, item in enumerate(chain.items(cursor), cursor + 1)]
    return Comparison(checkpoint, before + untouched, after + untouched, notes + [REDACTED] * chain.redacted)
