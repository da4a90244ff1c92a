"""How much of what the agent went on to need was still in its request.

Only steps past the window count. Everything is judged by plain text search, so that it owes nothing to how the
checkpoint's own memory reads a history.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from foldline.context.user_messages import is_typed
from foldline.formats.calls import leaves
from foldline.formats.items import Item, Kind

_WORD = re.compile(r"[\w./-]{6,200}", re.ASCII)
_NAME_LIKE = re.compile(r"[a-z][A-Z]|[A-Za-z][_./]\w|[A-Za-z]\d|\d[A-Za-z]")
_REPLACED_KEY = re.compile(r"old[_a-z]{0,12}", re.IGNORECASE)
_LEAST_LINE, _LEAST_ANSWER_LINE, _MESSAGE_START, _ANSWERS = 20, 30, 200, 10


@dataclass
class Retention:
    """Counts, each beside how many of them were lost, so that they add up over transcripts."""

    names: int = 0  # paths, symbols and ids that a call took from the history
    names_lost: int = 0
    edits: int = 0  # that quote lines which the agent had seen
    edits_blind: int = 0
    answer_lines: int = 0  # of the model's last ten final answers, whenever the user speaks
    answer_lines_lost: int = 0
    user_messages: int = 0
    user_messages_lost: int = 0


class Judge:
    """Reads one transcript once, and then judges any request made from it."""

    def __init__(self, items: list[Item]) -> None:
        self._items, self._texts = items, [item.readable(str) for item in items]
        self._first_seen: dict[str, int] = {}
        for at, text in enumerate(self._texts):
            for name in _names(text):
                self._first_seen.setdefault(name, at)
        self._typed = [at for at, item in enumerate(items) if item.kind is Kind.USER and is_typed(items, at, ())]
        before_user = (at - 1 for at in range(1, len(items)) if items[at].kind is Kind.USER)
        self._answers = [at for at in before_user if items[at].kind is Kind.ASSISTANT]

    def add(self, total: Retention, request: str, end: int, output_end: int) -> None:
        """`request` is the text that the model was given for the first `end` items."""
        said = {self._texts[at].strip()[-_MESSAGE_START:] for at in self._typed if at < end}
        total.user_messages += len(said)
        total.user_messages_lost += sum(text not in request for text in said)
        if end - 1 in self._typed:
            answers = [self._texts[at] for at in self._answers if at < end][-_ANSWERS:]
            lines = {line for text in answers for line in _lines(text, _LEAST_ANSWER_LINE)}
            total.answer_lines += len(lines)
            total.answer_lines_lost += sum(line not in request for line in lines)
        for at in range(end, output_end):
            if self._items[at].kind is Kind.CALL:
                names = {name for name in _names(self._texts[at]) if self._first_seen[name] < end}
                total.names += len(names)
                total.names_lost += sum(name not in request for name in names)
                if seen := [
                    line for line in _quoted(self._items[at]) if any(line in text for text in self._texts[:end])
                ]:
                    total.edits += 1
                    total.edits_blind += any(line not in request for line in seen)


def _names(text: str) -> set[str]:
    return {name for word in set(_WORD.findall(text)) if _NAME_LIKE.search(name := word.strip("./-"))}


def _lines(text: str, least: int) -> Iterator[str]:
    return (line for line in map(str.strip, text.splitlines()) if len(line) >= least)


def _quoted(call: Item) -> Iterator[str]:
    """The existing lines that an edit or a patch has to repeat."""
    for key, value in leaves(call.call(str).arguments):
        if isinstance(value, str) and "*** Update File" in value:
            yield from _lines("\n".join(line[1:] for line in value.splitlines() if line[:1] in (" ", "-")), _LEAST_LINE)
        elif isinstance(value, str) and _REPLACED_KEY.fullmatch(key):
            yield from _lines(value, _LEAST_LINE)
