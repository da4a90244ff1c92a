"""Carry the notes and the memory forward over newly folded items."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

from foldline.codec.jsonio import dumps
from foldline.context import pins, user_messages
from foldline.context.history import History, digest
from foldline.context.memory import Memory
from foldline.context.notes import Notes, ProducerOutput
from foldline.context.redaction import Redactor
from foldline.context.view import View
from foldline.formats import steps
from foldline.policy import Settings

NO_MATERIAL = ProducerOutput("baseline")


@dataclass(frozen=True, slots=True)
class FoldedState:
    """All that is remembered of the first `position` items."""

    position: int = 0
    notes: Notes = field(default_factory=Notes)
    memory: Memory = field(default_factory=Memory)

    @classmethod
    def of(cls, view: View) -> Self:
        if not view.checkpoint:
            return cls()
        return cls.stored(view.fold, view.checkpoint.notes, view.checkpoint.record.memory)

    @classmethod
    def stored(cls, position: int, notes: Notes, memory: bytes) -> Self:
        try:
            return cls(position, notes, Memory.load(memory))
        except ValueError:  # another version's; with no hash of the patterns, `advanced` makes it again
            return cls(position, replace(notes, patterns=""))

    def advanced(self, history: History, position: int, settings: Settings, redact: Redactor) -> "PendingFold":
        """All the work that needs no material, so that it can be done while a producer runs."""
        patterns = digest(dumps([[each.pattern for each in group] for group in (settings.redact, settings.pins)])).hex()
        start = self._inheriting(history, position)
        items = history.items[start.position : position]
        notes, memory, unread = start.notes, start.memory, items
        if notes.patterns != patterns and start.position:
            # Policy has changed what is secret or pinned, so what came from raw items is made again.
            notes = replace(notes, summary=redact(notes.summary), pinned=list(map(redact, notes.pinned)))
            memory, unread = Memory(), history.items[:position]
        summaries = [redact(text) for text in user_messages.sort_messages(items, settings.injected).summaries]
        unread = [item for item in unread if not user_messages.is_checkpoint(item)]
        notes = replace(notes, patterns=patterns).pinning(pins.pinned_lines(unread, settings.pins, redact))
        if settings.budgets.remembers:
            memory = memory.extended(unread, redact)
        return PendingFold(FoldedState(position, notes, memory), len(steps.output_starts(items)), summaries)

    def _inheriting(self, history: History, position: int) -> "FoldedState":
        """A checkpoint that the client handed back brings its data along."""
        for at in range(self.position, position):
            if state := history.items[at].checkpoint_state:
                with suppress(ValueError):  # without its data, the message's text is the earlier summary
                    notes = replace(Notes.load(state.notes, history.format), opaque=[], compaction_family="")
                    return self.stored(at + 1, notes, state.memory)
        return self


@dataclass(frozen=True, slots=True)
class PendingFold:
    """Folded state that lacks only its producer's output."""

    folded: FoldedState
    steps: int
    earlier_summaries: list[str]

    def completed(self, material: ProducerOutput = NO_MATERIAL) -> FoldedState:
        return replace(self.folded, notes=self.folded.notes.after(material, self.steps, self.earlier_summaries))
