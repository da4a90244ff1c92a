"""The first part of a replacement: what stands in for the folded items, squeezed into the room that it is given."""

from collections.abc import Container, Hashable
from dataclasses import dataclass, replace

from foldline.codec import tokens
from foldline.context import checkpoint_message, dialogue, user_messages
from foldline.context.budgets import Allowances, Needs, TokenBudget
from foldline.context.decision import phase
from foldline.context.folded_state import FoldedState
from foldline.context.memory import documents
from foldline.context.memory.reading import Reading
from foldline.context.memory.state import one_line
from foldline.context.memory.writer import MemoryBudgets, MemoryText, MemoryWriter
from foldline.context.redaction import Redactor
from foldline.context.user_messages import SortedMessages, Voice
from foldline.context.view import View
from foldline.formats import steps
from foldline.formats.items import Item, Kind, total_tokens
from foldline.policy import Settings

_RETAINED_WITH_OPAQUE = 64_000
_LEAST_TASK, _PLAN_SLACK = 100, 20
_QUOTED, _MOST_QUOTED = 50, 4  # characters of a message that the summariser is told of, and how many such
_LOADED_TOOLS, _LOADED_TOOLS_OF_ROOM = 0.15, 0.25  # of the window, and of what unanswered input leaves of it
_ESSENTIAL = 0.15  # of the window: what the user's words and the summary hold on to against a large step
_ANSWERS_GO = (
    ' Your older answers will go, so say what the user\'s short replies, such as "yes" or "option 2", agreed to, and '
    "what you explained or advised that they may come back to."
)


@dataclass(frozen=True, slots=True)
class ReplacementInput:
    """What a replacement is built from and for."""

    view: View
    space: TokenBudget
    settings: Settings
    redact: Redactor
    recall: bool  # the model can read back what is cut
    index: bool  # the name index is wanted, and with it the answers and the files in hand
    read_ahead: Reading | None = None  # of this history or its start, and for this replacement alone

    @property
    def tool_budget(self) -> int:
        """For the tools that searches have loaded. They give way to unanswered input, which is never cut."""
        items = self.view.history.items
        room = self.space.room - total_tokens(items[steps.settled(items) :])
        return int(min(self.space.usable * _LOADED_TOOLS, room * _LOADED_TOOLS_OF_ROOM))

    @property
    def has_tools(self) -> bool:
        """An agent with none can't be offered recall, so it gets more in the request."""
        return self.recall or self.view.history.first_call is not None

    def reading(self, folded: FoldedState) -> Reading:
        """Of all but the unanswered input."""
        items, folder = self.view.history.items, folded.memory.state.folder
        items = items[: max(steps.settled(items), folded.position)]
        if self.read_ahead and self.read_ahead.recent.folder == folder:
            self.read_ahead.catch_up(items, self.redact)
            return self.read_ahead
        in_hand, names = (self.space.for_memory(name, has_tools=self.has_tools) for name in ("in_hand", "index"))
        return Reading(items, folder, self.redact, in_hand=in_hand * self.index, names=names * self.index)

    def redacted(self, items: list[Item]) -> list[Item]:
        return self.redact.items(items)


