"""A conversation's archived items by number, with what became of each. Only those that are looked at are decoded."""

import re
from collections.abc import Sequence
from itertools import groupby

from foldline.console import fates
from foldline.console.archive import cursor_position, items_in, read_archive
from foldline.console.comparison import Entry
from foldline.console.reading import ROLES, Search, readable
from foldline.formats.items import Item
from foldline.formats.stored import decode_element
from foldline.store import Store
from foldline.store.records import Checkpoint, Conversation

_WORD = re.compile(r"[A-Za-z0-9_]+")
_MOST_CHECKPOINTS = 60  # that are read to tell one item's story


class Transcript:
    """Items are numbered from 1. Leading instructions count back from 0, so that a change in them breaks no link."""

    def __init__(self, store: Store, conversation: Conversation) -> None:
        self._store, self.archive = store, read_archive(store, conversation)
        raw = self.archive.chain.raw + [item.raw for item in self.archive.output]
        leading = [item.raw for item in self.archive.preamble] if raw else []
        self._raw, self.numbers = leading + raw, range(1 - len(leading), len(raw) + 1)

    def item(self, number: int) -> Item:
        return decode_element(self._raw[number - self.numbers.start], self.archive.chain.format)

    def find(self, search: Search, role: str, fate: str) -> Sequence[int]:
        found: Sequence[int] = self.numbers
        if search.terms or role:
            items = ((number, self.item(number)) for number in found)
            in_role = ((number, item) for number, item in items if not role or item.kind in ROLES[role])
            found = [number for number, item in in_role if not search.terms or search.matches(readable(item))]
        return [entry.number for entry in self.entries(found) if entry.fate == fate] if fate else found

    def entries(self, numbers: Sequence[int]) -> list[Entry]:
        """With their fates at the latest checkpoint."""
        items = {number: self.item(number) for number in numbers}
        judged = self._fates(items, self.archive.checkpoint) if self.archive.checkpoint and items else {}
        return [Entry(item, judged.get(number, "kept"), number) for number, item in items.items()]

    def story(self, number: int) -> list[tuple[Checkpoint, str]]:
        """Each checkpoint at which the item's fate changed, from the first that replaced it."""
        covering, checkpoint = list[Checkpoint](), self.archive.checkpoint
        while checkpoint and number > 0 and len(covering) < _MOST_CHECKPOINTS and number <= self._cursor(checkpoint):
            covering.append(checkpoint)
            checkpoint = self._store.checkpoint(checkpoint.previous)
        told = [(each, self._fates({number: self.item(number)}, each)[number]) for each in reversed(covering)]
        return [next(run) for _, run in groupby(told, lambda told: told[1])]

    def _cursor(self, checkpoint: Checkpoint) -> int:
        return cursor_position(self._store, self.archive.chain, checkpoint)

    def _fates(self, items: dict[int, Item], checkpoint: Checkpoint) -> dict[int, str]:
        cursor, replacement = self._cursor(checkpoint), items_in(checkpoint.replacement, self.archive.chain.format)

        def judged(some: dict[int, Item]) -> dict[int, str]:
            numbers = sorted(number for number in some if 0 < number <= cursor)
            return dict(zip(numbers, fates.judge([some[number] for number in numbers], replacement), strict=True))

        # What seems to be kept may be a later item's words. Those are found by a word of theirs, without decoding all.
        found, rivals = judged(items), dict[int, Item]()
        words = {_longest_word(items[number]): number for number in reversed(found) if found[number] != "folded"}
        if words:
            either = re.compile("|".join(words).encode())
            later = range(min(words.values()) + 1, cursor + 1)
            rivals = {
                n: self.item(n) for n in later if n not in items and either.search(self._raw[n - self.numbers.start])
            }
        return judged(items | rivals) if rivals else found


def _longest_word(item: Item) -> str:
    """One that JSON spells as it is."""
    return max(_WORD.findall(item.call_id or item.text[-200:]), key=len, default="")
