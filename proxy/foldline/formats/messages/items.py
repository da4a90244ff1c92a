"""The items of the Messages API: one for each block of a message.

Each item's bytes are a valid message by themselves. A cache marker, or a text given as a string in place of a list,
makes no difference to a fingerprint.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self, TypeGuard

from foldline.codec import jsonio, media, tokens
from foldline.codec.jsonio import Json, as_list, as_object, as_text
from foldline.formats import edits
from foldline.formats.calls import Call, Redact, Result, arguments_of
from foldline.formats.items import Item, Kind, Media, Source

MARKER = "cache_control"
SETTINGS = "settings"  # the type of an item that holds a system message's `output_config`

_KINDS = {
    ("user", "tool_result"): Kind.RESULT,
    ("user", "compaction"): Kind.COMPACTION,
    ("assistant", "compaction"): Kind.COMPACTION,
    ("assistant", "text"): Kind.ASSISTANT,
    ("assistant", "thinking"): Kind.REASONING,
    ("assistant", "redacted_thinking"): Kind.REASONING,
    ("assistant", "tool_use"): Kind.CALL,
    ("system", "text"): Kind.INSTRUCTION,
}
_OTHER_BLOCKS = {"user": Kind.USER, "assistant": Kind.HOSTED, "system": Kind.SETUP}
_ROLES = {kind: role for role, kind in _OTHER_BLOCKS.items()} | {kind: role for (role, _), kind in _KINDS.items()}

# Fields that clients add, drop or change when they echo a block.
_ECHO_NOISE = frozenset({MARKER, "citations", "caller", "parsed_output"})
# Fields that the upstream checks, and that hold none of the conversation's text.
_STRUCTURE = frozenset({"type", "role", "id", "tool_use_id", "signature", "encrypted_content", "encrypted_index"})
_PATCH, _MOST_PATCHES, _OLDER_MOST_PATCHES, _TOKENS_A_PAGE = 28, 4_784, 1_568, 2_500
_SEAL_OVERHEAD, _SEALED_TOKEN = 1_100, 6  # characters of base64; a low guess, which reported usage makes up for


class MessagesItem(Item):
    """A message of one block. One that Foldline can't make sense of is kept as it is."""

    __slots__ = ()

    not_text = _ECHO_NOISE | _STRUCTURE
    media_types = frozenset({"image", "document"})
    is_own = False  # Foldline has just written it

    def _classify(self, fields: Json) -> tuple[str, str, Kind, str]:
        role, block = as_text(fields.get("role")), _first_block(fields)
        if not (block_type := as_text(block.get("type"))):
            return SETTINGS if role == "system" and fields.get("output_config") else "", "", Kind.OTHER, ""
        kind = _KINDS.get((role, block_type)) or _OTHER_BLOCKS.get(role, Kind.OTHER)
        is_paired = kind in (Kind.CALL, Kind.RESULT, Kind.HOSTED)
        return block_type, "", kind, as_text(block.get("tool_use_id") or block.get("id")) if is_paired else ""

    def _meaning(self, fields: Json) -> object:
        return fields | {"content": _plain(fields.get("content"))}

    @property
    def role(self) -> str:
        """Empty for a message that has no known role or no block."""
        if self.kind is Kind.COMPACTION:
            return as_text(self.value.get("role"))
        return "system" if self.type == SETTINGS else _ROLES.get(self.kind, "")

    @property
    def block(self) -> Json:
        return _first_block(self.value)

    @property
    def encoded_blocks(self) -> bytes:
        """Its content without the brackets, ready to be joined to its neighbours'."""
        span = self._content_span
        return self.raw[span] if span else jsonio.dumps(self.parts())[1:-1]

    @cached_property
    def _content_span(self) -> slice | None:
        """Kept, since the items of a replacement are joined anew for every request."""
        content = jsonio.encoded_members(self.raw).get("content", b"")
        start = self.raw.find(content)
        return slice(start + 1, start + len(content) - 1) if content.startswith(b"[") else None

    @cached_property
    def markers(self) -> list[Json]:
        """Its cache markers, in order."""
        return markers_in(self.value.get("content")) if MARKER.encode() in self.raw else []

    @property
    def leads(self) -> bool:
        """The API has its instructions in `system`, so a history has no preamble."""
        return False

    @property
    def expects_more(self) -> bool:
        """The result of a server's tool may come in a later message."""
        return self.kind is Kind.HOSTED and self.type.endswith("_tool_use")

    @property
    def stands_alone(self) -> bool:
        """A call that the server's own code made needs the block that ran the code."""
        return b'"caller"' not in self.raw or as_object(self.block.get("caller")).get("type") in (None, "direct")

    @property
    def can_shorten(self) -> bool:
        return self.kind in (Kind.CALL, Kind.ASSISTANT) or (self.kind is Kind.RESULT and not self.loaded_tools)

    @property
    def loaded_tools(self) -> list[str]:
        """The deferred tools that this result of a tool search loads."""
        if self.kind not in (Kind.RESULT, Kind.HOSTED) or b'"tool_reference"' not in self.raw:
            return []
        content = self.block.get("content")
        found = map(as_object, as_list(content) or as_list(as_object(content).get("tool_references")))
        return [as_text(each.get("tool_name")) for each in found if each.get("type") == "tool_reference"]

    def call(self, redact: Redact) -> Call:
        block = self.block
        name = redact(as_text(block.get("name"))) or self.type.removesuffix("_tool_result")
        return Call(name, arguments_of(block.get("input", {}), redact))

    def result(self, redact: Redact) -> Result:
        block = self.block
        texts = [part for part in self._contents({"content": block.get("content")}) if isinstance(part, str)]
        code = as_object(block.get("content")).get("return_code")
        return Result(redact("\n".join(texts)), code if type(code) is int else None, block.get("is_error") is True)

    def answered(self, text: str) -> Item:
        return of_block("user", {"type": "tool_result", "tool_use_id": self.call_id, "content": text})

    def attaching(self, parts: list[Json]) -> Item | None:
        content = [self._text_part(self.text), *map(_unmarked, parts)]
        return of_block("user", {"type": "tool_result", "tool_use_id": self.call_id, "content": content})

    def with_marker(self, marker: Json | None) -> Self:
        """With this cache marker in place of any that it has."""
        if not (marker or self.markers):
            return self
        blocks = [_unmarked(block) for block in self.parts()]
        if marker:
            blocks[-1] |= {MARKER: marker}
        return self._with_same_meaning(blocks)

    def without_citations(self) -> Self:
        """They point at documents and search results by position."""
        if self.kind is not Kind.ASSISTANT or b'"citations"' not in self.raw or not self.block.get("citations"):
            return self
        return self._with_same_meaning([_without(block, "citations") for block in self.parts()])

    def _with_same_meaning(self, blocks: list[Json]) -> Self:
        other = self.edited(content=blocks)
        other.fingerprint, other.is_redacted, other._tokens = self.fingerprint, self.is_redacted, self._tokens
        return other

    def _is_media(self, value: object) -> TypeGuard[Json]:
        """A document may also be plain text."""
        return super()._is_media(value) and as_object(value.get("source")).get("type") in ("base64", "url", "file")

    def _readable(self) -> Json:
        fields = self.value
        if "input" in (block := _first_block(fields)):
            block["input"] = jsonio.dumps(block["input"]).decode()
        elif self.type == "redacted_thinking":
            block["signature"] = block.pop("data", "")
        return fields

    def _count(self, fields: Json) -> int:
        """The model reads what is sealed in a signature or a search result, of which the text is at most a summary."""
        size, block = super()._count(fields), _first_block(fields)
        if self.kind is Kind.REASONING:
            return max(size, _sealed_tokens(block.get("signature")))
        found = map(as_object, as_list(block.get("content")) if self.kind is Kind.HOSTED else ())
        return size + sum(_sealed_tokens(each.get("encrypted_content")) for each in found)

    def _measure(self, part: Json) -> Media:
        data = as_text(part["source"].get("data"))
        if part["type"] == "document":
            return Media(media.pdf_pages(data) * _TOKENS_A_PAGE or media.UNSEEN_FILE, inline_bytes=len(data), unseen=1)
        size = media.image_size(data) if data else None
        patches = math.ceil(size[0] / _PATCH) * math.ceil(size[1] / _PATCH) if size else media.UNSEEN_IMAGE
        newest = min(patches, _MOST_PATCHES)
        return Media(newest, 1, len(data), max(newest - _OLDER_MOST_PATCHES, 0), unseen=not data)

    def _is_opaque(self, holder: Json, name: str, *, at_top: bool) -> bool:
        holder_type = as_text(holder.get("type"))
        if name in ("id", "tool_use_id"):  # a tool's input may have such a field too
            return as_text(holder[name]) == self.call_id
        if name in ("data", "media_type"):
            return holder_type in ("base64", "redacted_thinking")
        if name in ("type", "signature"):
            return holder_type in (self.type, "text", "base64", "tool_reference", "ephemeral", *self.media_types)
        return (at_top and name == "role") or (name.startswith("encrypted_") and self.kind is not Kind.CALL)

    def _shortened(self, room: int, hint: str) -> Self:
        block = self.block
        if self.kind is Kind.CALL:
            arguments = edits.shortened_arguments(jsonio.dumps(block.get("input")).decode(), room, hint)
            return self.edited(content=[block | {"input": jsonio.loads(arguments.encode())}])
        if self.kind is Kind.RESULT:
            return self.edited(content=[block | {"content": self._cut(block.get("content"), room, hint)}])
        return self.edited(content=self._cut(self.parts(), room, hint))

    def _cut(self, content: object, room: int, hint: str) -> str | list[Json]:
        if isinstance(content, str):
            return tokens.cut_middle(content, room, hint)
        found = self._contents({"content": content})
        cut = self._shortened_parts(
            [self._text_part(each) if isinstance(each, str) else each for each in found], room, hint
        )
        return [part for part in cut if part.get("text", "media").strip()]  # the API refuses a blank text


