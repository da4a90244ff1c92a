"""What the model is sent of a history: the preamble, a checkpoint's replacement, and the items past its cursor."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, Self

from foldline.context.hidden_calls import Exchange, spliced
from foldline.context.history import History
from foldline.context.notes import Notes
from foldline.formats.items import Item, Kind, total_tokens
from foldline.formats.responses import tool_secrets
from foldline.formats.stored import decode_stored
from foldline.store.records import Checkpoint


@dataclass(slots=True, eq=False)
class Window:
    """A checkpoint, ready for use."""

    checkpoint: Checkpoint
    items: list[Item]
    notes: Notes
    cursor_hint: int = 0
    anchor_hint: int = 0

    @classmethod
    def of(cls, checkpoint: Checkpoint, history: History) -> Self:
        """Raises ValueError if it was written in a version that this one can't read."""
        items = tool_secrets.with_secrets(decode_stored(checkpoint.replacement), history.items)
        return cls(checkpoint, items, Notes.load(checkpoint.summary))

    def cursor_in(self, history: History) -> int | None:
        """None unless `history` is one that this checkpoint was made for."""
        anchor = history.position(self.checkpoint.anchor, self.anchor_hint)
        cursor = None if anchor is None else history.position(self.checkpoint.cursor, self.cursor_hint)
        if anchor is None or cursor is None:
            return None
        self.anchor_hint, self.cursor_hint = anchor, cursor
        following = history.items[cursor : cursor + 1]
        if following and following[0].kind is Kind.RESULT:
            return cursor if any(item.call_id == following[0].call_id for item in self.items) else None
        return cursor


class View(NamedTuple):
    history: History
    window: Window | None = None
    cursor: int = 0
    exchanges: Mapping[bytes, Exchange] = MappingProxyType({})

    @property
    def window_id(self) -> str:
        return self.window.checkpoint.id if self.window else ""

    @property
    def replacement(self) -> list[Item]:
        return self.window.items if self.window else []

    @property
    def fold(self) -> int:
        """How many raw items the checkpoint's summary and memory cover."""
        if not self.window:
            return 0
        return self.history.position(self.window.checkpoint.fold, self.window.checkpoint.folded_items) or 0

    def between(self, start: int, end: int | None = None) -> list[Item]:
        return spliced(self.history, start, len(self.history) if end is None else end, self.exchanges)

    def items(self) -> list[Item]:
        return self.history.preamble + self.replacement + self.between(self.cursor)

    def raw_tokens(self) -> int:
        """The size of the items with no compaction."""
        replaced = self.window.checkpoint.replaced_tokens if self.window else 0
        return replaced + total_tokens(self.history.preamble) + total_tokens(self.history.items[self.cursor :])
