"""The items of the Responses API. Each element of `input` is one item."""

from collections.abc import Iterator
from typing import Any, Self

from foldline.codec import media
from foldline.codec.jsonio import Json, as_list, as_object, as_text, dumps
from foldline.formats import edits, openai
from foldline.formats.calls import Call, Redact, Result, arguments_of
from foldline.formats.items import MEDIA_GONE, Item, Kind, Media
from foldline.formats.responses import tool_secrets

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
    "compaction_summary": Kind.COMPACTION,  # this and the next are Codex's other names for it
    "context_compaction": Kind.COMPACTION,
    "compaction_trigger": Kind.TRIGGER,
    "item_reference": Kind.REFERENCE,
}
_REFERRED_TO_BY_ID = ("mcp_approval_request", "local_shell_call_output", "item_reference")
_ID_OPTIONAL = ("message", "function_call", "custom_tool_call", "shell_call", "apply_patch_call", "tool_search_call")
_NEVER_SHORTENED = ("tool_search_output", "mcp_list_tools", "image_generation_call", "program")
_TEXT_PARTS, _IMAGE_PARTS = ("input_text", "output_text", "text"), ("input_image", "computer_screenshot")
_UPLOAD = "content_part_buffer_reference"

# Fields that clients add, drop or change when they echo an item.
_ECHO_NOISE = frozenset(
    {"id", "status", "annotations", "logprobs", "phase", "created_by", "prompt_cache_breakpoint", "parsed"}
    | {"parsed_arguments", "internal_chat_message_metadata_passthrough"}
)
# Fields that the upstream checks, and that hold none of the conversation's text.
_STRUCTURE = frozenset({"type", "role", "call_id", "encrypted_content", "approval_request_id", "caller"})
_NOT_TEXT = _ECHO_NOISE | _STRUCTURE | {"fingerprint"}
_NOT_CONTENT = _NOT_TEXT | {"name", "namespace", "server_label", "execution"}
_ARGUMENT_FIELDS = ("arguments", "input", "action", "operation")
_OUTPUT_FIELDS = ("output", "outputs", "result", "results", "tools", "reason", "error")
_NOT_ARGUMENTS = _NOT_TEXT | {"name", "namespace", "server_label", "async", *_OUTPUT_FIELDS}
_BLANK_IMAGE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


