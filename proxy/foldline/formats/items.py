"""One item of a history: the bytes that the client sent, and what Foldline needs to know of them.

An item keeps its bytes and a few small facts, not its parsed value, so a cached history costs little more than its
size. Two echoes of one item share a fingerprint, whatever the client did to ids, status and key order.
"""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple, Self, TypeGuard

from foldline.codec import jsonio, tokens
from foldline.codec.jsonio import Json, as_list, as_object, as_text
from foldline.formats.responses import media


class Kind(Enum):
    USER = auto()  # a message in the user's role, typed or injected
    INSTRUCTION = auto()  # a system or developer message
    ASSISTANT = auto()
    REASONING = auto()
    CALL = auto()  # the client answers it with a RESULT
    RESULT = auto()
    HOSTED = auto()  # a call that the upstream ran itself
    SETUP = auto()  # defines tools or settings from here on
    COMPACTION = auto()
    TRIGGER = auto()
    REFERENCE = auto()  # stands for an item stored upstream
    OTHER = auto()


MODEL_KINDS = frozenset({Kind.ASSISTANT, Kind.REASONING, Kind.CALL, Kind.HOSTED, Kind.REFERENCE})

_ROLES = {"user": Kind.USER, "system": Kind.INSTRUCTION, "developer": Kind.INSTRUCTION, "assistant": Kind.ASSISTANT}
_TYPES = {
    "reasoning": Kind.REASONING,
    "program": Kind.CALL,
    "tool_search_call": Kind.CALL,
    "mcp_approval_request": Kind.CALL,
    "mcp_approval_response": Kind.RESULT,
    "mcp_list_tools": Kind.HOSTED,
    "additional_tools": Kind.SETUP,
    "configuration_update": Kind.SETUP,
    "compaction": Kind.COMPACTION,
    "compaction_trigger": Kind.TRIGGER,
    "item_reference": Kind.REFERENCE,
}
_TEXT_PARTS = ("input_text", "output_text", "text")
_ECHO_NOISE = frozenset(
    {"id", "status", "annotations", "logprobs", "phase", "created_by", "prompt_cache_breakpoint", "parsed"}
    | {"parsed_arguments", "internal_chat_message_metadata_passthrough"}
)
NOT_TEXT = _ECHO_NOISE | {
    "type",
    "role",
    "call_id",
    "encrypted_content",
    "approval_request_id",
    "caller",
    "fingerprint",
}
_MEDIA_MARKS = [name.encode() for name in (*media.MEDIA_PARTS, "image_generation_call")]
BULKY_BYTES = 32_000  # an item past this is most likely an image or a file
_MESSAGE_OVERHEAD, _CALL_OVERHEAD = 4, 10


class _Attached(NamedTuple):
    """The media in one item."""

    images: int = 0
    inline_bytes: int = 0
    surplus: int = 0  # how many tokens fewer the models that scale images down count
    unseen: bool = False  # the size of some can only be guessed


_NOTHING_ATTACHED = _Attached()


