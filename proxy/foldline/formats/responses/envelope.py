"""The fields of a request to create a response, and what Foldline changes in them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_count, as_list, as_object, as_text
from foldline.formats import openai
from foldline.formats.envelope import Changes, Envelope
from foldline.formats.items import Item
from foldline.formats.responses import tool_secrets
from foldline.formats.responses.items import message

UNCHAINED: Changes = {"previous_response_id": None, "conversation": None}
CONTEXT_MANAGEMENT = "context_management"
SOCKET_ONLY = ("type", "generate", "stream_id")

_OWN_FORGETTING = ("truncation", CONTEXT_MANAGEMENT)
_COMPACT_FIELDS = ("model", "instructions", "tools", "reasoning", "service_tier", "parallel_tool_calls")
_MODEL_SPECIFIC = ("reasoning", "text", "include", "temperature", "top_p", "top_logprobs", "service_tier")
_NOT_FOR_OWN_CALLS = ("background", "background_options", "max_output_tokens", "max_tool_calls", *_OWN_FORGETTING)
# Responses Lite is the dialect that Codex uses from gpt-5.6. A WebSocket frame carries its header in the body.
_LITE_FROM, _LITE_HEADER = (5, 6), "x-openai-internal-codex-responses-lite"
_LITE_IN_FRAME = "ws_request_header_x_openai_internal_codex_responses_lite"


class ResponsesEnvelope(Envelope):
    """Every field of a create body, or of a `response.create` frame, but `input`."""

    history_key = "input"
    read_fields = ("instructions", "text")
    context_fields = ("model", "instructions", "tools")

    @cached_property
    def stored(self) -> bool:
        return self.values.get("store") is not False

    @cached_property
    def background(self) -> bool:
        return self.values.get("background") is True

    @property
    def warms_up(self) -> bool:
        return self.values.get("generate") is False

    @cached_property
    def previous(self) -> str:
        return as_text(self.values.get("previous_response_id"))

    @cached_property
    def conversation(self) -> str:
        given = self.values.get("conversation")
        return as_text(given) or as_text(as_object(given).get("id"))

    @cached_property
    def is_delta(self) -> bool:
        return bool(self.previous or self.conversation)

    @cached_property
    def end_user(self) -> bytes:
        return jsonio.dumps([self.values.get("safety_identifier"), self.values.get("user")])

    @cached_property
    def output_cap(self) -> int:
        return as_count(self.values.get("max_output_tokens"))

    @cached_property
    def scales_images(self) -> bool:
        return openai.scales_images(self.model)

    @cached_property
    def tool_secrets(self) -> list[tuple[str, str]]:
        return tool_secrets.named_secrets(self.tools)

    @cached_property
    def compact_threshold(self) -> int | None:
        """Set if the client asks the upstream to compact; 0 where it leaves the threshold to the upstream."""
        for entry in map(as_object, as_list(self.values.get(CONTEXT_MANAGEMENT))):
            if entry.get("type") == "compaction":
                return as_count(entry.get("compact_threshold"))
        return None

    @property
    def has_format(self) -> bool:
        """Whether the client asks for structured output."""
        return as_object(as_object(self.values.get("text")).get("format")).get("type") not in (None, "text")

    def inline_history(self) -> list[Item]:
        return [message(text)] if isinstance(text := self.values.get("input"), str) else []

    def with_rules(self, text: str, preamble: list[Item]) -> tuple[list[Item], Changes]:
        # A history that was read back from the upstream has the rules as they were sent then.
        heading = text.partition("\n")[0]
        own = [item for item in preamble if not (heading.encode() in item.raw and item.text.startswith(heading))]
        return [*own, message(text, "developer")], {}

    def own_tools_only(self) -> Changes:
        tools, mode = self.tools, self.values.get("tool_choice") or "auto"
        if not tools or mode not in ("auto", "required") or any(tool.get("type") == "tool_search" for tool in tools):
            return {}
        allowed = [{name: tool[name] for name in ("type", "name", "server_label") if name in tool} for tool in tools]
        return {"tool_choice": jsonio.dumps({"type": "allowed_tools", "mode": mode, "tools": allowed})}

    def without_forgetting(self, is_locked: Callable[[str], bool]) -> Changes:
        used = [name for name in _OWN_FORGETTING if self.values.get(name) not in (None, "disabled")]
        return dict.fromkeys(filter(is_locked, used))

    def without_format(self) -> Changes:
        return self._without("text", "format") if self.has_format else {}

    def own_call_headers(self, seen: Mapping[str, str], model: str) -> Mapping[str, str]:
        mark = as_text(as_object(self.values.get("client_metadata")).get(_LITE_IN_FRAME)) or seen.get(_LITE_HEADER, "")
        may_be_lite = model == self.model or openai.gpt_version(model) >= _LITE_FROM
        return {_LITE_HEADER: mark if may_be_lite and mark.isascii() and mark.isprintable() else ""}

    def own_call(self, model: str) -> Changes:
        """A call of Foldline's keeps all that the upstream's cache depends on, and leaves no trace upstream."""
        changes = {**UNCHAINED, **dict.fromkeys(SOCKET_ONLY + _NOT_FOR_OWN_CALLS), "stream": b"true", "store": b"false"}
        changes |= self._without("prompt_cache_options", "prewarm")
        if model == self.model:
            return changes
        changes |= dict.fromkeys(_MODEL_SPECIFIC) | {"model": jsonio.dumps(model)}
        context = as_object(self.values.get("reasoning")).get("context")
        if context and openai.gpt_version(model) >= _LITE_FROM:  # Lite requires it
            return changes | {"reasoning": jsonio.dumps({"context": context})}
        return changes | {"client_metadata": None}

    def compact_call(self, model: str) -> Changes:
        refused = [name for name in self.encoded if name not in _COMPACT_FIELDS and "prompt_cache" not in name]
        return {**self.own_call(model), **dict.fromkeys([*refused, "stream", "store"])}

    def turn_context(self, preamble: Sequence[Item]) -> Json:
        context = super().turn_context(preamble)
        return context | {"tools": tool_secrets.tools_without_secrets(self.tools)} if self.tools else context


def of_responses(envelope: Envelope) -> ResponsesEnvelope:
    """For code that only Responses requests reach."""
    assert isinstance(envelope, ResponsesEnvelope)
    return envelope


def chained_to(response_id: str) -> Changes:
    return {"previous_response_id": jsonio.dumps(response_id)}
