"""An item as a person reads it, and the search through such texts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from foldline.codec.jsonio import Json, as_text
from foldline.formats.calls import leaves, unescaped
from foldline.formats.items import Item, Kind

ROLES = {
    "user": (Kind.USER,),
    "assistant": (Kind.ASSISTANT,),
    "call": (Kind.CALL, Kind.HOSTED),
    "result": (Kind.RESULT,),
    "reasoning": (Kind.REASONING,),
    "instruction": (Kind.INSTRUCTION,),
}

_TERM = re.compile(r'"([^"]+)"|(\S+)')
_PICTURE = re.compile(r"data:image/(?:png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")
_BEFORE_MATCH, _AFTER_MATCH = 30, 160


def readable(item: Item) -> str:
    """Its text, with JSON's escapes read and a line for each image or file."""
    if item.kind in (Kind.CALL, Kind.HOSTED):
        text = f"{item.call(str).name}\n{item.readable(str)}"
    elif (text := item.text) and item.kind is Kind.RESULT and text.startswith(("{", "[")):
        text = unescaped(text)
    lines = [text, *map(_label, attachments(item))]
    return "\n".join(filter(None, lines)) or ("[encrypted]" if item.kind in (Kind.REASONING, Kind.COMPACTION) else "")


def attachments(item: Item) -> Iterator[Json]:
    raw = item.raw
    waiting: list[object] = [item.value] if any(name.encode() in raw for name in item.media_types) else []
    while waiting:
        if isinstance(part := waiting.pop(), list):
            waiting += reversed(part)
        elif isinstance(part, dict) and as_text(part.get("type")) in item.media_types:
            yield part
        elif isinstance(part, dict):
            waiting += reversed(part.values())


def pictures(item: Item) -> list[str]:
    """The data URLs of the images that it holds itself. One at an address is never fetched."""
    urls = []
    for part in attachments(item):
        fields = {name: as_text(value) for name, value in leaves(part)}
        urls += [*fields.values(), f"data:{fields.get('media_type')};base64,{fields.get('data')}"]
    return list(filter(_PICTURE.fullmatch, urls))


def _label(part: Json) -> str:
    fields, type = dict(leaves(part)), as_text(part.get("type"))
    kind = "image" if "image" in type or "screenshot" in type else type.removeprefix("input_")
    name = as_text(fields.get("filename") or fields.get("title"))
    return f"[{kind}: {name}]" if name else f"[{kind}]"


@dataclass(frozen=True, slots=True)
class Search:
    """Words and "quoted phrases". A text matches if it holds them all, in any letter case."""

    terms: list[re.Pattern[str]]

    @classmethod
    def of(cls, query: str) -> Self:
        terms = [(phrase or word).split() for phrase, word in _TERM.findall(query)]
        return cls([re.compile(r"\s+".join(map(re.escape, words)), re.IGNORECASE) for words in terms if words])

    def finds(self, item: Item, role: str) -> bool:
        """`role` is one of `ROLES`, or empty for any."""
        if role and item.kind not in ROLES[role]:
            return False
        text = readable(item) if self.terms else ""
        return all(term.search(text) for term in self.terms)

    def position(self, text: str) -> int:
        """Where the longest term first occurs, since that says most about what is wanted."""
        found = max(self.terms, key=lambda term: len(term.pattern)).search(text) if self.terms else None
        return found.start() if found else 0

    def excerpt(self, text: str) -> str:
        at = self.position(text)
        start = max(at - _BEFORE_MATCH, 0)
        return "…" * bool(start) + " ".join(text[start : at + _AFTER_MATCH].split())

    def marked(self, text: str) -> list[str]:
        """`text` in pieces, of which every second one is a match."""
        either = "|".join(term.pattern for term in self.terms)
        return re.split(f"({either})", text, flags=re.IGNORECASE) if either else [text]
