"""What the model is sent of a history: the preamble, a checkpoint's replacement, and the items past its cursor."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, Self

from foldline.context.hidden_calls import HiddenCalls, spliced
from foldline.context.history import History
from foldline.context.notes import Notes
from foldline.formats import steps
from foldline.formats.items import Item, Kind, total_tokens
from foldline.formats.stored import decode_stored
from foldline.store.records import Checkpoint


@dataclass(slots=True, eq=False)
class LoadedCheckpoint:
    """A checkpoint with its replacement and notes decoded. The hints only save searches."""

    record: Checkpoint
    items: list[Item]
    notes: Notes
    cursor_hint: int = 0
    anchor_hint: int = 0

    @classmethod
    def of(cls, record: Checkpoint, history: History) -> Self:
        """Raises ValueError if it was written in a version that this one can't read."""
        items = history.format.restored(decode_stored(record.replacement, history.format), history.items)
        return cls(record, items, Notes.load(record.summary, history.format))

    def cursor_in(self, history: History) -> int | None:
        """None unless `history` is one that this checkpoint was made for."""
        anchor = history.position(self.record.anchor, self.anchor_hint)
        cursor = None if anchor is None else history.position(self.record.cursor, self.cursor_hint)
        if anchor is None or cursor is None:
            return None
        self.anchor_hint, self.cursor_hint = anchor, cursor
        following = history.items[cursor : cursor + 1]
        if following and following[0].kind is Kind.RESULT:
            return cursor if any(item.call_id == following[0].call_id for item in self.items) else None
        return cursor


class View(NamedTuple):
    """A history as the model sees it. With no checkpoint and no hidden calls, that is the history itself."""

    history: History
    checkpoint: LoadedCheckpoint | None = None
    cursor: int = 0  # the raw items from here on follow the replacement
    hidden_calls: Mapping[bytes, HiddenCalls] = MappingProxyType({})
    stale_reasoning: int = 0  # the upstream no longer takes the reasoning among this many raw items

    @property
    def checkpoint_id(self) -> str:
        return self.checkpoint.record.id if self.checkpoint else ""

    @property
    def replacement(self) -> list[Item]:
        return self.checkpoint.items if self.checkpoint else []

    @property
    def fold(self) -> int:
        """How many raw items the checkpoint's summary and memory cover."""
        if not self.checkpoint:
            return 0
        return self.history.position(self.checkpoint.record.fold, self.checkpoint.record.folded_items) or 0

    def between(self, start: int, end: int | None = None) -> list[Item]:
        """Raw items, with the hidden calls among them put back."""
        end = len(self.history) if end is None else end
        if start >= self.stale_reasoning:
            return spliced(self.history, start, end, self.hidden_calls)
        middle = min(self.stale_reasoning, end)
        stale = spliced(self.history, start, middle, self.hidden_calls)
        return steps.detached(stale) + spliced(self.history, middle, end, self.hidden_calls)

    def past_preamble(self) -> list[Item]:
        return self.replacement + self.between(self.cursor)

    def items(self) -> list[Item]:
        return self.history.preamble + self.past_preamble()

    def raw_tokens(self) -> int:
        """The size of the items with no compaction."""
        replaced = self.checkpoint.record.replaced_tokens if self.checkpoint else 0
        return replaced + total_tokens(self.history.preamble) + total_tokens(self.history.items[self.cursor :])