class ResponsesItem(Item):
    """An input or output item. One of an unknown type is kept as it is."""

    __slots__ = ()

    not_text = _NOT_TEXT
    media_types = frozenset({*_IMAGE_PARTS, "input_file", "input_audio", "input_video"})

    def _classify(self, fields: Json) -> tuple[str, str, Kind, str]:
        item_type, item_id = as_text(fields.get("type")), as_text(fields.get("id"))
        if not item_type and (item_id or "role" in fields):
            item_type = "message" if "role" in fields else "item_reference"
        return item_type, item_id, _kind(item_type, fields), _call_id(item_type, fields)

    def _meaning(self, fields: Json) -> object:
        if self.id and self.kind in (Kind.HOSTED, Kind.REFERENCE):
            return self.id
        meaning = _without_noise(fields)
        meaning["type"], meaning["call_id"] = self.type, self.call_id
        for name in ("content", "output"):
            if isinstance(parts := meaning.get(name), list):
                plain = [_plain_part(part) for part in parts]
                meaning[name] = plain[0] if len(plain) == 1 else plain
        return meaning

    @property
    def leads(self) -> bool:
        return self.kind is Kind.INSTRUCTION or self.type == "additional_tools"

    @property
    def tool_type(self) -> str:
        return self.type.removesuffix("_output").removesuffix("_call")

    @property
    def is_async(self) -> bool:
        return self.kind is Kind.CALL and b'"async"' in self.raw and self.value.get("async") is True

    @property
    def expects_more(self) -> bool:
        return self.type in ("program", "mcp_approval_response")

    @property
    def can_detach(self) -> bool:
        """Hosted calls and some others need their ids, and so their reasoning."""
        return self.type in _ID_OPTIONAL

    @property
    def stands_alone(self) -> bool:
        return self.can_detach and self.type != "tool_search_call" and not (self.is_async or b'"caller"' in self.raw)

    @property
    def can_shorten(self) -> bool:
        return super().can_shorten and self.type not in _NEVER_SHORTENED

    @property
    def tool_secrets(self) -> list[tuple[str, str]]:
        return tool_secrets.named_secrets(self.value.get("tools")) if tool_secrets.may_hold_secrets(self) else []

    def without_tool_secrets(self) -> Self:
        return tool_secrets.without_secrets(self)

    def detached(self) -> Self:
        return self.edited(id=None) if self.id and self.from_model and self.type not in _REFERRED_TO_BY_ID else self

    def call(self, redact: Redact) -> Call:
        fields = self.value
        given = next((fields[name] for name in _ARGUMENT_FIELDS if fields.get(name)), None)
        if given is None:
            given = {name: value for name, value in fields.items() if name not in _NOT_ARGUMENTS}
        name = redact(as_text(fields.get("name"))) or self.type.removesuffix("_call")
        return Call(name, arguments_of(given, redact, freeform="input" in fields), self.type == "mcp_approval_request")

    def result(self, redact: Redact) -> Result:
        fields = self.value
        if self.type == "image_generation_call":
            fields.pop("result", None)  # base64, not text
        if "tools" in fields:
            fields["tools"] = [as_object(tool).get("name") for tool in as_list(fields["tools"])]
        outputs = [fields[name] for name in _OUTPUT_FIELDS if name in fields]
        texts = [text for output in outputs for text in self._output_texts(output) if text]
        outcomes = [as_object(as_object(part).get("outcome")) for part in as_list(fields.get("output"))]
        codes = [code for outcome in outcomes if type(code := outcome.get("exit_code")) is int]
        timed_out = any(outcome.get("type") == "timeout" for outcome in outcomes)
        return Result(
            text=redact("\n".join(texts)),
            exit_code=next(filter(None, codes), 0) if codes and not timed_out else None,
            failed=timed_out or fields.get("status") == "failed" or bool(fields.get("error")),
            approved=fields.get("approve") is True if self.type == "mcp_approval_response" else None,
        )

    def answered(self, text: str) -> Item:
        return self.of({"type": "function_call_output", "call_id": self.call_id, "output": text})

    def attaching(self, parts: list[Json]) -> Item | None:
        if not all(part["type"] in ("input_image", "input_file") and "generated" not in part for part in parts):
            return None
        return self.edited(output=[self._text_part(self.text), *parts])

    def without_first_media(self) -> Self:
        if self._is_media(output := self.value.get("output")):  # a computer call's output must be a screenshot
            return (
                self.edited(output={"type": output["type"], "image_url": _BLANK_IMAGE}) if self.size > 1_000 else self
            )
        return super().without_first_media()

    def _output_texts(self, output: object) -> Iterator[str]:
        for part in output if isinstance(output, list) else [output]:
            if isinstance(part, str):
                yield part
            elif isinstance(part, dict) and not self._is_media(part):
                yield from (value for key, value in part.items() if key not in _NOT_TEXT and isinstance(value, str))

    def _text_part(self, text: str) -> Json:
        return {"type": "output_text" if self.kind is Kind.ASSISTANT else "input_text", "text": text}

    def _readable(self) -> Json:
        fields = self.value
        if self.type == "image_generation_call":
            fields["result"] = {"type": "input_image", "generated": fields.get("result")}
        elif "tools" in fields:
            fields["tools"] = dumps(fields["tools"]).decode()
        return fields

    def _count(self, fields: Json) -> int:
        encrypted = max(int((len(as_text(fields.get("encrypted_content"))) - 1115) / 6.2), 0)  # fitted to recordings
        return super()._count(fields) + encrypted

    def _may_hold_media(self) -> bool:
        return self.type == "image_generation_call" or super()._may_hold_media()

    def _measure(self, part: Json) -> Media:
        if "generated" in part:
            size = len(as_text(part["generated"]))
            return Media(media.UNSEEN_IMAGE, int(size > 0), size)
        if part["type"] in _IMAGE_PARTS:
            return openai.image(as_text(part.get("image_url")), part.get("detail"))
        fields = part | as_object(part.get("input_audio"))
        data = next((value for name, value in fields.items() if openai.is_inline_data(name, value)), "")
        return openai.file(data) if part["type"] == "input_file" else openai.recording(data)

    def _is_opaque(self, holder: Json, name: str, *, at_top: bool) -> bool:
        if not at_top:
            return self._is_media(holder) and openai.is_inline_data(name, holder[name])
        is_image = name == "result" and self.type == "image_generation_call"
        return is_image or name in _STRUCTURE or name in ("id", "status", "phase")

    def _shortened(self, room: int, hint: str) -> Self:
        fields, name = self.value, "content" if self.type == "message" else "output"
        if isinstance(fields.get(name), list) and self.type != "shell_call_output":
            return self.edited(**{name: self._shortened_parts(fields[name], room, hint)})
        if isinstance(arguments := fields.get("arguments"), str) and self.kind is Kind.CALL:
            return self.edited(arguments=edits.shortened_arguments(arguments, room, hint))
        cut = edits.shortened_value(
            fields, room, hint, lambda holder, key: key in _NOT_CONTENT or self._is_media(holder)
        )
        changes = {key: value for key, value in cut.items() if value != fields[key]}
        return self.edited(**changes) if changes else self


def message(text: str, role: str = "user") -> Item:
    """A message of Foldline's own. It has no id, because the upstream would look one up."""
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return ResponsesItem.of({"type": "message", "role": role, "content": [part]})


def without_uploads(item: Item) -> Item:
    """Content uploaded over a WebSocket can be named only once, so a message that is sent again loses it."""
    if item.kind is not Kind.USER or _UPLOAD.encode() not in item.raw:
        return item
    parts = item.parts()
    kept = [{"type": "input_text", "text": MEDIA_GONE} if part.get("type") == _UPLOAD else part for part in parts]
    return item if kept == parts else item.edited(content=kept)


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
    if _ECHO_NOISE.isdisjoint(fields) and None not in fields.values():
        return fields.copy()
    return {name: value for name, value in fields.items() if value is not None and name not in _ECHO_NOISE}


def _plain_part(part: Any) -> object:
    if not isinstance(part, dict):
        return part
    return part.get("text") if part.get("type") in _TEXT_PARTS else _without_noise(part)
