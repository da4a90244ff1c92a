"""The strict fake of Anthropic's Messages. Every public field of `MessagesApi` is a switch."""

from dataclasses import dataclass, field

from foldline.codec import jsonio
from foldline.simulator import events
from foldline.simulator.billing import text_of
from foldline.simulator.rules import OverflowRefusal
from foldline.simulator.server import scripted
from foldline.simulator.shapes import new_id
from tests.support import dialects
from tests.support.messages import rules, shapes
from tests.support.messages.binding import Binding, claims_of
from tests.support.messages.cache import MarkerCache
from tests.support.native import NativeApi, pieces, require

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_STREAMED = {"text": ("text",), "thinking": ("thinking", "signature")}


@dataclass(eq=False, repr=False, slots=True)
class MessagesApi(NativeApi):
    """Serves /messages and /messages/count_tokens, and describes models."""

    binds_thinking: bool = True  # False: as on older models, where a signature need only be whole
    system_messages: bool = True
    compaction: bool = True  # on demand; `summarise` writes it
    cache_floor: int = 1_024
    tells_window: bool = True  # in its list of models
    markers: MarkerCache = field(init=False)

    def __post_init__(self):
        self.markers = MarkerCache(self.upstream.meter)

    def error(self, refusal):
        kind = _ERROR_TYPES.get(refusal.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": refusal.error["message"]}}

    def describe(self, model, window):
        names = {"type": "model", "id": model, "display_name": model, "created_at": "2026-01-01T00:00:00Z"}
        return names | {"max_input_tokens": window if self.tells_window else None, "max_tokens": 128_000}

    def read(self, call):
        body = call.body
        require("anthropic-version" in call.headers, "anthropic-version: header is required")
        betas = {beta.strip() for line in call.headers.getall("anthropic-beta", []) for beta in line.split(",")}
        betas -= set() if self.compaction else {rules.COMPACT_BETA}
        counting = call.path.endswith("/count_tokens")
        rules.check_request(body, betas, counting=counting, system_messages=self.system_messages)
        self._check_signatures(call, betas)
        mode = (body.get("thinking") or {}).get("type")
        call.thinks = mode == "adaptive" or (mode == "enabled" and rules.turn_opens_with_thinking(body["messages"]))
        kept = [{"role": each["role"], "content": []} for each in body["messages"]]
        for path, _, block in _kept(call):
            kept[int(path.split(".")[1])]["content"].append(block)
        call.items = shapes.to_items(kept)
        call.settings = {
            "model": call.model,
            "instructions": "\n".join(block["text"] for block in shapes.system_of(body)),
            "tools": [*map(shapes.from_tool, shapes.loaded_tools(body, shapes.references(body["messages"])))],
            "tool_choice": shapes.from_choice(body.get("tool_choice")),
            "max_output_tokens": body.get("max_tokens"),
            "text": body.get("output_config"),
        }
        dialects.check_tool_choice(call.settings["tool_choice"], call.tool_names, self.upstream.tool_choices)

    def _check_signatures(self, call, betas):
        controls = (call.body.get("thinking") or {}).get("block_binding") or {}
        call.binding = Binding(call.body)
        for path, role, block in shapes.located(call.body["messages"]):
            invalid = f"{path}: Invalid `signature` in `{block['type']}` block"
            if block["type"] == "compaction":
                require(rules.COMPACT_BETA in betas, f"{path}: Input tag 'compaction' does not match any expected tag")
                require(path == "messages.0.content.0", f"{path}: a `compaction` block must come first")
                require(claims_of(block), invalid)
            elif block["type"] in shapes.THINKING:
                require(claims_of(block), invalid)
                if self.binds_thinking and not call.binding.holds(block):
                    drops = controls.get("prefix_mismatch_behavior") == "drop_block"
                    require(drops, f"{invalid}. The block is bound to a different conversation.")
                    call.dropped_thinking.append(path)
                    continue
            call.binding.add(role, block)

    def overflow(self, call, window):
        if (form := self.upstream.overflow) in ("llamacpp", "vllm", "openrouter", "ollama"):
            return dialects.overflow(form, call.tokens, window)
        if call.tokens > window:
            return OverflowRefusal(f"prompt is too long: {call.tokens} tokens > {window} maximum")
        sizes = f"{call.tokens} + {call.body['max_tokens']} > {window}"
        return OverflowRefusal(f"input length and `max_tokens` exceed context limit: {sizes}")

    def cache(self, call):
        blocks = [(role, block) for _, role, block in _kept(call)]
        call.cached, call.written = self.markers.use(call, blocks, self.cache_floor)

    async def generate(self, call):
        if "compaction" in call.body:
            return [{"type": "compaction", "content": text_of(await scripted(self.upstream.summarise, call))}]
        output = await self.upstream.generate(call)
        return [item for item in output if call.thinks or item["type"] not in ("reasoning", "redacted_thinking")]

    def render(self, call, output):
        (said,) = shapes.to_messages(output) or [{"role": "assistant", "content": []}]
        call.binding.sign(said)
        kinds = [block["type"] for block in said["content"]]
        endings = {"compaction": "compaction", "server_tool_use": "pause_turn"}
        ending = "tool_use" if "tool_use" in kinds else endings.get("".join(kinds[-1:]), "end_turn")
        usage = _usage(call, call.response["usage"]["output_tokens"])
        if ending == "compaction":
            usage = dict.fromkeys(usage, 0) | {"iterations": [usage | {"type": "compaction"}]}
        return _begun(call) | said | {"stop_reason": ending, "usage": usage}

    # Streams

    def sse(self, event):
        return events.sse(event)

    def opening(self, call):
        return [{"type": "message_start", "message": _begun(call)}, {"type": "ping"}]

    def events(self, call):
        for index, block in enumerate(call.answer["content"]):
            begun, deltas = _split(block)
            yield {"type": "content_block_start", "index": index, "content_block": begun}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        ending = {"stop_reason": call.answer["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": ending, "usage": call.answer["usage"]}
        yield {"type": "message_stop"}

    def failure(self, call, refusal):
        return self.error(refusal)


def _kept(call):
    return [found for found in shapes.located(call.body["messages"]) if found[0] not in call.dropped_thinking]


def _usage(call, output_tokens):
    return {
        "input_tokens": call.tokens - call.cached - call.written,
        "cache_creation_input_tokens": call.written,
        "cache_read_input_tokens": call.cached,
        "output_tokens": output_tokens,
    }


def _begun(call):
    begun = {"id": call.response.setdefault("id", new_id("msg")), "type": "message", "role": "assistant"}
    begun |= {"model": call.model, "content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(call, 1)}
    drop = {"type": "thinking_dropped", "reason": "prefix_binding_mismatch"}
    drops = [drop | {"path": path} for path in call.dropped_thinking]
    return begun | ({"input_transformations": drops} if drops else {})


def _split(block):
    """A block as it begins, and its deltas."""
    if "input" in block:
        parts = ["", *pieces(jsonio.dumps(block["input"]).decode())]
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": part} for part in parts]
    if block["type"] == "compaction":
        return block | {"content": None}, [{"type": "compaction_delta", "content": block["content"]}]
    names = _STREAMED.get(block["type"], ())
    parts = [(name, part) for name in names for part in ([block[name]] if name == "signature" else pieces(block[name]))]
    return block | dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: part} for name, part in parts]
