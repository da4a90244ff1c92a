"""What a checkpoint did with each item.

A fate is read from the replacement's content, not from its layout. So it holds where a message was split, joined to
another or quoted, and for checkpoints that any version wrote.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from foldline.codec.jsonio import Json
from foldline.console.reading import attachments
from foldline.context import rules, user_messages
from foldline.formats.calls import leaves
from foldline.formats.items import MEDIA_GONE, Item, Kind, part_text

MEANINGS = {
    "kept": "The model still has it word for word, in place or quoted. Reminders that a harness added may be gone.",
    "cut": "The model has a part of it.",
    "folded": "The model has only what the checkpoint message says or quotes of it.",
    "written": "Foldline or the provider wrote it, to stand for what was folded.",
}

_MESSAGES = (Kind.USER, Kind.ASSISTANT, Kind.INSTRUCTION)
_CUT = re.compile(r"(?:(?<!\s)\s++)?\[… \d+ characters cut by Foldline[^\n…]* …\]\s*")
_OWN_OPENINGS = ("[Foldline", "[Earlier messages were left out.]", rules.HEADING)
_SECTION = re.compile(r"<folded_(\w+)>(?:(?!<folded_).)*?</folded_\1>", re.DOTALL)
_DISTINCTIVE = 80  # characters: a shorter text may turn up in a summary by chance
_OPENING, _ENDING = 24, 12


def judge(before: Sequence[Item], replacement: Sequence[Item]) -> list[str]:
    """The fate of each of `before`. Of two equal items, it is the later that a checkpoint keeps."""
    fates, unpaired = [""] * len(before), list(replacement)
    keys: dict[str, Callable[[Item], Hashable]] = {"kept": _content, "cut": _call}
    for fate, key_of in keys.items():
        waiting = defaultdict(list)
        for item in unpaired:
            waiting[key_of(item)].append(item)
        for at in reversed(range(len(before))):
            if not fates[at] and (key := key_of(before[at])) and waiting.get(key):
                fates[at] = fate
                waiting[key].pop()
        unpaired = [item for items in waiting.values() for item in items]
    rest = _Texts(unpaired)
    for at in reversed(range(len(before))):
        fates[at] = fates[at] or rest.take(before[at])
    return fates


def origin(item: Item) -> str:
    """The fate of an item in a replacement, which shows by itself."""
    text = item.text
    if item.kind is Kind.COMPACTION or (item.kind in _MESSAGES and text.startswith(_OWN_OPENINGS)):
        return "written"
    return "cut" if _CUT.search(text) or MEDIA_GONE.rstrip(".]") in text else "kept"


def _content(item: Item) -> bytes:
    """The fingerprint of the text that is shown, since only one side may have kept that of a redacted original."""
    return type(item)(item.raw).fingerprint if item.is_redacted else item.fingerprint


def _call(item: Item) -> Hashable:
    """The same for a call or result and a shortened copy of it."""
    return item.call_id and (item.kind, item.call_id)


def _attachment(part: Json) -> str:
    """Its data or its address, which is its longest field."""
    return max((str(value) for _, value in leaves(part)), key=len)


@dataclass(slots=True)
class _Holder:
    """An item of the replacement that may hold the words of others. Each stretch of it stands for one original."""

    kind: Kind
    text: str
    sections: list[tuple[int, int]]  # of the checkpoint message
    cuts: list[tuple[int, int]]
    taken: set[int] = field(default_factory=set)  # where those stretches start

    def take(self, text: str, kind: Kind) -> str:
        """The fate of `text`, or nothing if it is not here."""
        head, *rest = _CUT.split(text) if "cut by Foldline" in text else [text]  # an earlier checkpoint may have cut it
        opening, at = head[:_OPENING], len(self.text)
        while opening and (at := self.text.rfind(opening, 0, at + len(opening) - 1)) >= 0:
            if at in self.taken:
                continue
            if self.text.startswith(text, at) and (len(text) >= _DISTINCTIVE or self._is_message(at, len(text), kind)):
                self.taken.add(at)
                return "kept"
            if self._is_cut(at, head, rest[-1] if rest else text):
                self.taken.add(at)
                return "cut"
        return ""

    def _is_message(self, at: int, size: int, kind: Kind) -> bool:
        fills_lines = not (self.text[:at].rpartition("\n")[2] + self.text[at + size :].partition("\n")[0]).strip()
        is_quoted = any(start <= at < end for start, end in self.sections)
        return fills_lines and not is_quoted and kind in (self.kind, Kind.INSTRUCTION)

    def _is_cut(self, at: int, head: str, tail: str) -> bool:
        """Whether the next marker stands between a start of `head` and an end of `tail`."""
        start, end = next((cut for cut in self.cuts if cut[0] > at), (at, at))
        shown = self.text[at:start]
        if not shown or not (head.startswith(shown) or shown.startswith(head)):
            return False
        return tail[-_ENDING:] in self.text[end:] or not self.text[end:].strip()


class _Texts:
    """The words and attachments of a replacement's items that are no plain copies."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._attachments = [_attachment(part) for item in items for part in attachments(item)]
        self._holders = []
        for item in reversed(items):
            text = item.text
            sections, cuts = ([found.span() for found in each.finditer(text)] for each in (_SECTION, _CUT))
            self._holders.append(_Holder(item.kind, text, sections, cuts))
        self._all = "\n".join(holder.text for holder in self._holders)

    def take(self, item: Item) -> str:
        if item.kind in _MESSAGES:
            own = user_messages.sort_messages([item], ()).of(user_messages.Voice.USER) or [item]
            texts = [part_text(part) for piece in own for part in piece.parts()]
        else:
            texts = [item.text] if item.kind is Kind.RESULT else []
        found = {self._take_text(text.strip(), item.kind) for text in texts if text.strip()}
        if len(texts) > 1 and not any(found):  # a message's parts may be joined before they are cut
            found = {self._take_text("\n".join(filter(None, texts)).strip(), item.kind)}
        found |= {self._take_attachment(_attachment(part)) for part in attachments(item)}
        return "kept" if found == {"kept"} else "cut" if any(found) else "folded"

    def _take_text(self, text: str, kind: Kind) -> str:
        if text[: _OPENING // 2] not in self._all:
            return ""
        return next(filter(None, (holder.take(text, kind) for holder in self._holders)), "")

    def _take_attachment(self, attachment: str) -> str:
        if attachment not in self._attachments:
            return ""
        self._attachments.remove(attachment)
        return "kept"