class Item:
    __slots__ = ("_attached", "_tokens", "call_id", "fingerprint", "id", "kind", "raw", "referent", "type")

    def __init__(self, raw: bytes, value: object = None) -> None:
        fields = as_object(jsonio.loads(raw) if value is None else value)
        self.raw = raw
        self.id = as_text(fields.get("id"))
        self.type = as_text(fields.get("type"))
        if not self.type and (self.id or "role" in fields):
            self.type = "message" if "role" in fields else "item_reference"
        self.kind = _kind(self.type, fields)
        self.call_id = _call_id(self.type, fields)
        self.fingerprint = jsonio.sha256(self._meaning(fields), len(raw))[:16]
        self.referent: Item | None = None  # what a REFERENCE stands for, where that is known
        self._tokens = -1
        self._attached: _Attached | None = None

    @classmethod
    def of(cls, value: Json) -> Self:
        return cls(jsonio.dumps(value), value)

    def __repr__(self) -> str:
        return f"Item({self.raw[:120]!r})"

    @property
    def size(self) -> int:
        """In bytes."""
        return len(self.raw)

    @property
    def value(self) -> Json:
        """Parsed anew on each use."""
        return as_object(jsonio.loads(self.raw))

    @property
    def from_model(self) -> bool:
        return self.kind in MODEL_KINDS

    @property
    def text(self) -> str:
        """All that the model can read in it."""
        return "\n".join(part for part in _contents(self._readable()) if isinstance(part, str))

    @property
    def tokens(self) -> int:
        if self._tokens < 0:
            self._tokens = self.referent.tokens if self.referent else self._count()
        return self._tokens

    @property
    def media(self) -> tuple[int, int]:
        """The number of its images, and the bytes of all the media that it holds inline."""
        attached = self._attachments()
        return (self.referent.media[0], 0) if self.referent else (attached.images, attached.inline_bytes)

    def edited(self, **changes: object) -> "Item":
        """A copy with fields replaced, or removed where None. The other fields keep their bytes."""
        fields = jsonio.encoded_members(self.raw)
        for name, value in changes.items():
            if value is None:
                fields.pop(name, None)
            else:
                fields[name] = jsonio.dumps(value)
        return Item(jsonio.join_object(fields))

    def _attachments(self) -> _Attached:
        if self._attached is None:
            may_hold = any(mark in self.raw for mark in _MEDIA_MARKS)
            self._attached = _attached_to(self.value) if may_hold else _NOTHING_ATTACHED
        return self._attached

    def _readable(self) -> Json:
        fields = self.value
        if self.type == "image_generation_call":
            fields["result"] = {"type": "input_image"}
        elif "tools" in fields:
            fields["tools"] = jsonio.dumps(fields["tools"]).decode()
        return fields

    def _count(self) -> int:
        fields = self._readable()
        size = _CALL_OVERHEAD if self.call_id else _MESSAGE_OVERHEAD
        size += media.encrypted_tokens(as_text(fields.get("encrypted_content")))
        parts = _contents(fields)
        return size + sum(tokens.count(part) if isinstance(part, str) else media.media_tokens(part) for part in parts)

    def _meaning(self, fields: Json) -> object:
        if self.kind in (Kind.HOSTED, Kind.REFERENCE) and self.id:
            return self.id
        meaning = _without_noise(fields) | {"type": self.type, "call_id": self.call_id}
        for name in ("content", "output"):
            if isinstance(parts := meaning.get(name), list):
                plain = [_plain_part(part) for part in parts]
                meaning[name] = plain[0] if len(plain) == 1 else plain
        return meaning


class Sketch:
    """What is known of an item, without its bytes. Where the same bytes come again, they need no parsing."""

    __slots__ = ("facts", "hash", "size")

    def __init__(self, item: Item) -> None:
        self.facts = item.id, item.type, item.kind, item.call_id, item.fingerprint, item._tokens, item._attached
        if isinstance(item, Recognised):
            self.size: int = item.size
            self.hash: int = item.hash
        else:
            # Only an object shows by its last byte that it has ended. A reference has to be looked up again.
            self.size = item.size if item.raw.endswith(b"}") and item.kind is not Kind.REFERENCE else 0
            self.hash = hash(item.raw)  # 64 bits under the process's secret key, so nobody can make a collision

    def item_at(self, data: bytes, at: int) -> Item | None:
        end = at + self.size
        if not (self.size and data.startswith(b"}", end - 1)) or hash(raw := data[at:end]) != self.hash:
            return None
        return Recognised(self, raw if self.size < BULKY_BYTES else memoryview(data)[at:end])


class Recognised(Item):
    """An item that a sketch knew. A large one stays in its request's body until it is read, and most never are."""

    __slots__ = ("_held", "hash")

    def __init__(self, sketch: Sketch, held: bytes | memoryview) -> None:
        self.id, self.type, self.kind, self.call_id, self.fingerprint, self._tokens, self._attached = sketch.facts
        self._held, self.hash, self.referent = held, sketch.hash, None

    @property
    def raw(self) -> bytes:  # type: ignore[override]
        """Reading lets go of the body, so an item that a checkpoint keeps doesn't keep the body too."""
        raw = self._held = bytes(self._held)
        return raw

    @property
    def size(self) -> int:
        return len(self._held)


def total_tokens(items: Iterable[Item]) -> int:
    # Reads the slot where it can: calling the property costs more than all the rest.
    return sum([item._tokens if item._tokens >= 0 else item.tokens for item in items])


