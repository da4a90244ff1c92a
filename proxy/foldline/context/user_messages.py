"""Sort the messages among folded items: the dialogue, injected context, observations and earlier summaries.

Each part of a message is judged alone, because harnesses put their context and the user's words in one message. Text
that may be the user's counts as the user's.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from foldline.codec.jsonio import Json
from foldline.context import clients
from foldline.context.memory import text_actions
from foldline.formats.items import Item, Kind, part_text, with_text
from foldline.policy.values import Pattern

CHECKPOINT_PREFIX = "[Foldline checkpoint]"

_SUMMARY, _OBSERVATION = "summary", "observation"
_MOST_BLOCKS = 16
_LAST_TAG = re.compile(r"</[\w-]{1,80}>\Z")
_LONG_REMARK = 700  # bytes: a message between calls that is this long holds findings or a list of work
_ACKNOWLEDGEMENTS = ("Ok.", "Ok")  # aider writes these for the model after each of its own reports


class Voice(Enum):
    """Who speaks in an entry of the dialogue."""

    USER = auto()
    MODEL = auto()
    INTERRUPTION = auto()  # the harness, to say that the user stopped the turn
    NOTICE = auto()  # the harness, about one moment


class Utterance(NamedTuple):
    """One message of the dialogue."""

    voice: Voice
    item: Item
    origin: Item | None = None  # the message that it is a part of, which is what recall knows


@dataclass(slots=True)
class SortedMessages:
    """The messages of a history, by who really wrote them."""

    dialogue: list[Utterance] = field(default_factory=list)  # its notices are those since the user last spoke
    injected: dict[Hashable, Item] = field(default_factory=dict)  # the latest of each kind, in order
    later: set[Hashable] = field(default_factory=set)  # the kinds that came after the user last spoke
    summaries: list[str] = field(default_factory=list)
    answered: bool = False  # the model has ended a turn since the user last spoke
    acts: bool = False  # the model has called a tool, or acted in plain text

    def of(self, *voices: Voice) -> list[Item]:
        return [entry.item for entry in self.dialogue if entry.voice in voices]


def sort_messages(items: Sequence[Item], patterns: Sequence[Pattern]) -> SortedMessages:
    sorter = _Sorter(patterns)
    for item in items:
        sorter.add(item)
    return sorter.finished()


class _Sorter:
    """Takes a history's items in order. What the model said is judged by what follows it."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns, self._sorted = patterns, SortedMessages()
        self._spoken: list[Item] = []  # since the model's last action
        self._remark: Item | None = None  # its last words before an action, in case the turn gets no answer
        self._notices: dict[Hashable, Utterance] = {}
        self._stale: set[Utterance] = set()
        self._blocks: dict[str, set[str]] = {}  # the lines of the latest block in each unknown tag
        self._opening, self._mid_turn, self._observed = True, False, False

    def add(self, item: Item) -> None:
        self._opening &= not item.from_model
        if item.kind is Kind.ASSISTANT:
            if not (self._observed and item.text in _ACKNOWLEDGEMENTS):
                self._spoken.append(item)
            self._mid_turn = False
        elif item.kind in (Kind.CALL, Kind.HOSTED, Kind.RESULT):
            self._acted(keep=[each for each in self._spoken if each.size >= _LONG_REMARK])
        elif item.kind in (Kind.USER, Kind.INSTRUCTION):
            for kind, piece in _pieces(item, self._patterns, self._spoken[-1] if self._spoken else None):
                self._take(self._repeated_tag(piece) or kind if kind is Voice.USER else kind, piece, item)

    def finished(self) -> SortedMessages:
        if self._spoken and text_actions.calls_in(self._spoken[-1].text):
            self._sorted.dialogue += [Utterance(Voice.MODEL, item) for item in self._spoken]
        else:
            self._end_turn()
        self._sorted.dialogue = [entry for entry in self._sorted.dialogue if entry not in self._stale]
        return self._sorted

    def _take(self, kind: Hashable, piece: Item, origin: Item) -> None:
        messages, self._observed = self._sorted, kind == _OBSERVATION
        if self._observed:
            return self._acted(keep=[])
        self._end_turn()
        if kind == _SUMMARY:
            messages.summaries.append(piece.text)
        elif isinstance(kind, Voice):
            self._user_spoke(Utterance(kind, piece, origin))
        elif isinstance(kind, _Passing) and not self._opening:
            if kind in self._notices:
                self._stale.add(self._notices[kind])
            self._notices[kind] = Utterance(Voice.NOTICE, piece)
            messages.dialogue.append(self._notices[kind])
        else:
            # What a harness says ahead of the first answer is how it gives project instructions.
            key = piece.fingerprint if isinstance(kind, _Passing) else kind
            messages.injected.pop(key, None)
            messages.injected[key] = piece
            if not self._opening:
                messages.later.add(key)
        return None

    def _acted(self, keep: list[Item]) -> None:
        if self._spoken:
            self._sorted.dialogue += [Utterance(Voice.MODEL, item) for item in keep]
            self._remark, self._spoken = None if self._spoken[-1] in keep else self._spoken[-1], []
        self._sorted.acts = self._mid_turn = True

    def _end_turn(self) -> None:
        if self._spoken:
            self._sorted.dialogue += [Utterance(Voice.MODEL, item) for item in self._spoken]
            self._spoken, self._remark, self._sorted.answered = [], None, True

    def _user_spoke(self, entry: Utterance) -> None:
        messages = self._sorted
        messages.dialogue += [Utterance(Voice.MODEL, self._remark), entry] if self._remark else [entry]
        self._remark, messages.answered = None, False
        self._stale.update(self._notices.values())
        self._notices.clear()
        messages.later.clear()

    def _repeated_tag(self, piece: Item) -> Hashable:
        """Nobody types nearly the same tagged block again and again in the middle of the model's turn."""
        if not self._mid_turn:
            return None
        text = piece.text.strip()
        if not ((closing := clients.closing_tag(text)) and text.endswith(closing)):
            return None
        earlier = self._blocks.get(closing, set())
        lines = self._blocks[closing] = set(filter(None, text.splitlines()[1:-1]))
        return _Passing(closing) if len(lines & earlier) >= max(len(lines) / 2, 2) else None


