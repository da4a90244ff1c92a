"""A conversation's archived items by number, with what became of each. Only those that are looked at are decoded."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from foldline.console import fates
from foldline.console.archive import cursor_position, items_in, read_archive
from foldline.console.comparison import Entry
from foldline.console.reading import Search
from foldline.formats.items import Item
from foldline.formats.stored import decode_element
from foldline.store import Store
from foldline.store.records import Checkpoint, Conversation

_RIVALS = 2_000  # bounds the work for one page of a very long history
_LOSSES = ("kept", "cut", "folded")


class NumberedHistory:
    """Items are numbered from 1. Leading instructions count back from 0, so that a change in them breaks no link."""

    def __init__(self, store: Store, conversation: Conversation) -> None:
        self._store, self.archive = store, read_archive(store, conversation)
        raw = self.archive.chain.raw + [item.raw for item in self.archive.output]
        leading = [item.raw for item in self.archive.preamble] if raw else []
        self._raw, self.numbers = leading + raw, range(1 - len(leading), len(raw) + 1)
        self._decoded: dict[int, Item] = {}

    def item(self, number: int) -> Item:
        if number not in self._decoded:
            self._decoded[number] = decode_element(self._raw[number - self.numbers.start], self.archive.chain.format)
        return self._decoded[number]

    def find(self, search: Search, role: str, fate: str) -> Sequence[int]:
        found: Sequence[int] = self.numbers
        if search.terms or role:
            found = [number for number in found if search.finds(self.item(number), role)]
        return [entry.number for entry in self.entries(found) if entry.fate == fate] if fate else found

    def entries(self, numbers: Sequence[int]) -> list[Entry]:
        """With their fates at the latest checkpoint."""
        judged = self._fates(numbers, self.archive.checkpoint) if self.archive.checkpoint else {}
        return [Entry(self.item(number), judged.get(number, "kept"), number) for number in numbers]

    def story(self, number: int) -> list[tuple[Checkpoint, str]]:
        """The checkpoints that cut and folded an item, found by halving, since there may be hundreds."""
        line, checkpoint = list[Checkpoint](), self.archive.checkpoint
        while checkpoint:
            line.insert(0, replace(checkpoint, summary=b"", memory=b"", turn_context=b""))
            checkpoint = self._store.checkpoint(checkpoint.previous)

        @cache
        def loss(at: int) -> int:
            return _LOSSES.index(self._fates([number], line[at]).get(number, "kept"))

        worst = loss(len(line) - 1) if line else 0
        changes = sorted({bisect_left(range(len(line)), least, key=loss) for least in range(1, worst + 1)})
        return [(line[at], _LOSSES[loss(at)]) for at in changes]

    def _fates(self, numbers: Iterable[int], checkpoint: Checkpoint) -> dict[int, str]:
        """Of those that it replaced. What seems kept may be another item's words, so the latest are judged too."""
        chain = self.archive.chain
        cursor = cursor_position(self._store, chain, checkpoint)
        if not (replaced := {number for number in numbers if 0 < number <= cursor}):
            return {}
        judged = sorted(replaced.union(range(max(cursor - _RIVALS, 0) + 1, cursor + 1)))
        found = fates.judge(list(map(self.item, judged)), items_in(checkpoint.replacement, chain.format))
        return dict(zip(judged, found, strict=True))