def most_tokens(items: Iterable[Item]) -> int:
    """A bound that costs no counting: no token is shorter than a byte. Only media can cost more than their bytes."""
    return sum([item._tokens if item._tokens >= 0 else _bound(item) for item in items])


def _bound(item: Item) -> int:
    return item.tokens if item.referent or item._attachments() is not _NOTHING_ATTACHED else len(item.raw)


def image_surplus(items: Iterable[Item], model: str) -> int:
    """How many tokens fewer `model` counts than `Item.tokens`, which follows the newest rule for images."""
    if media.keeps_image_size(model):
        return 0
    pictured = [item for item in items if item._attached is not _NOTHING_ATTACHED or item.referent]
    return sum([(item.referent or item)._attachments().surplus for item in pictured])


def _attached_to(fields: Json) -> _Attached:
    if fields.get("type") == "image_generation_call":
        size = len(as_text(fields.get("result")))
        return _Attached(int(size > 0), size)
    if not (parts := [part for part in _contents(fields) if is_media(part)]):
        return _NOTHING_ATTACHED
    images = [part for part in parts if part["type"] in media.IMAGE_PARTS]
    surplus = sum(media.media_tokens(part) - media.media_tokens(part, scaled_down=True) for part in images)
    return _Attached(len(images), sum(map(media.inline_bytes, parts)), surplus, any(map(media.is_unseen, parts)))


def has_unseen(items: Iterable[Item]) -> bool:
    """Whether any stands for content whose size Foldline can only guess."""
    return any((item.kind is Kind.REFERENCE and not item.referent) or item._attachments().unseen for item in items)


def message(text: str, role: str = "user") -> Item:
    """A message of Foldline's own. It has no id, because the upstream would look one up."""
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return Item.of({"type": "message", "role": role, "content": [part]})


def leads(item: Item) -> bool:
    """Whether it belongs to the preamble, if only such items precede it."""
    return item.kind is Kind.INSTRUCTION or item.type == "additional_tools"


def encode_items(items: Iterable[Item]) -> bytes:
    return jsonio.join_array([item.raw for item in items])


def decode_items(array: bytes) -> list[Item]:
    text = array.decode()
    return [Item(text[start:end].encode(), value) for value, start, end in jsonio.elements(text, text.index("[") + 1)]


def parts_of(item: Item) -> list[Json]:
    """A message's content, always as parts."""
    content = item.value.get("content")
    if isinstance(content, str):
        return [{"type": "input_text", "text": content}]
    return [as_object(part) for part in as_list(content)]


def part_text(part: Json) -> str:
    return as_text(part.get("text"))


def is_media(value: object) -> TypeGuard[Json]:
    return isinstance(value, dict) and as_text(value.get("type")) in media.MEDIA_PARTS


def _kind(item_type: str, fields: Json) -> Kind:
    if item_type == "message":
        return _ROLES.get(as_text(fields.get("role")), Kind.OTHER)
    if item_type in _TYPES:
        return _TYPES[item_type]
    if item_type.endswith("_output"):
        return Kind.RESULT
    if item_type.endswith("_call"):
        return Kind.CALL if "call_id" in fields else Kind.HOSTED
    return Kind.OTHER


def _call_id(item_type: str, fields: Json) -> str:
    """What ties a call to its result, and an approval to the call that it allowed."""
    if item_type in ("mcp_approval_response", "mcp_call"):
        return as_text(fields.get("approval_request_id"))
    named_by_id = item_type in ("mcp_approval_request", "local_shell_call_output")
    return as_text(fields.get("call_id")) or (as_text(fields.get("id")) if named_by_id else "")


def _without_noise(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None and name not in _ECHO_NOISE}


def _plain_part(part: Any) -> object:
    if not isinstance(part, dict):
        return part
    return part.get("text") if part.get("type") in _TEXT_PARTS else _without_noise(part)


def _contents(fields: Json) -> Iterator[str | Json]:
    """The texts and media parts in an item, in order."""
    waiting: list[Any] = [fields]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str) or is_media(value):
            yield value
        elif isinstance(value, list):
            waiting += reversed(value)
        elif isinstance(value, dict):
            waiting += [part for name, part in reversed(value.items()) if name not in NOT_TEXT]
