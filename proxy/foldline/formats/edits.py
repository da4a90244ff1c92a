"""Changes to a single item: shortening and redaction. Each returns the item itself where there is nothing to do."""

from collections.abc import Callable, Sequence
from typing import Any

from foldline.codec import jsonio, tokens
from foldline.codec.jsonio import Json, as_object
from foldline.formats.items import NOT_TEXT, Item, Kind, is_media, part_text
from foldline.formats.responses import media

Rewrite = Callable[[str], str]

_NEVER_SHORTENED = ("tool_search_output", "mcp_list_tools", "image_generation_call", "program")
_NOT_CONTENT = NOT_TEXT | {"name", "namespace", "server_label", "execution"}
_MEDIA_GONE = "[An image or file was here; Foldline left it out.]"
# The upstream checks these, and they hold none of the conversation's text.
_STRUCTURE = ("type", "role", "id", "call_id", "approval_request_id", "caller", "status", "phase", "encrypted_content")

_BLANK_IMAGE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
_UPLOAD = "content_part_buffer_reference"
_ITEM_OVERHEAD = 14


def fair_share(sizes: Sequence[int], room: int) -> int:
    """The largest cap under which `sizes` fit in `room`: small ones stay whole, and the large ones are levelled."""
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) > room:
            return max(room // (len(sizes) - done), 0)
        room -= size
    return max(sizes, default=0)


def can_shorten(item: Item) -> bool:
    return item.kind in (Kind.RESULT, Kind.CALL, Kind.ASSISTANT, Kind.HOSTED) and item.type not in _NEVER_SHORTENED


def shortened(item: Item, size: int, hint: str = "") -> Item:
    """`item` within about `size` tokens, its texts cut in the middle."""
    if item.tokens <= size:
        return item
    fields, room = item.value, size - _ITEM_OVERHEAD
    name = "content" if item.type == "message" else "output"
    if isinstance(fields.get(name), list) and item.type != "shell_call_output":
        text_type = "output_text" if item.kind is Kind.ASSISTANT else "input_text"
        return item.edited(**{name: _shortened_parts(fields[name], room, hint, text_type)})
    if isinstance(arguments := fields.get("arguments"), str) and item.kind is Kind.CALL:
        return item.edited(arguments=_shortened_arguments(arguments, room, hint))
    return _with_fields(item, fields, _shortened_value(fields, room, hint, _NOT_CONTENT))


def _shortened_parts(parts: list[Any], room: int, hint: str, text_type: str) -> list[Json]:
    text = "\n".join(filter(None, (part_text(as_object(part)) for part in parts)))
    media_room, kept = max(room // 2, room - tokens.count(text[: max(room, 0) * 8])), []
    attached = [part for part in parts if is_media(part)]
    for part in attached:
        if (cost := media.media_tokens(part)) <= media_room:
            kept.append(part)
            media_room, room = media_room - cost, room - cost
    note = f"\n{_MEDIA_GONE}" if len(kept) < len(attached) else ""
    return [{"type": text_type, "text": tokens.cut_middle(text, room - tokens.count(note), hint) + note}, *kept]


def _shortened_arguments(arguments: str, room: int, hint: str) -> str:
    """Some upstreams parse a call's arguments, so they stay JSON."""
    if parsed := jsonio.load_object(arguments.encode(errors="replace")):
        cut = jsonio.dumps(_shortened_value(parsed, room * 3 // 4, hint, frozenset())).decode()
        if tokens.count(cut) <= room:
            return cut
    return jsonio.dumps({"cut": tokens.cut_middle(arguments, room * 2 // 3, hint)}).decode()


def _shortened_value(value: Json, room: int, hint: str, skipped: frozenset[str]) -> Any:
    sizes: list[int] = []

    def measure(text: str) -> str:
        sizes.append(tokens.count(text))
        return text

    _map_texts(value, measure, skipped)
    cap = fair_share(sizes, room)
    return _map_texts(value, lambda text: tokens.cut_middle(text, cap, hint), skipped)


def redacted(item: Item, redact: Rewrite) -> Item:
    """Every string in it passes `redact`, but for its own ids and inline media."""
    fields = item.value
    untouched = (*_STRUCTURE, "result") if item.type == "image_generation_call" else _STRUCTURE
    content = {name: value for name, value in fields.items() if name not in untouched}
    cleaned = _map_strings(content, lambda text: redacted_text(text, redact))
    if cleaned == content:
        return item
    for part in jsonio.as_list(cleaned.get("content")):
        if as_object(part).get("logprobs"):  # they spell the text out again, in pieces too short to recognise
            part["logprobs"] = []
    safe = Item.of({name: value for name, value in fields.items() if name in untouched} | cleaned)
    safe.fingerprint = item.fingerprint  # it is the same item, and recall finds it by the same handle
    return safe


def _map_strings(value: Any, rewrite: Rewrite) -> Any:
    """Keys as well as values."""
    if isinstance(value, str):
        return rewrite(value)
    if isinstance(value, list):
        return [_map_strings(part, rewrite) for part in value]
    if not isinstance(value, dict):
        return value
    return {
        rewrite(name): part if is_media(value) and _is_inline(name, part) else _map_strings(part, rewrite)
        for name, part in value.items()
    }


def _is_inline(name: str, value: object) -> bool:
    return isinstance(value, str) and (name in ("file_data", "data") or value.startswith("data:"))


def redacted_text(text: str, redact: Rewrite) -> str:
    """Escapes hide a secret from its pattern, so text that is JSON is also read as such. It stays JSON."""
    if not (parsed := text[:1] == "{" and jsonio.load_object(text.encode(errors="replace"))):
        return redact(text)
    if (inner := _map_strings(parsed, redact)) != parsed:
        text = jsonio.dumps(inner).decode()
    outer = redact(text)
    return outer if jsonio.load_object(outer.encode(errors="replace")) else jsonio.dumps({"redacted": outer}).decode()


def without_first_media(item: Item) -> Item:
    """With a note in place of its first image or file."""
    fields = item.value
    name = "content" if item.type == "message" else "output"
    parts = fields.get(name)
    if is_media(parts) and len(item.raw) > 1_000:  # a computer call's output must be a screenshot
        return item.edited(output={"type": parts["type"], "image_url": _BLANK_IMAGE})
    for at, part in enumerate(listed := jsonio.as_list(parts)):
        if is_media(part):
            return item.edited(**{name: [*listed[:at], {"type": "input_text", "text": _MEDIA_GONE}, *listed[at + 1 :]]})
    return item


def without_uploads(item: Item) -> Item:
    """Content uploaded over a WebSocket can be named only once, so a message that is sent again loses it."""
    if item.kind is not Kind.USER or _UPLOAD.encode() not in item.raw:
        return item
    gone = {"type": "input_text", "text": _MEDIA_GONE}
    parts = jsonio.as_list(item.value.get("content"))
    kept = [gone if as_object(part).get("type") == _UPLOAD else part for part in parts]
    return item if kept == parts else item.edited(content=kept)


def with_parts(item: Item, parts: list[Json]) -> Item:
    """Some of a message's parts as a message of their own."""
    return item.edited(content=parts, id=None)


def with_text(part: Json, text: str) -> Json:
    return part | {"text": text}


def _with_fields(item: Item, old: Json, new: Json) -> Item:
    changes = {name: value for name, value in new.items() if value != old[name]}
    return item.edited(**changes) if changes else item


def _map_texts(value: Any, rewrite: Rewrite, skipped: frozenset[str]) -> Any:
    if isinstance(value, str):
        return rewrite(value)
    if isinstance(value, list):
        return [_map_texts(part, rewrite, skipped) for part in value]
    if isinstance(value, dict) and not is_media(value):
        return {name: part if name in skipped else _map_texts(part, rewrite, skipped) for name, part in value.items()}
    return value
