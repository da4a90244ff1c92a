"""The strict fake of Chat Completions. Every public field of `ChatApi` is a switch."""

from collections import defaultdict
from dataclasses import dataclass, field

from foldline.codec import jsonio
from foldline.simulator.shapes import new_id
from tests.support import dialects
from tests.support.chat import rules, shapes
from tests.support.native import NativeApi, pieces, require, without

_SHARED_FIELDS = ("prompt_cache_key", "service_tier")
_CACHE_FIELDS = ("reasoning_effort", "parallel_tool_calls", "verbosity")


@dataclass(eq=False, repr=False, slots=True)
class ChatApi(NativeApi):
    """Serves /chat/completions."""

    strict_roles: bool = False
    reasoning: str | None = None  # "deepseek", "openrouter" or "gemini"; OpenAI returns none
    usage_on_choice: bool = False  # usage rides on the last choice's chunk, asked for or not
    empty_first_chunk: bool = False  # as on Azure
    ignores_tool_choice: bool = False
    repeats_ids: bool = False  # each step's calls are numbered from 0
    error_form: str = "plain"  # in a stream; or "chunk" as on OpenRouter, or "event" as on Groq
    _written: dict = field(default_factory=lambda: defaultdict(list))  # what it said -> the reasoning that led there

    def error(self, refusal):
        return {"error": refusal.error}

    def read(self, call):
        body, given = call.body, call.body["messages"]
        rules.check_request(body)
        if self.strict_roles:
            rules.check_strict_roles(given)
        self._check_reasoning(body)
        led = given[0]["role"] == "system"
        call.items = shapes.to_items(given[led:])
        require(call.items, "No user query found in messages.")
        choice = shapes.flattened(body.get("tool_choice"))
        call.settings = {name: body.get(name) for name in _SHARED_FIELDS} | {
            "model": call.model,
            "instructions": shapes.text_in(given[0]["content"]) if led else None,
            "tools": [shapes.flattened(tool) for tool in body.get("tools") or []],
            "tool_choice": None if self.ignores_tool_choice else choice,
            "max_output_tokens": body.get("max_completion_tokens") or body.get("max_tokens"),
            "reasoning": {name: body.get(name) for name in _CACHE_FIELDS},
            "text": {"format": body.get("response_format")},
        }
        dialects.check_tool_choice(choice, call.tool_names, self.upstream.tool_choices)

    def _check_reasoning(self, body):
        given = body["messages"]
        last_user = max((at for at, each in enumerate(given) if each["role"] == "user"), default=0)
        for at, said in enumerate(given):
            if said["role"] != "assistant":
                continue
            held, calls = self._reasoning_in(said), said.get("tool_calls")
            written = self._written.get(_gist(said))
            if self.reasoning == "deepseek" and body.get("tools"):
                # A message that it never wrote needs the field too. One without calls may be such a message.
                exact = held is not None and (not written or held in written or not (held or calls))
                require(exact, "The `reasoning_content` in the thinking mode must be passed back to the API.")
            elif self.reasoning == "openrouter" and held and written:
                require(held in written, "Provider returned error: `reasoning_details` were changed or reordered.")
            elif self.reasoning == "gemini" and calls and at > last_user:
                require(held, "Function call is missing a thought_signature.")
                require(held in [*(written or []), shapes.ANY_SIGNATURE], "Corrupted thought signature.")

    def _reasoning_in(self, said):
        if self.reasoning == "gemini":
            return shapes.signature_of((said.get("tool_calls") or [{}])[0])
        return said.get("reasoning_content" if self.reasoning == "deepseek" else "reasoning_details")

    def overflow(self, call, window):
        form = self.upstream.overflow or self.reasoning or self.upstream.dialect
        if form in ("llamacpp", "openrouter", "ollama"):
            return dialects.overflow(form, call.tokens, window)
        reserved = (call.settings["max_output_tokens"] or 0) * self.upstream.shared_window
        return rules.overflow(form, call.tokens, window, reserved)

    def cache(self, call):
        call.cached = min(self.upstream.meter.cached(call.key, call.settings, call.items), call.tokens)

    def render(self, call, output):
        said = shapes.to_assistant(output, self.reasoning)
        calls = said.get("tool_calls", [])
        for at, each in enumerate(calls):
            each["id"] = f"call_{at}" if self.repeats_ids else each["id"]
            each["id"] = shapes.short_id(each["id"]) if self.strict_roles else each["id"]
        if self.reasoning == "gemini" and calls:
            calls[0] = shapes.signed(calls[0], new_id("thought"))
        if self.reasoning == "deepseek":
            said.setdefault("reasoning_content", "")
        self._written[_gist(said)].append(self._reasoning_in(said))
        ending = "tool_calls" if calls and self.reasoning != "gemini" else "stop"
        counts = call.response["usage"]
        usage = {
            "prompt_tokens": call.tokens,
            "completion_tokens": counts["output_tokens"],
            "total_tokens": counts["total_tokens"],
            "prompt_tokens_details": counts["input_tokens_details"],
            "completion_tokens_details": counts["output_tokens_details"],
        }
        choice = {"index": 0, "message": said, "finish_reason": ending}
        return _head(call, "chat.completion") | {"choices": [choice], "usage": usage}

    # Streams. A text stands for a frame that is written as it is.

    def sse(self, event):
        return f"{event}\n\n".encode() if isinstance(event, str) else b"data: %b\n\n" % jsonio.dumps(event)

    def opening(self, call):
        if self.empty_first_chunk or "/deployments/" in call.path:
            yield {"id": "", "object": "", "created": 0, "model": "", "choices": [], "prompt_filter_results": []}
        if self.reasoning == "openrouter":
            yield ": OPENROUTER PROCESSING"
        yield _chunk(call, {"role": "assistant", "content": ""})

    def events(self, call):
        choice, usage = call.answer["choices"][0], {"usage": call.answer["usage"]}
        yield from (_chunk(call, delta) for delta in self._deltas(choice["message"]))
        ending = _chunk(call, {}, choice["finish_reason"])
        yield ending | usage if self.usage_on_choice else ending
        if _wants_usage(call) and not self.usage_on_choice:
            # OpenRouter gives the finish again with the usage.
            yield ending | usage | ({} if self.reasoning == "openrouter" else {"choices": []})
        yield "data: [DONE]"

    def _deltas(self, said):
        if "reasoning_content" in said:
            yield from ({"reasoning_content": piece} for piece in pieces(said["reasoning_content"]) or [""])
        for detail in said.get("reasoning_details", []):
            for piece in pieces(detail.get("text", "")):
                yield {"reasoning": piece, "reasoning_details": [without(detail, "signature") | {"text": piece}]}
            yield {"reasoning_details": [without(detail, "text")]}
        yield from ({"content": piece} for piece in pieces(said["content"] or ""))
        for index, each in enumerate(said.get("tool_calls", [])):
            yield from ({"tool_calls": [delta]} for delta in self._call_deltas(index, each))

    def _call_deltas(self, index, each):
        if self.reasoning == "gemini":
            yield without(each, "extra_content")
            if "extra_content" in each:
                yield {"extra_content": each["extra_content"]}
            return
        kind = each["type"]
        payload = "arguments" if kind == "function" else "input"
        yield each | {"index": index, kind: each[kind] | {payload: ""}}
        yield from ({"index": index, kind: {payload: piece}} for piece in pieces(each[kind][payload]))

    def failure(self, call, refusal):
        error = self.error(refusal)
        event = f"event: error\ndata: {jsonio.dumps(error).decode()}"
        return {"plain": error, "chunk": _chunk(call, {"content": ""}, "error") | error, "event": event}[
            self.error_form
        ]


def _gist(said):
    """What a message is known by: its first call, or else its text."""
    if calls := said.get("tool_calls"):
        return calls[0]["id"], jsonio.dumps(calls[0][calls[0]["type"]], sort=True)
    return shapes.text_in(said["content"])


def _wants_usage(call):
    return (call.body.get("stream_options") or {}).get("include_usage")


def _head(call, kind):
    return {"id": call.response.setdefault("id", new_id("chatcmpl")), "object": kind, "created": 1, "model": call.model}


def _chunk(call, delta, ending=None):
    choices = [{"index": 0, "delta": delta, "finish_reason": ending}]
    return _head(call, "chat.completion.chunk") | {"choices": choices} | ({"usage": None} if _wants_usage(call) else {})
