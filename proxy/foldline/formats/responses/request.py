"""A create request: its envelope (every field but the input) and its items.

Fields keep the bytes that the client sent, and a rewritten body is joined from those bytes.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from foldline.codec import jsonio, tokens
from foldline.codec.jsonio import Json, as_count, as_list, as_object, as_text
from foldline.codec.reader import Reader
from foldline.errors import ApiError
from foldline.formats.items import Item, Sketch, encode_items, message
from foldline.formats.responses import models, tool_secrets

MAX_ITEMS = 1_000_000
_SMALL_ITEM = 1_000  # bytes
Changes = Mapping[str, bytes | None]  # encoded fields; None removes one

INPUT_ARRAY = re.compile(rb'"input"[ \t\r\n]*:[ \t\r\n]*\[')
UNCHAINED: Changes = {"previous_response_id": None, "conversation": None}
CONTEXT_MANAGEMENT = "context_management"
OWN_FORGETTING = ("truncation", CONTEXT_MANAGEMENT)
_SOCKET_ONLY = ("type", "generate", "stream_id")
_COMPACT_FIELDS = ("model", "instructions", "tools", "reasoning", "service_tier", "parallel_tool_calls")
_MODEL_SPECIFIC = ("reasoning", "text", "include", "temperature", "top_p", "top_logprobs", "service_tier")
_NOT_FOR_OWN_CALLS = ("background", "background_options", "max_output_tokens", "max_tool_calls", *OWN_FORGETTING)
_REQUEST_OVERHEAD, _TOOLS_OVERHEAD = 7, 16

_field_sizes: dict[int, int] = {}  # instructions and tools repeat at each step


@dataclass(frozen=True, slots=True)
class Envelope:
    encoded: dict[str, bytes]
    values: Json
    input_at: int  # byte offset just inside the input's bracket; 0 if it is no array

    @property
    def model(self) -> str:
        return as_text(self.values.get("model"))[:200]

    @property
    def streams(self) -> bool:
        return self.values.get("stream") is True

    @property
    def stored(self) -> bool:
        return self.values.get("store") is not False

    @property
    def background(self) -> bool:
        return self.values.get("background") is True

    @property
    def warms_up(self) -> bool:
        return self.values.get("generate") is False

    @property
    def previous(self) -> str:
        return as_text(self.values.get("previous_response_id"))

    @property
    def conversation(self) -> str:
        given = self.values.get("conversation")
        return as_text(given) or as_text(as_object(given).get("id"))

    @property
    def is_delta(self) -> bool:
        """The upstream holds the history that this input continues."""
        return bool(self.previous or self.conversation)

    @property
    def end_user(self) -> bytes:
        return jsonio.dumps([self.values.get("safety_identifier"), self.values.get("user")])

    @property
    def output_cap(self) -> int:
        return as_count(self.values.get("max_output_tokens"))

    @property
    def tool_names(self) -> list[str]:
        return [as_text(as_object(tool).get("name")) for tool in as_list(self.values.get("tools"))]

    @property
    def compact_threshold(self) -> int | None:
        """Set if the client asks the upstream to compact; 0 where it leaves the threshold to the upstream."""
        for entry in map(as_object, as_list(self.values.get("context_management"))):
            if entry.get("type") == "compaction":
                return as_count(entry.get("compact_threshold"))
        return None

    @property
    def tokens(self) -> int:
        size = _REQUEST_OVERHEAD + self._field_tokens("instructions") + self._field_tokens("text")
        return size + (_TOOLS_OVERHEAD + self._field_tokens("tools") if self.values.get("tools") else 0)

    def _field_tokens(self, name: str) -> int:
        if not (value := self.values.get(name)):
            return 0
        key = hash(self.encoded[name])
        if (size := _field_sizes.get(key)) is None:
            if len(_field_sizes) > 4096:
                _field_sizes.clear()
            size = _field_sizes[key] = tokens.count(as_text(value) or jsonio.dumps(value).decode())
        return size

    def body(self, items: Sequence[Item], changes: Changes) -> bytes:
        fields = {name: value for name, value in {**self.encoded, **changes}.items() if value is not None}
        before, after = jsonio.join_object(fields | {"input": b"[\0]"}).split(b"\0")  # JSON has no raw NUL
        parts = [item.raw for item in items] or [b""]
        parts[0] = before + parts[0]
        parts[-1] += after
        return b",".join(parts)  # the one copy of the history

    def with_tool(self, tool: bytes) -> Changes:
        tools = self.encoded["tools"][:-1] + b"," if as_list(self.values.get("tools")) else b"["
        return {"tools": tools + tool + b"]"}

    def own_call(self, model: str) -> Changes:
        """A call of Foldline's keeps all that the upstream's cache depends on, and leaves no trace upstream."""
        changes = {
            **UNCHAINED,
            **dict.fromkeys(_SOCKET_ONLY + _NOT_FOR_OWN_CALLS),
            "stream": b"true",
            "store": b"false",
        }
        changes |= self._without("prompt_cache_options", "prewarm")
        if model == self.model:
            return changes
        changes |= dict.fromkeys(_MODEL_SPECIFIC) | {"model": jsonio.dumps(model)}
        context = as_object(self.values.get("reasoning")).get("context")
        if context and models.speaks_lite(model):  # Lite requires it
            return changes | {"reasoning": jsonio.dumps({"context": context})}
        return changes | {"client_metadata": None}

    @property
    def has_format(self) -> bool:
        """Whether the client asks for structured output."""
        return as_object(as_object(self.values.get("text")).get("format")).get("type") not in (None, "text")

    def without_format(self) -> Changes:
        return self._without("text", "format") if self.has_format else {}

    def _without(self, name: str, key: str) -> dict[str, bytes | None]:
        """Takes one key out of the object in a field."""
        if key not in (given := as_object(self.values.get(name))):
            return {}
        rest = {other: value for other, value in given.items() if other != key}
        return {name: jsonio.dumps(rest) if rest else None}

    def own_tools_only(self) -> Changes:
        """Keeps the model to the client's tools, with the list of tools, and so the cache, unchanged."""
        tools, mode = list(map(as_object, as_list(self.values.get("tools")))), self.values.get("tool_choice") or "auto"
        if not tools or mode not in ("auto", "required") or any(tool.get("type") == "tool_search" for tool in tools):
            return {}
        allowed = [{name: tool[name] for name in ("type", "name", "server_label") if name in tool} for tool in tools]
        return {"tool_choice": jsonio.dumps({"type": "allowed_tools", "mode": mode, "tools": allowed})}

    @property
    def size(self) -> int:
        """In bytes, without the input."""
        return sum(len(name) + len(value) + 4 for name, value in self.encoded.items())

    def compact_call(self, model: str) -> Changes:
        refused = [name for name in self.encoded if name not in _COMPACT_FIELDS and "prompt_cache" not in name]
        return {**self.own_call(model), **dict.fromkeys([*refused, "stream", "store"])}

    def turn_context(self, preamble: Sequence[Item]) -> bytes:
        kept = {name: self.encoded[name] for name in ("model", "instructions", "tools") if name in self.encoded}
        if "tools" in kept and any(tool_secrets.named_secrets(self.values["tools"])):
            kept["tools"] = jsonio.dumps(tool_secrets.tools_without_secrets(self.values["tools"]))
        return jsonio.join_object(kept | {"preamble": encode_items(map(tool_secrets.without_secrets, preamble))})


