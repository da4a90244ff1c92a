"""The fields of a request for a chat completion, and what Foldline changes in them."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property

from foldline.codec import jsonio
from foldline.codec.jsonio import as_count, as_list, as_object, as_text
from foldline.formats import openai
from foldline.formats.chat import joining
from foldline.formats.chat.items import ChatItem, name_of
from foldline.formats.envelope import Changes, Envelope
from foldline.formats.items import Item
from foldline.formats.join_cache import JoinCache

OUTPUT_CAPS = ("max_completion_tokens", "max_tokens")

_DEEPSEEK_HOSTED = re.compile(r"deepseek-(?:chat|reasoner|flash|pro|v\d)")


class ChatEnvelope(Envelope):
    """Every field of a request but `messages`."""

    history_key = "messages"
    read_fields = ("response_format", "functions")
    context_fields = ("model", "tools")

    @cached_property
    def end_user(self) -> bytes:
        return jsonio.dumps([self.values.get("safety_identifier"), self.values.get("user")])

    @cached_property
    def output_cap(self) -> int:
        return max(as_count(self.values.get(name)) for name in OUTPUT_CAPS)

    @cached_property
    def scales_images(self) -> bool:
        return openai.scales_images(self.model)

    @property
    def takes_hidden_tool(self) -> bool:
        return self.values.get("n") in (None, 1) and not self.values.get("functions")

    @cached_property
    def tool_names(self) -> list[str]:
        return list(map(name_of, self.tools))

    def inline_history(self) -> list[Item]:
        raise ValueError("`messages` is no array")

    def with_usage(self) -> Changes:
        options = as_object(self.values.get("stream_options"))
        if not self.streams or options.get("include_usage"):
            return {}
        return {"stream_options": jsonio.dumps(options | {"include_usage": True})}

    def with_rules(self, text: str, preamble: list[Item]) -> tuple[list[Item], Changes]:
        """They end the first instruction, since many templates take only one."""
        if not preamble:
            return [ChatItem.of({"role": "system", "content": text})], {}
        first, *rest = preamble
        given = first.value.get("content")
        return [first.edited(content=joining.joined_content([given, text]) if given else text), *rest], {}

    def own_tools_only(self) -> Changes:
        """Only OpenAI's models are known to take such a choice."""
        mode = self.values.get("tool_choice") or "auto"
        if not self.tools or mode not in ("auto", "required") or openai.gpt_version(self.model) == (0, 0):
            return {}
        allowed = [
            {"type": tool.get("type"), as_text(tool.get("type")): {"name": name_of(tool)}} for tool in self.tools
        ]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
        return {"tool_choice": jsonio.dumps(choice)}

    def without_forgetting(self, is_locked: Callable[[str], bool]) -> Changes:
        """vLLM and OpenRouter can be asked to cut a prompt that is too long."""
        if not is_locked("truncation"):
            return {}
        changes: dict[str, bytes | None] = {}
        if self.values.get("truncate_prompt_tokens"):
            changes["truncate_prompt_tokens"] = None
        if "middle-out" in (transforms := as_list(self.values.get("transforms"))):
            changes["transforms"] = jsonio.dumps([each for each in transforms if each != "middle-out"])
        plugins = list(map(as_object, as_list(self.values.get("plugins"))))
        tamed = [each | {"enabled": False} if each.get("id") == "context-compression" else each for each in plugins]
        return changes if tamed == plugins else changes | {"plugins": jsonio.dumps(tamed)}

    def _elements(self, items: Sequence[Item], cache: JoinCache) -> list[bytes]:
        wants_reasoning = bool(self.values.get("tools") and _DEEPSEEK_HOSTED.match(self.model))
        return joining.as_messages(items, cache, wants_reasoning=wants_reasoning)