def of_messages(item: Item) -> MessagesItem:
    """For code that only Messages requests reach."""
    assert isinstance(item, MessagesItem)
    return item


def of_block(role: str, block: Json) -> MessagesItem:
    return MessagesItem.of({"role": role, "content": [block]})


def message(text: str, role: str = "user") -> Item:
    """A message of Foldline's own. Only the newest models take system messages, so it never is one."""
    if role == "developer":
        role, text = "user", f"<system-reminder>\n{text}\n</system-reminder>"
    item = of_block(role, {"type": "text", "text": text})
    item.is_own = True
    return item


def split(raw: bytes, value: object) -> Sequence[Item]:
    fields = as_object(value)
    role, blocks = as_text(fields.get("role")), _blocks(fields.get("content"))
    has_settings = role == "system" and bool(fields.get("output_config"))
    if len(blocks) + has_settings < 2 or role not in _OTHER_BLOCKS:
        return (MessagesItem(raw, fields),)
    opening = b'{"role":"%b","content":[' % role.encode()
    items = [
        MessagesItem(b"%b%b]}" % (opening, encoded), {"role": role, "content": [block]})
        for block, encoded in zip(blocks, _encoded_blocks(raw, blocks), strict=True)
    ]
    if has_settings:
        items.append(MessagesItem.of({"role": role, "content": [], "output_config": fields["output_config"]}))
    source = Source(raw, len(items))
    for item in items:
        item.source = source
    return items