class Span(NamedTuple):
    """Where an item lies in a body."""

    item: Item
    end: int


class _Parsed(NamedTuple):
    """An element of the input that is yet to be made an item."""

    value: object
    raw: bytes
    end: int

    def span(self) -> Span:
        return Span(Item(self.raw, jsonio.check_depth(self.value, self.raw)), self.end)


def read_request(body: bytes, sketches: Sequence[Sketch] = ()) -> tuple[Envelope, list[Span]]:
    """Raises ValueError if `body` isn't a JSON object. An item isn't parsed if the sketch in its place is of it."""
    found: list[Span | _Parsed] = []

    def read_input(reader: Reader) -> None:
        found.clear()
        for count, _ in enumerate(reader.entries(b"]")):
            check_count(count + 1)
            if count < len(sketches) and (item := sketches[count].item_at(body, reader.at)):
                reader.skip(item.size)
                found.append(Span(item, reader.at))
            else:
                # A large value is let go at once. Small ones wait, so that too many are refused at little cost.
                parsed = _Parsed(*reader.value(), reader.at)
                found.append(parsed.span() if len(parsed.raw) > _SMALL_ITEM else parsed)

    envelope = _read_fields(body, read_input)
    return envelope, [each if isinstance(each, Span) else each.span() for each in found] if envelope.input_at else []