class StandIn:
    """The dialogue and the checkpoint message, for one fold point and any amount of room."""

    def __init__(self, given: ReplacementInput, folded: FoldedState) -> None:
        self.given, self.folded, self.format = given, folded, given.view.history.format
        history, notes = given.view.history.items, folded.notes
        items = history[: folded.position]
        self.messages = user_messages.sort_messages(items, given.settings.injected)
        # Redaction may lengthen a message, so it comes before the message is measured.
        self.dialogue = [
            entry if entry.voice is Voice.MODEL else entry._replace(item=given.redact.item(entry.item))
            for entry in self.messages.dialogue
        ]
        carried = self.format.carried(items, given.tool_budget)
        in_force = [item for item in carried if not (notes.opaque and item.kind is Kind.COMPACTION)]
        for own in in_force:  # a sealed replacement brings its own copy back
            self.messages.injected.pop((Kind.INSTRUCTION, own.fingerprint), None)
        self.injected = {kind: given.redact.item(item) for kind, item in self.messages.injected.items()}
        self.notices = {at: entry.item for at, entry in enumerate(self.dialogue) if entry.voice is Voice.NOTICE}
        self.required = given.redacted(in_force)
        self.floor = total_tokens(self.required)
        reading = given.reading(folded)
        self.memory = MemoryWriter(folded.memory.state, reading, folded.position)
        in_hand = given.space.for_files(reading.files.reliance, has_tools=given.has_tools)
        self.wanted = given.space.parts(self._needs(in_hand * (given.index and notes.steps > 0)))
        if not given.index:
            self.wanted = replace(self.wanted, answers=0, index=0)
        if not notes.steps:
            self.wanted = replace(self.wanted, baseline=0, index=0)
        self.overhead = checkpoint_message.OVERHEAD + total_tokens(notes.opaque) if folded.position else 0

    def _needs(self, in_hand: int) -> Needs:
        settings, notes = self.given.settings, self.folded.notes
        budget_is_set = "user_messages" in settings.budgets.model_fields_set
        plan, _ = documents.render(self.folded.memory.state, self.given.space.usable, "")
        return replace(
            _needs_of(replace(self.messages, dialogue=self.dialogue, injected=self.injected), self.given),
            pinned=sum(tokens.count(line) + 1 for line in notes.pinned),
            summary=tokens.count(notes.summary),
            plan=tokens.count(plan) + _PLAN_SLACK * bool(plan),
            in_hand=self.memory.in_hand_tokens(in_hand),
            user_budget=_RETAINED_WITH_OPAQUE if notes.opaque and not budget_is_set else None,
        )

    @property
    def size(self) -> int:
        return self.floor + self.overhead + self.wanted.total

    @property
    def essential(self) -> int:
        return self.floor + self.overhead + min(self.wanted.words, int(self.given.space.usable * _ESSENTIAL))

    def lay_out(self, room: int, tail: list[Item]) -> tuple[list[Item], dict[Hashable, Item]]:
        """Its items within `room`, and the injected context, which is placed apart."""
        spare = room - self.floor - self.overhead
        while spare >= 0 and self.folded.position:
            items, injected = self._within(self.wanted.squeezed(spare, int(self.given.space.usable * _ESSENTIAL)), tail)
            if (excess := total_tokens(items) + total_tokens(injected.values()) - room) <= 0:
                return items, injected
            spare = min(spare, self.wanted.total) - max(excess, spare // 20, 1)
        # With no room even for the checkpoint message, the model should still have its task, if that is still open.
        if not self.dialogue or self._status({}):
            return self.required, {}
        least = 0 if phase(self.given.view) == "pre_turn" else _LEAST_TASK
        task = [entry for entry in self.dialogue if entry.voice is Voice.USER][-1:]
        return [*self.required, *dialogue.of_user(task, max(room - self.floor, least), recall=False).kept.values()], {}

    def _within(self, parts: Allowances, tail: list[Item]) -> tuple[list[Item], dict[Hashable, Item]]:
        given, notes = self.given, self.folded.notes
        user = dialogue.of_user(self.dialogue, parts.user_messages, given.recall)
        answers = dialogue.of_model(self.dialogue, user, parts.answers, self.format, given.redact, given.recall)
        context = dialogue.context_within(
            [*self.notices.values(), *self.injected.values()], parts.injected, given.recall
        )
        injected = {kind: context[item] for kind, item in self.injected.items() if item in context}
        notices = {at: context[item] for at, item in self.notices.items() if item in context}
        spoken = dialogue.joined(user, answers | notices, self.format)
        summary = tokens.cut_middle(notes.summary, parts.summary) if parts.summary else ""
        memory = MemoryText()
        if any(budgets := _of_memory(parts)):
            visible = "\n".join([summary, *(item.text for item in [*spoken, *injected.values(), *tail])])
            memory = self.memory.write(budgets, visible)
        status = self._status(answers)
        text = checkpoint_message.briefing(
            notes,
            memory=memory,
            summary=summary,
            pinned=checkpoint_message.pinned_text(notes.pinned, parts.pinned),
            omitted=len(user.dropped),
            status=status,
            recall=given.recall,
        )
        bare = notes.opaque and not (any(memory) or summary or notes.pinned)
        return [*self.required, *spoken, *notes.opaque, *([] if bare else [self.format.message(text)])], injected

    def _status(self, answers: Container[int]) -> str:
        """What became of the user's last folded message, where it could be mistaken for an open request."""
        last = {entry.voice: at for at, entry in enumerate(self.dialogue)}
        if Voice.USER not in last:
            return ""
        if last.get(Voice.INTERRUPTION, -1) > last[Voice.USER]:
            return checkpoint_message.INTERRUPTED
        return checkpoint_message.ANSWERED if self.messages.answered and last[Voice.MODEL] not in answers else ""


def _needs_of(messages: SortedMessages, given: ReplacementInput) -> Needs:
    typed = messages.of(Voice.USER, Voice.INTERRUPTION)
    return Needs(
        typed=total_tokens(typed),
        answers=total_tokens(messages.of(Voice.MODEL)),
        attached=sum(map(dialogue.attached_tokens, typed)),
        injected=total_tokens([*messages.injected.values(), *messages.of(Voice.NOTICE)]),
        acts=messages.acts or given.view.history.first_call is not None,
        has_tools=given.has_tools,
    )


def _of_memory(parts: Allowances) -> MemoryBudgets:
    return MemoryBudgets(parts.plan, parts.in_hand, parts.baseline, parts.index)


def what_stays(given: ReplacementInput, fold: int) -> str:
    """Tells a summariser what a fold at `fold` keeps of the dialogue, so that it carries the rest."""
    # The summary is yet to be made, so room is left for a usual one. The memory's parts count as full.
    messages, space = user_messages.sort_messages(given.view.history.items[:fold], given.settings.injected), given.space
    needs = replace(_needs_of(messages, given), summary=space.budget("summary") // 2, in_hand=space.usable)
    allowed = space.parts(needs)
    user = dialogue.of_user(messages.dialogue, allowed.user_messages, given.recall)
    return _what_the_user_keeps(messages, user) + _ANSWERS_GO * (needs.answers > allowed.answers)


def _what_the_user_keeps(messages: SortedMessages, user: dialogue.Selection) -> str:
    if not (user.dropped or user.shortened):
        return "The user's messages stay, so don't repeat them."

    def opening(at: int) -> str:
        return f'"{one_line(messages.dialogue[at].item.text, _QUOTED)}"'

    lost = []
    if user.dropped:
        ends = dict.fromkeys(map(opening, (user.dropped[0], user.dropped[-1])))
        lost.append(f"Left out: {len(user.dropped)}, from {' to '.join(ends)}.")
    if user.shortened:
        named = dict.fromkeys([*user.shortened[:1], *user.shortened[-_MOST_QUOTED:]])
        lost.append(f"Cut in the middle: {len(user.shortened)}, such as {', '.join(map(opening, named))}.")
    return (
        f"Not all of the user's messages will stay. {' '.join(lost)} Carry every requirement, permission and "
        "retraction in those that still holds. The others stay, so don't repeat them."
    )
