"""The Messages side of `Agent`: it writes a history as Claude Code does, and reads an answer strictly."""

import re
from dataclasses import dataclass

from foldline.codec import jsonio
from foldline.simulator import events
from tests.support.messages import shapes
from tests.support.messages.binding import Binding
from tests.support.native import without

_INPUTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )*content_block_stop )*message_delta message_stop"
)
_DELTAS = {
    "text": ("text_delta",),
    "thinking": ("thinking_delta", "signature_delta"),
    "tool_use": ("input_json_delta",),
    "server_tool_use": ("input_json_delta",),
    "compaction": ("compaction_delta",),
}


@dataclass(slots=True)
class MessagesClient:
    """Every field is a switch."""

    environment: str | None = None  # a system message at `messages[1]`
    drops_reasoning: bool = False
    marks: bool = True  # two system blocks and the last message
    ttl: str | None = None
    betas: tuple = ()
    path: str = "/messages?beta=true"

    def headers(self, key):
        betas = {"anthropic-beta": ",".join(self.betas)} if self.betas else {}
        return {"x-api-key": key, "anthropic-version": "2023-06-01"} | betas

    def body(self, fields, history):
        """Fields of the Responses API are translated. Any others go as they are, unless they are None."""
        texts = [f"{shapes.BILLING} cc_version=1.0", "You are an agent.", fields.get("instructions")]
        system = [{"type": "text", "text": text} for text in texts if text]
        effort = (fields.get("reasoning") or {}).get("effort")
        body = {
            "max_tokens": fields.get("max_output_tokens", 128_000),
            "thinking": {"type": "adaptive"},
            "system": system[:1] + [self._marked(block) for block in system[1:]],
            "tools": [shapes.to_tool(tool) for tool in fields.get("tools") or []] or None,
            "tool_choice": shapes.to_choice(fields.get("tool_choice")),
            "output_config": effort and {"effort": effort},
        } | without(fields, "instructions", "store", "tools", "tool_choice", "max_output_tokens", "reasoning")
        body = {name: value for name, value in body.items() if value is not None}
        return {"messages": self._messages(body, history)} | body

    def _messages(self, body, history):
        dropped = ("reasoning", "redacted_thinking") if self.drops_reasoning else ()
        made = shapes.to_messages([item for item in history if item.get("type") not in dropped])
        if self.environment:
            made.insert(1, {"role": "system", "content": shapes.blocks_in(self.environment)})
        binding = Binding(body)
        for each in made:
            binding.sign(each)
        if made and made[-1]["content"][-1]["type"] not in shapes.THINKING:
            made[-1]["content"][-1] = self._marked(made[-1]["content"][-1])
        for each in made:
            if [block.keys() for block in each["content"]] == [{"type", "text"}]:
                each["content"] = each["content"][0]["text"]
        return made

    def _marked(self, block):
        marker = {"type": "ephemeral"} | ({"ttl": self.ttl} if self.ttl else {})
        return block | {"cache_control": marker} if self.marks else block

    def assemble(self, frames, request):
        """The plain answer that a stream amounts to."""
        assert all(name == event["type"] for name, event in frames), "an event is named by its type"
        given = [event for name, event in frames if name != "ping"]
        kinds = [event["type"] for event in given]
        if "error" in kinds:
            assert kinds.index("error") == len(kinds) - 1, "the stream went on after an error"
            return given[-1]
        assert _ORDER.fullmatch(" ".join(kinds)), f"one start, whole blocks and one ending: {kinds}"
        blocks = []
        for event in given[1:-2]:
            if event["type"] == "content_block_start":
                blocks.append(dict(event["content_block"]))
            assert event["index"] == len(blocks) - 1, "indexes have no gaps"
            if "delta" in event:
                _add(blocks[-1], event["delta"])
        for block in blocks:
            if text := block.pop("partial_json", ""):
                block["input"] = jsonio.loads(text.encode())
        begun, ending = given[0]["message"], given[-2]
        # For Claude Code, a zero doesn't overwrite the count in `message_start`.
        usage = begun["usage"] | {name: count for name, count in ending["usage"].items() if count}
        return begun | ending["delta"] | {"content": blocks, "usage": usage}

    def read(self, answer):
        calls = any(block["type"] == "tool_use" for block in answer["content"])
        assert answer["role"] == "assistant" and answer["stop_reason"], answer
        assert calls == (answer["stop_reason"] == "tool_use"), "it stops for calls exactly when there are some"
        usage = answer["usage"]
        size = sum(usage.get(name) or 0 for name in _INPUTS)
        counts = events.usage(size, usage.get("cache_read_input_tokens") or 0, usage["output_tokens"], 0)
        return {"id": answer["id"], "output": shapes.to_items([answer]), "usage": counts}


def _add(block, delta):
    assert delta["type"] in _DELTAS.get(block["type"], ()), f"{delta['type']} in a {block['type']} block"
    for name, piece in without(delta, "type").items():
        block[name] = (block.get(name) or "") + piece if name in ("text", "thinking", "partial_json") else piece
