"""One item of a history: a message, a call, a result or a piece of reasoning.

An item keeps its bytes and a few small facts, not its parsed value, so a cached history costs little more than its
size. Two echoes of one item share a fingerprint, whatever the client did to ids, status and key order.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self, TypeGuard

from foldline.codec import jsonio, tokens
from foldline.codec.jsonio import Json, as_list, as_object, as_text
from foldline.formats import edits
from foldline.formats.calls import Call, Redact, Result

BULKY_BYTES = 32_000  # an item past this is most likely an image or a file
MEDIA_GONE = "[An image or file was here; Foldline left it out.]"
_MESSAGE_OVERHEAD, _CALL_OVERHEAD = 4, 10


class Kind(Enum):
    """The part that an item plays, in any format."""

    USER = auto()  # a message in the user's role, typed or injected
    INSTRUCTION = auto()  # a system or developer message
    ASSISTANT = auto()
    REASONING = auto()
    CALL = auto()  # the client answers it with a RESULT
    RESULT = auto()
    HOSTED = auto()  # a call that the upstream ran itself
    SETUP = auto()  # defines tools or settings from here on
    COMPACTION = auto()  # a provider's opaque summary
    TRIGGER = auto()  # asks the upstream to compact
    REFERENCE = auto()  # stands for an item stored upstream
    OTHER = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and every pass over a history calls it


MODEL_KINDS = frozenset({Kind.ASSISTANT, Kind.REASONING, Kind.CALL, Kind.HOSTED, Kind.REFERENCE})


class Media(NamedTuple):
    """What one image or file amounts to, or all those of an item."""

    tokens: int = 0
    images: int = 0
    inline_bytes: int = 0
    surplus: int = 0  # how many tokens fewer the models that scale images down count
    unseen: int = 0  # parts whose size can only be guessed


_NO_MEDIA = Media()


class CheckpointState(NamedTuple):
    """What stands behind a checkpoint message that a client handed back, as the store would hold it."""

    notes: bytes
    memory: bytes
    covered: list[str]  # marks of the messages that it stands for


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """A message that was split into several items, so that it can be sent on as the client wrote it."""

    raw: bytes
    count: int


class Item(ABC):
    """The base of each format's item. It never changes: every edit returns a copy."""

    __slots__ = (
        "__dict__",
        "_held",
        "_media",
        "_tokens",
        "call_id",
        "fingerprint",
        "from_model",
        "id",
        "kind",
        "size",
        "type",
    )

    not_text: ClassVar[frozenset[str]]  # fields that the model doesn't read
    media_types: ClassVar[frozenset[str]]  # the types of content part that aren't text
    # Few items have any of these, so they take no slot.
    referent: "Item | None" = None  # what a REFERENCE stands for, where that is known
    source: Source | None = None  # an edited copy has none
    is_redacted = False  # it has the fingerprint of the item that it was made from
    sketch: "Sketch | None" = None  # set if it was recognised by one, and not parsed
    checkpoint_state: CheckpointState | None = None

    def __init__(self, raw: bytes, value: object = None) -> None:
        fields = value if isinstance(value, dict) else as_object(jsonio.loads(raw) if value is None else value)
        self._held: bytes | memoryview = raw
        self.type, self.id, self.kind, self.call_id = self._classify(fields)
        self.from_model, self.size = self.kind in MODEL_KINDS, len(raw)  # the size is in bytes
        self.fingerprint = jsonio.sha256(self._meaning(fields), len(raw))[:16]
        self._tokens = -1
        self._media: Media | None = None

    @classmethod
    def of(cls, value: Json) -> Self:
        return cls(jsonio.dumps(value), value)

    def __repr__(self) -> str:
        return f"Item({self.raw[:120]!r})"

    @abstractmethod
    def _classify(self, fields: Json) -> tuple[str, str, Kind, str]:
        """Its type, its id, its kind, and the id that ties a call to its result."""

    @abstractmethod
    def _meaning(self, fields: Json) -> object:
        """What its fingerprint covers. Stored digests depend on this."""

    @abstractmethod
    def _measure(self, part: Json) -> Media: ...

    @abstractmethod
    def _is_opaque(self, holder: Json, name: str, *, at_top: bool) -> bool:
        """Whether redaction must leave a field alone: an id, a signature or inline media."""

    @abstractmethod
    def _shortened(self, room: int, hint: str) -> Self: ...

    @abstractmethod
    def call(self, redact: Redact) -> Call:
        """The call in a CALL or HOSTED item."""

    @abstractmethod
    def result(self, redact: Redact) -> Result:
        """The result in a RESULT or HOSTED item."""

    @abstractmethod
    def answered(self, text: str) -> "Item":
        """A result for this call."""

    @property
    def raw(self) -> bytes:
        """A large item may be a view of its request's body. Reading it lets go of that body."""
        if isinstance(held := self._held, memoryview):
            held = self._held = bytes(held)
        return held

    @property
    def value(self) -> Json:
        """Parsed anew on each use."""
        return as_object(jsonio.loads(self.raw))

    @property
    def text(self) -> str:
        """All that the model can read in it."""
        contents = list(self._contents(self._readable()))
        texts = [part for part in contents if isinstance(part, str)]
        if len(texts) == len(contents):
            self._media = _NO_MEDIA  # this saves a search
        return "\n".join(texts)

    @property
    def tokens(self) -> int:
        if self._tokens < 0:
            self._tokens = self.referent.tokens if self.referent else self._count(self._readable())
        return self._tokens

    @property
    def media(self) -> tuple[int, int]:
        """The number of its images, and the bytes of all the media that it holds inline."""
        return (self.referent.media[0], 0) if self.referent else self._all_media()[1:3]

    # What `steps` needs to know. Most formats have no exceptions to these.

    @property
    def leads(self) -> bool:
        """Whether it belongs to the preamble, if only such items precede it."""
        return self.kind is Kind.INSTRUCTION

    @property
    def tool_type(self) -> str:
        """Pairs a call with its result where either lacks an id."""
        return ""

    @property
    def is_async(self) -> bool:
        """A call whose result may come turns later."""
        return False

    @property
    def expects_more(self) -> bool:
        """A call or result after which more items of the same step are due."""
        return False

    @property
    def can_detach(self) -> bool:
        """Whether it is valid without the reasoning that led to it."""
        return True

    @property
    def stands_alone(self) -> bool:
        """Whether this call and its result are valid without the rest of their step."""
        return self.can_detach

    @property
    def can_shorten(self) -> bool:
        return self.kind in (Kind.RESULT, Kind.CALL, Kind.ASSISTANT, Kind.HOSTED)

    @property
    def tool_secrets(self) -> list[tuple[str, str]]:
        """The credentials in the tools that it defines, each with its name."""
        return []

    def without_tool_secrets(self) -> Self:
        return self

    def detached(self) -> Self:
        """Without whatever ties it to its reasoning."""
        return self

    @classmethod
    def merged(cls, output: Sequence["Item"]) -> "list[Item] | None":
        """What a client echoes of several rounds' output. None where each item stays apart."""
        return None

    def readable(self, redact: Redact) -> str:
        """All its text, with a call's arguments decoded."""
        if self.kind is Kind.HOSTED:
            return f"{self.call(redact).text}\n{self.result(redact).text}"
        return self.call(redact).text if self.kind is Kind.CALL else redact(self.text)

    def parts(self) -> list[Json]:
        """A message's content, always as parts."""
        content = self.value.get("content")
        return [self._text_part(content)] if isinstance(content, str) else list(map(as_object, as_list(content)))

    def attachments(self) -> list[Json]:
        """The images and files in it, as parts."""
        return [part for part in self._contents(self._readable()) if not isinstance(part, str)]

    def attaching(self, parts: list[Json]) -> "Item | None":
        """A result that `answered` made, with these images and files too. None where a result holds only text."""
        return None

    def with_parts(self, parts: list[Json]) -> Self:
        """Some of a message's parts as a message of their own."""
        return self.edited(content=parts, id=None)

    def edited(self, **changes: object) -> Self:
        """A copy with fields replaced, or removed where None. The other fields keep their bytes."""
        fields = jsonio.encoded_members(self.raw)
        fields |= {name: jsonio.dumps(value) for name, value in changes.items()}
        kept = {name: value for name, value in fields.items() if changes.get(name, value) is not None}
        return type(self)(jsonio.join_object(kept))

    def shortened(self, size: int, hint: str = "") -> Self:
        """Within about `size` tokens, its texts cut in the middle. `hint` goes into the marker of each cut."""
        return self if self.tokens <= size else self._shortened(size - _MESSAGE_OVERHEAD - _CALL_OVERHEAD, hint)

    def redacted(self, redact: Redact) -> Self:
        """With every string but the opaque ones passed through `redact`. Recall finds it by the same handle."""
        fields = self.value

        def is_opaque(holder: Json, name: str) -> bool:
            return self._is_opaque(holder, name, at_top=holder is fields)

        cleaned = edits.map_strings(fields, lambda text: edits.redacted_text(text, redact), is_opaque)
        if cleaned == fields:
            return self
        safe = self.of(edits.without_logprobs(cleaned))
        safe.fingerprint, safe.is_redacted = self.fingerprint, True
        return safe

    def without_first_media(self) -> Self:
        """With a note in place of its first image or file."""
        lists: list[Any] = [fields := self.value]
        for holder in lists:
            for at, part in enumerate(holder.values() if isinstance(holder, dict) else holder):
                if isinstance(holder, list) and self._is_media(part):
                    holder[at] = self._text_part(MEDIA_GONE)
                    return self.of(fields)
                if isinstance(part, dict | list):
                    lists.append(part)
        return self

    def _text_part(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def _is_media(self, value: object) -> TypeGuard[Json]:
        return isinstance(value, dict) and as_text(value.get("type")) in self.media_types

    def _readable(self) -> Json:
        return self.value

    def _contents(self, fields: Json) -> Iterator[str | Json]:
        """The texts and media parts in `fields`, in order."""
        waiting: list[Any] = [fields]
        while waiting:
            value = waiting.pop()
            if isinstance(value, str) or self._is_media(value):
                yield value
            elif isinstance(value, list):
                waiting += reversed(value)
            elif isinstance(value, dict):
                waiting += [part for name, part in reversed(value.items()) if name not in self.not_text]

    def _count(self, fields: Json) -> int:
        texts = sum(tokens.count(part) for part in self._contents(fields) if isinstance(part, str))
        return (_CALL_OVERHEAD if self.call_id else _MESSAGE_OVERHEAD) + texts + self._all_media().tokens

    def _may_hold_media(self) -> bool:
        return any(map(self.raw.__contains__, _quoted(self.media_types)))

    def _all_media(self) -> Media:
        if self._media is None:
            contents = self._contents(self._readable()) if self._may_hold_media() else ()
            found = [self._measure(part) for part in contents if not isinstance(part, str)]
            self._media = Media(*map(sum, zip(*found, strict=True))) if found else _NO_MEDIA
        return self._media

    def _shortened_parts(self, parts: list[Any], room: int, hint: str) -> list[Json]:
        """One text, and the media that fit beside it."""
        text = "\n".join(filter(None, (part_text(as_object(part)) for part in parts)))
        media_room, kept = max(room // 2, room - tokens.count(text[: max(room, 0) * 8])), []
        attached = list(filter(self._is_media, parts))
        for part in attached:
            if (cost := self._measure(part).tokens) <= media_room:
                kept.append(part)
                media_room, room = media_room - cost, room - cost
        note = f"\n{MEDIA_GONE}" if len(kept) < len(attached) else ""
        return [self._text_part(tokens.cut_middle(text, room - tokens.count(note), hint) + note), *kept]


@cache
def _quoted(names: frozenset[str]) -> list[bytes]:
    """The same word inside a text has its closing quote escaped, so it doesn't match."""
    return [jsonio.dumps(name) for name in names]


class Sketch:
    """What is known of an item, without its bytes. Where the same bytes come again, they need no parsing."""

    __slots__ = ("_facts", "_hash", "_size", "_type")

    def __init__(self, item: Item) -> None:
        self._type = type(item)
        self._facts = item.id, item.type, item.kind, item.call_id, item.fingerprint, item._tokens, item._media
        if item.sketch:
            self._size: int = item.sketch._size
            self._hash: int = item.sketch._hash
        else:
            # Only an object shows by its last byte that it has ended. A reference has to be looked up again.
            is_whole = item.raw.endswith(b"}") and item.kind is not Kind.REFERENCE and not item.source
            self._size = item.size if is_whole else 0
            self._hash = hash(item.raw)  # 64 bits under the process's secret key, so nobody can make a collision

    def item_at(self, data: bytes, at: int) -> Item | None:
        """A large item stays in `data` until it is read, and most never are."""
        end = at + self._size
        if not (self._size and data.startswith(b"}", end - 1)) or hash(raw := data[at:end]) != self._hash:
            return None
        item = self._type.__new__(self._type)
        item.id, item.type, item.kind, item.call_id, item.fingerprint, item._tokens, item._media = self._facts
        item.from_model, item.size = item.kind in MODEL_KINDS, self._size
        item._held, item.sketch = raw if self._size < BULKY_BYTES else memoryview(data)[at:end], self
        return item


def total_tokens(items: Iterable[Item]) -> int:
    # Reads the slot where it can: calling the property costs more than all the rest.
    return sum([item._tokens if item._tokens >= 0 else item.tokens for item in items])


def guessed_tokens(items: Iterable[Item]) -> int:
    """Counts nothing: an item that is yet to be counted is taken for English or code."""
    return sum([item._tokens if item._tokens >= 0 else item.size // 4 for item in items])


def uncounted_bytes(items: Iterable[Item]) -> int:
    return sum([item.size for item in items if item._tokens < 0])


def most_tokens(items: Iterable[Item]) -> int:
    """A bound that costs no counting: no token is shorter than a byte. Only media can cost more than their bytes."""
    return sum([item._tokens if item._tokens >= 0 else _bound(item) for item in items])


def _bound(item: Item) -> int:
    return item.tokens if item.referent or item._all_media() is not _NO_MEDIA else item.size


def image_surplus(items: Iterable[Item]) -> int:
    """How many tokens fewer than `Item.tokens` a model counts if it scales images down."""
    pictured = [item for item in items if item._media is not _NO_MEDIA or item.referent]
    return sum([(item.referent or item)._all_media().surplus for item in pictured])


def has_unseen(items: Iterable[Item]) -> bool:
    """Whether any stands for content whose size Foldline can only guess."""
    return any((item.kind is Kind.REFERENCE and not item.referent) or item._all_media().unseen for item in items)


def by_source(items: Sequence[Item]) -> Iterator[tuple[Sequence[Item], bytes]]:
    """Each run of items that is a whole message, with its bytes; and each other item alone, with its own."""
    at = 0
    while at < len(items):
        source = items[at].source
        run = items[at : at + source.count] if source else ()
        if source and len(run) == source.count and all(item.source is source for item in run):
            yield run, source.raw
        else:
            yield (run := items[at : at + 1]), items[at].raw
        at += len(run)


def raw_bytes(items: Iterable[Item]) -> list[bytes]:
    return [held if type(held := item._held) is bytes else item.raw for item in items]


def encode_items(items: Iterable[Item]) -> bytes:
    return jsonio.join_array(raw_bytes(items))


def part_text(part: Json) -> str:
    return as_text(part.get("text"))


def with_text(part: Json, text: str) -> Json:
    return part | {"text": text}