class _Passing(NamedTuple):
    """The kind of a harness's message about one moment."""

    tag: str


def _pieces(item: Item, patterns: Sequence[Pattern], action: Item | None = None) -> list[tuple[Hashable, Item]]:
    """`action` is the model's message just before it."""
    if item.kind not in (Kind.USER, Kind.INSTRUCTION):
        return []
    groups: dict[Hashable, list[Json]] = {}
    for part in item.parts():
        judged = _judge_user(part, patterns, action) if item.kind is Kind.USER else _judge_instruction(item, part)
        for kind, piece in judged:
            # An observation may run on over several parts.
            runs_on = kind is Voice.USER and _OBSERVATION in groups and not clients.USERS_WORDS.search(part_text(piece))
            groups.setdefault(_OBSERVATION if runs_on else kind, []).append(piece)
    if len(groups) == 1:
        return [(kind, item) for kind in groups]
    return [(kind, item.with_parts(parts)) for kind, parts in groups.items()]


def _judge_instruction(item: Item, part: Json) -> Iterator[tuple[Hashable, Json]]:
    setting = clients.SETTING.match(part_text(part).lstrip())
    yield (Kind.INSTRUCTION, setting[0] if setting else item.fingerprint), part


def _judge_user(part: Json, patterns: Sequence[Pattern], action: Item | None) -> Iterator[tuple[Hashable, Json]]:
    """Blocks of injected context are taken off both ends of a text, and what is left is judged afresh."""
    whole = text = part_text(part).strip()
    if text_actions.is_observation(text, lambda: action.text if action else ""):
        words = clients.USERS_WORDS.search(text)
        yield _OBSERVATION, part
        if not words:
            return
        whole, text = "", text[words.start() :]
    for _ in range(_MOST_BLOCKS):
        kind, closing = _kind_of(text, patterns)
        if not 0 < (end := _block_end(text, closing)) < len(text):
            break
        yield kind, with_text(part, text[:end])
        text = text[end:].strip()
    kind, trailing = _kind_of(text, patterns)[0], list[tuple[Hashable, Json]]()
    while kind is Voice.USER and len(trailing) < _MOST_BLOCKS and (tag := _LAST_TAG.search(text[-90:])):
        start = text.rfind("\n" + clients.opening_tag(tag[0])) + 1
        if not start or (last := _kind_of(text[start:], patterns)[0]) is Voice.USER:
            break
        trailing.insert(0, (last, with_text(part, text[start:])))
        text = text[:start].strip()
    yield kind, part if text == whole else with_text(part, text)
    yield from trailing


def _block_end(text: str, closing: str) -> int:
    """Just past the tag that closes the block at the start of `text`, or 0. A block may quote one of its own kind."""
    if not closing:
        return 0
    depth = 0
    for tag in re.finditer(f"{re.escape(closing)}|{re.escape(clients.opening_tag(closing))}[ >]", text):
        depth += -1 if tag[0] == closing else 1
        if depth <= 0:
            return tag.end()
    at = text.find(closing)
    return at + len(closing) if at >= 0 else 0


def _kind_of(text: str, patterns: Sequence[Pattern]) -> tuple[Hashable, str]:
    """And the tag that closes it, if any."""
    if text.startswith(CHECKPOINT_PREFIX) or clients.CLIENT_SUMMARY.match(text):
        return _SUMMARY, ""
    closing = clients.closing_tag(text)
    if clients.INTERRUPTION.match(text):
        return Voice.INTERRUPTION, closing
    is_unclosed = text.startswith("<") and closing not in text
    if not is_unclosed and (standing := clients.STANDING.match(text)):
        return (Kind.USER, standing[0]), closing
    if pattern := next((pattern for pattern in patterns if pattern.match(text)), None):
        return pattern, ""
    passing = None if is_unclosed else clients.PASSING.match(text)
    return (_Passing(passing[1]), closing) if passing else (Voice.USER, "")


def is_typed(items: Sequence[Item], at: int, patterns: Sequence[Pattern]) -> bool:
    action = items[at - 1] if at and items[at - 1].kind is Kind.ASSISTANT else None
    return any(kind is Voice.USER for kind, _ in _pieces(items[at], patterns, action))


def is_observation(items: Sequence[Item], at: int) -> bool:
    """Whether the item at a position reports on the action just before it."""
    if not (0 < at < len(items) and items[at].kind is Kind.USER and items[at - 1].kind is Kind.ASSISTANT):
        return False
    return text_actions.is_observation(items[at].text, lambda: items[at - 1].text)


def without_superseded(items: Sequence[Item], newer: Sequence[Item]) -> list[Item]:
    """`items` less the injected context of which `newer` has its own."""
    kinds, kept = sort_messages(newer, ()).injected, []
    for item in items:
        pieces = _pieces(item, ())
        left = [piece for kind, piece in pieces if kind not in kinds]
        kept += [item] if len(left) == len(pieces) else left
    return kept


def is_checkpoint(item: Item) -> bool:
    return item.kind is Kind.USER and item.text.startswith(CHECKPOINT_PREFIX)