def markers_in(blocks: object) -> list[Json]:
    """The cache markers in a list of blocks or tools, in order."""
    found = []
    for block in map(as_object, as_list(blocks)):
        found += markers_in(block.get("content"))
        if marker := as_object(block.get(MARKER)):
            found.append(marker)
    return found


def _blocks(content: object) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else as_list(content)


def _encoded_blocks(raw: bytes, blocks: list[Any]) -> list[bytes]:
    """Each block of a message in the client's own bytes, so that no number in a tool's input is respelt."""
    content = jsonio.encoded_members(raw)["content"].decode()
    if not content.startswith("["):
        return [jsonio.dumps(block) for block in blocks]
    return [content[start:end].encode() for _, start, end in jsonio.elements(content, 1)]


def _first_block(fields: Json) -> Json:
    return as_object(blocks[0]) if (blocks := _blocks(fields.get("content"))) else {}


def _without(block: Json, unwanted: str) -> Json:
    return {name: value for name, value in block.items() if name != unwanted}


def _unmarked(block: Any) -> Any:
    if not isinstance(block, dict):
        return block
    inner = {"content": list(map(_unmarked, block["content"]))} if isinstance(block.get("content"), list) else {}
    return _without(block, MARKER) | inner


def _plain(content: object) -> object:
    """Content, however a client spells it."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(map(_plain_block, content)) if isinstance(content, list) else content


def _plain_block(block: object) -> object:
    if not isinstance(block, dict):
        return block
    kept = {
        name: value
        for name, value in block.items()
        if value is not None and value is not False and name not in _ECHO_NOISE
    }
    if content := kept.pop("content", None):
        kept["content"] = _plain(content)
    return kept


def _sealed_tokens(sealed: object) -> int:
    return max(int((len(as_text(sealed)) - _SEAL_OVERHEAD) / _SEALED_TOKEN), 0)
