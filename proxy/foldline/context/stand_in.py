"""The first part of a replacement: what stands in for the folded items, squeezed into the room that it is given."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from foldline.codec import tokens
from foldline.context import checkpoint_message, user_messages
from foldline.context.budgets import Allowances, TokenBudget
from foldline.context.decision import phase
from foldline.context.folded_state import FoldedState
from foldline.context.redaction import Redactor
from foldline.context.view import View
from foldline.formats import steps
from foldline.formats.items import Item, Kind, total_tokens
from foldline.policy import Settings

_RETAINED_WITH_OPAQUE = 64_000
_LEAST_TASK = 100
_LOADED_TOOLS, _LOADED_TOOLS_OF_ROOM = 0.15, 0.25  # of the window, and of what unanswered input leaves of it
_ESSENTIAL = 0.15  # of the window: what the user's words and the summary hold on to against a large step


@dataclass(frozen=True, slots=True)
class ReplacementInput:
    """What a replacement is built from and for."""

    view: View
    space: TokenBudget
    settings: Settings
    redact: Redactor
    recall: bool  # the model can read back what is cut
    index: bool  # the name index is wanted

    @property
    def tool_budget(self) -> int:
        """For the tools that searches have loaded. They give way to unanswered input, which is never cut."""
        items = self.view.history.items
        room = self.space.room - total_tokens(items[steps.settled(items) :])
        return int(min(self.space.usable * _LOADED_TOOLS, room * _LOADED_TOOLS_OF_ROOM))

    def redacted(self, items: list[Item]) -> list[Item]:
        return self.redact.items(items)


class StandIn:
    """The rules, the user's messages and the checkpoint message, for one fold point and any amount of room."""

    def __init__(self, given: ReplacementInput, folded: FoldedState) -> None:
        self.given, self.folded = given, folded
        settings, items, notes = given.settings, given.view.history.items[: folded.position], folded.notes
        self.messages = user_messages.sort_messages(items, settings.injected)
        # Redaction may lengthen a message, so it comes before the message is measured.
        self.typed, self.format = given.redacted(self.messages.typed), given.view.history.format

        carried = self.format.carried(items, given.tool_budget)
        in_force = [item for item in carried if not (notes.opaque and item.kind is Kind.COMPACTION)]
        for own in in_force:  # a sealed replacement brings its own copy back
            self.messages.injected.pop((Kind.INSTRUCTION, own.fingerprint), None)
        self.required = given.redacted(in_force)
        self.floor = total_tokens(self.required)
        budget_is_set = "user_messages" in settings.budgets.model_fields_set
        self.wanted = given.space.parts(
            typed=total_tokens(self.typed),
            injected=total_tokens(given.redacted(list(self.messages.injected.values()))),
            pinned=sum(tokens.count(line) + 1 for line in notes.pinned),
            summary=tokens.count(notes.summary),
            user_budget=_RETAINED_WITH_OPAQUE if notes.opaque and not budget_is_set else None,
        )
        if not given.index:
            self.wanted = replace(self.wanted, index=0)
        if not notes.steps:
            self.wanted = replace(self.wanted, baseline=0, index=0)
        self.overhead = checkpoint_message.OVERHEAD + total_tokens(notes.opaque) if folded.position else 0

    @property
    def size(self) -> int:
        return self.floor + self.overhead + self.wanted.total

    @property
    def essential(self) -> int:
        wanted = self.wanted
        parts = (wanted.user_messages, wanted.injected, wanted.pinned, wanted.summary)
        # Squeezing levels every part, so these stay whole only if the memory has room to match the largest.
        words = sum(parts) + min(wanted.baseline, max(parts)) + min(wanted.index, max(parts))
        return self.floor + self.overhead + min(words, int(self.given.space.usable * _ESSENTIAL))

    def lay_out(self, room: int, tail: list[Item]) -> tuple[list[Item], dict[Hashable, Item]]:
        """Its items within `room`, and the injected context, which is placed apart."""
        spare = room - self.floor - self.overhead
        while spare >= 0 and self.folded.position:
            items, injected = self._within(self.wanted.squeezed(spare), tail)
            if (excess := total_tokens(items) + total_tokens(injected.values()) - room) <= 0:
                return items, injected
            spare = min(spare, self.wanted.total) - max(excess, spare // 20)
        # With no room even for the checkpoint message, the model should still have its task.
        task = self.given.redacted(self.messages.typed[-1:])
        least = 0 if phase(self.given.view) == "pre_turn" else _LEAST_TASK
        return self.required + user_messages.within(task, max(room - self.floor, least), recall=False), {}

    def _within(self, parts: Allowances, tail: list[Item]) -> tuple[list[Item], dict[Hashable, Item]]:
        given, notes = self.given, self.folded.notes
        typed = user_messages.within(self.typed, parts.user_messages, given.recall)
        context = given.redacted(list(self.messages.injected.values()))
        kinds = dict(zip(context, self.messages.injected, strict=True))
        injected = {kinds.get(item, item): item for item in user_messages.within(context, parts.injected, given.recall)}
        summary = tokens.cut_middle(notes.summary, parts.summary) if parts.summary else ""
        memory = ""
        if parts.baseline or parts.index:
            visible = "\n".join([summary, *(item.text for item in [*typed, *injected.values(), *tail])])
            memory = self.folded.memory.render(parts.baseline, parts.index, visible)
        text = checkpoint_message.briefing(
            notes,
            memory=memory,
            summary=summary,
            pinned=checkpoint_message.pinned_text(notes.pinned, parts.pinned),
            omitted=max(len({item.fingerprint for item in self.messages.typed}) - len(typed), 0),
            recall=given.recall,
        )
        bare = notes.opaque and not (memory or summary or notes.pinned)
        return [*self.required, *typed, *notes.opaque, *([] if bare else [self.format.message(text)])], injected