def read_envelope(body: bytes) -> Envelope:
    def skip_input(reader: Reader) -> None:
        for count, _ in enumerate(reader.entries(b"]")):
            check_count(count + 1)
            reader.value()

    return _read_fields(body, skip_input)


def _read_fields(body: bytes, read_input: Callable[[Reader], None]) -> Envelope:
    """As in most parsers, the last of a repeated key counts."""
    reader, encoded, values, input_at = Reader(body), dict[str, bytes](), Json(), 0
    reader.expect(b"{")
    for _ in reader.entries(b"}"):
        if not isinstance(name := reader.value()[0], str):
            raise ValueError(f"expected a key before byte {reader.at}")
        reader.expect(b":")
        reader.skip_space()
        if name == "input" and reader.takes(b"["):
            input_at, encoded[name] = reader.at, b"[]"
            values.pop(name, None)
            read_input(reader)
        else:
            input_at = 0 if name == "input" else input_at
            values[name], encoded[name] = reader.value()
    reader.skip_space()
    if reader.at != len(body):
        raise ValueError(f"extra data at byte {reader.at}")
    return Envelope(encoded, jsonio.check_depth(values, body), input_at)


def read_items(body: bytes, at: int, *, resumed: bool = False, end: int | None = None) -> Iterator[Span]:
    """The input's items from byte `at`, which is just inside its bracket or, if `resumed`, just past an item."""
    reader = Reader(body if end is None else body[:end], at)
    for count, _ in enumerate(reader.entries(b"]", resumed=resumed)):
        check_count(count)
        yield _Parsed(*reader.value(), reader.at).span()


def check_count(items: int) -> None:
    if items > MAX_ITEMS:
        raise ApiError(413, "too_many_items", f"The input has over {MAX_ITEMS:,} items, Foldline's limit.", "input")


def missing_model() -> ApiError:
    return ApiError(400, "missing_required_parameter", "Missing required parameter: 'model'.", "model")


def too_deep() -> ApiError:
    return ApiError(400, "too_deeply_nested", f"The body nests over {jsonio.MAX_DEPTH} levels deep, Foldline's limit.")


def plain_input(value: object) -> list[Item]:
    """An input that is no array: a string, or nothing."""
    return [message(value)] if isinstance(value, str) else []


def given_input(envelope: Envelope) -> list[Item]:
    return plain_input(envelope.values.get("input"))


def chained_to(response_id: str) -> Changes:
    return {"previous_response_id": jsonio.dumps(response_id)}


def without(envelope: Envelope, names: Sequence[str]) -> Changes:
    """Takes away those of the client's own ways to forget that it uses."""
    return {name: None for name in names if envelope.values.get(name) not in (None, "disabled")}


def warm_up_in(frame: bytes) -> Envelope | None:
    """The frame's envelope, if it asks for no output. Most frames are told apart without parsing."""
    if b'"generate"' in frame:
        with suppress(ValueError, RecursionError, ApiError):
            if (envelope := read_envelope(frame)).warms_up:
                return envelope
    return None


def over_http(frame: bytes) -> bytes:
    """A WebSocket `response.create` as the body of a streamed request."""
    fields = {name: value for name, value in jsonio.encoded_members(frame).items() if name not in _SOCKET_ONLY}
    return jsonio.join_object(fields | {"stream": b"true"})
