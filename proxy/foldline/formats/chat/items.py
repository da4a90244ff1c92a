"""The items of Chat Completions.

A message is one item, except that an assistant's is an item for its text, if it has any, and one for each call. Each
is a valid message by itself. The first holds the message's other fields, and so its reasoning.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

from foldline.codec import jsonio, tokens
from foldline.codec.jsonio import Json, as_list, as_object, as_text
from foldline.formats import edits, openai
from foldline.formats.calls import Call, Redact, Result, arguments_of
from foldline.formats.items import Item, Kind, Media, Source, part_text

BETWEEN_TEXTS = "\n\n"
REASONING_TEXTS = ("reasoning_content", "reasoning")
REASONING_FIELD = b'"reasoning_content"'
AFTER_RESULTS = "I have the results."
ATTACHED = "foldline_attached"  # the first field of a result that holds images or files; see `attached`

_ROLES = {
    "user": Kind.USER,
    "system": Kind.INSTRUCTION,
    "developer": Kind.INSTRUCTION,
    "assistant": Kind.ASSISTANT,
    "tool": Kind.RESULT,
    "function": Kind.RESULT,
}
_REASONING = (*REASONING_TEXTS, "reasoning_details", "thinking_blocks")
_CACHE_MARKERS = frozenset({"cache_control", "prompt_cache_breakpoint"})
# Fields that the upstream checks, and that hold none of the conversation's text.
_STRUCTURE = frozenset({"role", "tool_call_id"})
_SIGNATURES = frozenset({"signature", "thought_signature"})


class ChatItem(Item):
    """A message, or a part of an assistant's. One with an unknown role is kept as it is."""

    __slots__ = ()

    not_text = _CACHE_MARKERS | {"type", "thinking", "annotations"}
    media_types = frozenset({"image_url", "input_audio", "audio_url", "video_url", "file"})

    def _classify(self, fields: Json) -> tuple[str, str, Kind, str]:
        kind = _ROLES.get(as_text(fields.get("role")), Kind.OTHER)
        if kind is Kind.ASSISTANT and (calls := _calls(fields)):
            return "tool_call", "", Kind.CALL, as_text(calls[0].get("id"))
        if kind is Kind.RESULT:
            return "tool_result", "", kind, as_text(fields.get("tool_call_id"))
        return "message", "", kind, ""

    def _meaning(self, fields: Json) -> object:
        if self.from_model:
            # Servers add fields of their own to an answer, and clients echo some of them, so only these count.
            calls = [_call_meaning(call) for call in _calls(fields)]
            audio = as_object(fields.get("audio")).get("id")
            return ["assistant", _said(fields).strip(), fields.get("refusal") or None, audio, calls]
        content = fields.get("content") or ""
        if isinstance(content, list):
            plain = [_plain_part(part) for part in content]
            content = plain[0] if len(plain) == 1 else plain
        if self.kind is Kind.RESULT:
            return ["tool", self.call_id, content]
        return _without_markers(fields) | {"content": content}

    @cached_property
    def has_reasoning_field(self) -> bool:
        return REASONING_FIELD in self.raw

    @property
    def stands_alone(self) -> bool:
        """Gemini wants a signature on a step's first call, and signs no other."""
        signed = b'"thought_signature"'
        return not self.source or signed in self.raw or signed not in self.source.raw

    def detached(self) -> Self:
        """Only Claude's reasoning is tied to what came before it. Other models need theirs back."""
        if not self.from_model or not (b'"anthropic-' in self.raw or b'"thinking_blocks"' in self.raw):
            return self
        fields = self.value
        makers = (as_text(as_object(each).get("format")) for each in as_list(fields.get("reasoning_details")))
        is_bound = fields.get("thinking_blocks") or any(maker.startswith("anthropic-") for maker in makers)
        return self.edited(**dict.fromkeys(_REASONING)) if is_bound else self

    @classmethod
    def merged(cls, output: Sequence[Item]) -> list[Item]:
        text = BETWEEN_TEXTS.join(filter(None, (_said(item.value) for item in output)))
        calls = [item for item in output if item.kind is Kind.CALL]
        return [message(text, "assistant"), *calls] if text.strip() or not calls else calls

    def call(self, redact: Redact) -> Call:
        payload = _payload(_calls(self.value)[0])
        given = payload.get("arguments", payload.get("input")) or {}
        return Call(redact(as_text(payload.get("name"))), arguments_of(given, redact, freeform="input" in payload))

    def result(self, redact: Redact) -> Result:
        return Result(redact(self.text))

    def answered(self, text: str) -> Item:
        return ChatItem.of({"role": "tool", "tool_call_id": self.call_id, "content": text})

    def attaching(self, parts: list[Json]) -> Item:
        content = [self._text_part(self.text), *map(_without_markers, parts)]
        return ChatItem.of({ATTACHED: True} | self.value | {"content": content})

    def _readable(self) -> Json:
        fields = self.value
        calls = [_payload(call) for call in _calls(fields)]
        return {"content": fields.get("content") or None, "refusal": fields.get("refusal"), "calls": calls}

    def _count(self, fields: Json) -> int:
        return super()._count(fields) + self._reasoning_tokens()

    def _reasoning_tokens(self) -> int:
        if not self.from_model or not (b'"reasoning' in self.raw or b'"thinking' in self.raw):
            return 0
        fields = self.value
        details = "".join(part_text(as_object(each)) for each in as_list(fields.get("reasoning_details")))
        thoughts = (as_list(as_object(part).get("thinking")) for part in as_list(fields.get("content")))
        in_parts = "".join(part_text(as_object(each)) for thought in thoughts for each in thought)
        # Some servers give the same text under several names.
        return tokens.count(max(details, in_parts, *(as_text(fields.get(name)) for name in REASONING_TEXTS), key=len))

    def _measure(self, part: Json) -> Media:
        given = part.get(part["type"])
        held: Json = given if isinstance(given, dict) else {"url": given}
        if part["type"] == "image_url":
            return openai.image(as_text(held.get("url")), held.get("detail"))
        data = next((value for name, value in held.items() if openai.is_inline_data(name, value)), "")
        return openai.file(data) if part["type"] == "file" else openai.recording(data)

    def _is_opaque(self, holder: Json, name: str, *, at_top: bool) -> bool:
        if at_top:
            return name in _STRUCTURE
        if name in ("arguments", "input", "text"):
            return False
        is_call_id = name == "id" and holder[name] == self.call_id
        is_structure = name in _SIGNATURES or name == "type"
        return is_call_id or (is_structure and isinstance(holder[name], str)) or _is_inline(holder, name)

    def _shortened(self, room: int, hint: str) -> Self:
        fields, changes = self.value, Json()
        if (thought := self._reasoning_tokens()) > room // 2:
            changes, thought = _shortened_reasoning(fields, room // 4), room // 4
        room -= thought
        if self.kind is Kind.CALL and fields.get("tool_calls"):
            changes["tool_calls"] = [_shortened_call(call, room, hint) for call in _calls(fields)]
        elif self.kind is Kind.CALL:
            changes["function_call"] = _shortened_call(_calls(fields)[0], room, hint)["function"]
        elif isinstance(content := fields.get("content"), list):
            changes["content"] = self._shortened_parts(content, room, hint)
        elif isinstance(content, str):
            changes["content"] = tokens.cut_middle(content, room, hint)
        return self.edited(**changes)


class PlacedItem(ChatItem):
    """A message that Foldline wrote or moved. It is sent as one message with a neighbour of the same role."""

    __slots__ = ()


def message(text: str, role: str = "user") -> Item:
    """Many templates take no instruction past the first message, so one goes in the user's role."""
    return PlacedItem.of({"role": "assistant" if role == "assistant" else "user", "content": text})


def split(raw: bytes, value: object) -> Sequence[Item]:
    fields = as_object(value)
    if fields.get("role") != "assistant" or not (calls := _calls(fields)):
        return (ChatItem(raw, value),)
    has_text = bool(_said(fields).strip())
    if not fields.get("tool_calls") or (len(calls) == 1 and not has_text):
        items = [ChatItem(raw, value)]
    else:
        rest = {name: held for name, held in fields.items() if name != "tool_calls"}
        first = rest if has_text else rest | {"tool_calls": calls[:1]}
        bare = {"role": "assistant", "content": None} | (
            {"reasoning_content": ""} if "reasoning_content" in rest else {}
        )
        later = [bare | {"tool_calls": [call]} for call in calls[not has_text :]]
        items = [ChatItem.of(each) for each in (first, *later)]
    source = Source(raw, len(items))
    for item in items:
        item.source = source
    return items


def name_of(call: Json) -> str:
    """Of a call or a tool."""
    return as_text(_payload(call).get("name"))


def _payload(call: Json) -> Json:
    return as_object(call.get("function") or call.get("custom"))


def _calls(fields: Json) -> list[Json]:
    """The older `function_call` too."""
    if calls := as_list(fields.get("tool_calls")):
        return list(map(as_object, calls))
    return [{"function": older}] if (older := as_object(fields.get("function_call"))) else []


def _said(fields: Json) -> str:
    content = fields.get("content")
    return content if isinstance(content, str) else "".join(part_text(as_object(part)) for part in as_list(content))


def _call_meaning(call: Json) -> object:
    """Many clients parse the arguments, and write them out again in their own way."""
    payload = _payload(call)
    given = payload.get("arguments", payload.get("input")) or {}
    if isinstance(given, str) and given.strip() != "{}":
        given = jsonio.load_object(given.encode(errors="replace")) or given
    elif isinstance(given, str):
        given = {}
    return [call.get("id"), payload.get("name"), given]


def _without_markers(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None and name not in _CACHE_MARKERS}


def _plain_part(part: object) -> object:
    if not isinstance(part, dict):
        return part
    return part.get("text") if part.get("type") == "text" else _without_markers(part)


def _is_inline(holder: Json, name: str) -> bool:
    """Media, or encrypted reasoning."""
    if name == "data":
        return isinstance(holder[name], str) and ("format" in holder or "type" in holder)
    return name in ("url", "image_url", "file_data") and openai.is_inline_data(name, holder[name])


def _shortened_call(call: Json, room: int, hint: str) -> Json:
    payload = _payload(call)
    room -= tokens.count(name_of(call))
    if isinstance(text := payload.get("input"), str):
        return call | {"custom": payload | {"input": tokens.cut_middle(text, room, hint)}}
    if not isinstance(given := payload.get("arguments"), str):
        return call | {"function": payload | {"arguments": edits.shortened_value(as_object(given), room, hint)}}
    if tokens.count(given) <= room:
        return call
    return call | {"function": payload | {"arguments": edits.shortened_arguments(given, room, hint)}}


def _shortened_reasoning(fields: Json, room: int) -> Json:
    """Plain reasoning is cut. What is signed can't be, so it goes, and what is encrypted stays."""
    cut = {name: tokens.cut_middle(text, room) for name in REASONING_TEXTS if (text := as_text(fields.get(name)))}
    sealed = [each for each in as_list(fields.get("reasoning_details")) if not part_text(as_object(each))]
    return cut | {"reasoning_details": sealed or None, "thinking_blocks": None}
