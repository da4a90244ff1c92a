"""The Chat side of `Agent`: it writes a history as messages, and reads an answer strictly."""

from dataclasses import dataclass

from foldline.codec import jsonio
from foldline.simulator import events
from tests.support.chat import shapes
from tests.support.native import parts_of, without

BETWEEN = "Noted."  # what a strict client says for the model, between a result and the user's next message


@dataclass(slots=True)
class ChatClient:
    """Every field is a switch."""

    strict: bool = False  # it keeps to the strictest templates
    drops_reasoning: bool = False
    reminder: str | None = None  # ends each request, as aider's does, and never enters the history
    reasoning: str | None = None  # the server's dialect, which histories that a test made up need
    path: str = "/chat/completions"

    def headers(self, key):
        return {"authorization": f"Bearer {key}"}

    def body(self, fields, history):
        """Fields of the Responses API are translated. Any others go as they are."""
        made = shapes.to_messages(history, self.reasoning)
        made = [self._echoed(each) if each["role"] == "assistant" else each for each in made]
        if fields.get("instructions"):
            made.insert(0, {"role": "system", "content": fields["instructions"]})
        if self.reminder and (not self.strict or made[-1]["role"] == "user"):
            made.append({"role": "system", "content": self.reminder})
        translated = {
            "tools": [shapes.nested(tool) for tool in fields.get("tools") or []],
            "tool_choice": shapes.nested(fields.get("tool_choice")),
            "max_completion_tokens": fields.get("max_output_tokens"),
            "reasoning_effort": (fields.get("reasoning") or {}).get("effort"),
            "messages": self._for_templates(made) if self.strict else made,
        }
        rest = without(fields, "instructions", "store", "tools", "tool_choice", "max_output_tokens", "reasoning")
        return {name: value for name, value in translated.items() if value} | rest

    def _echoed(self, said):
        calls = said.get("tool_calls")
        if self.drops_reasoning:
            bare = {"tool_calls": [without(call, "extra_content") for call in calls]} if calls else {}
            return without(said, *shapes.REASONING_FIELDS) | bare
        if self.reasoning == "gemini" and calls and not any(map(shapes.signature_of, calls)):
            calls[0] = shapes.signed(calls[0], shapes.ANY_SIGNATURE)
        return {"reasoning_content": ""} | said if self.reasoning == "deepseek" else said

    def _for_templates(self, given):
        made = []
        for each in given:
            last = made[-1]["role"] if made else None
            if each["role"] in ("system", "developer"):
                each["role"] = "system" if last in (None, "system") else "user"
            if each["role"] == "tool":
                each["tool_call_id"] = shapes.short_id(each["tool_call_id"])
            for call in each.get("tool_calls", []):
                call["id"] = shapes.short_id(call["id"])
            if (last, each["role"]) == ("tool", "user"):
                made.append(self._echoed({"role": "assistant", "content": BETWEEN}))
            if last == each["role"] != "tool":
                made[-1]["content"] = _joined(made[-1]["content"], each["content"])
            else:
                made.append(each)
        return made

    def assemble(self, frames, request):
        """The plain answer that a stream amounts to."""
        chunks = [chunk for _, chunk in frames if chunk != "[DONE]"]
        if errors := [chunk for chunk in chunks if chunk.get("error")]:
            assert errors == chunks[-1:], "the stream went on after an error"
            return {"error": errors[0]["error"]}
        assert [chunk for _, chunk in frames] == [*chunks, "[DONE]"], "a stream ends in one [DONE]"
        chunks = [chunk for chunk in chunks if "prompt_filter_results" not in chunk]
        assert len({chunk["id"] for chunk in chunks}) == 1, "chunks share one id"
        asked = (request.get("stream_options") or {}).get("include_usage")
        assert all(chunk["choices"] for chunk in (chunks[:-1] if asked else chunks)), "a usage chunk, unasked or early"
        usages = [chunk["usage"] for chunk in chunks if chunk.get("usage")]
        assert len(usages) <= 1 and (usages or not asked), "usage comes once"
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        roles = [choice["delta"].get("role") for choice in choices]
        assert roles[0] == "assistant" and not any(roles[1:]), "the role comes once, first"
        # OpenRouter gives the finish again with the usage.
        again = chunks[-1].get("usage") and chunks[-1]["choices"] and choices[-2:-1] == choices[-1:]
        *earlier, ending = [choice.get("finish_reason") for choice in (choices[:-1] if again else choices)]
        assert ending and not any(earlier), "the finish comes once, last"
        said = {}
        for choice in choices:
            _add(said, choice["delta"])
        choice = {"message": said, "finish_reason": ending}
        return {"id": chunks[0]["id"], "choices": [choice], "usage": usages[0] if usages else None}

    def read(self, answer):
        (choice,) = answer["choices"]
        said = choice["message"]
        assert said["role"] == "assistant" and said.get("tool_calls") != [], said
        assert said.get("tool_calls") or choice["finish_reason"] != "tool_calls", "it ends for calls that aren't there"
        for call in said.get("tool_calls") or []:
            assert call["type"] != "function" or isinstance(jsonio.loads(call["function"]["arguments"].encode()), dict)
        return {"id": answer["id"], "output": shapes.to_items([said]), "usage": _usage(answer.get("usage"))}


def _usage(usage):
    if not usage:
        return None
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    thought = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens", 0)
    counts = events.usage(usage["prompt_tokens"], cached, usage["completion_tokens"], thought)
    return counts | {"total_tokens": usage["total_tokens"]}


def _joined(first, second):
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [part | {"type": part["type"].replace("input_text", "text")} for part in parts_of(first) + parts_of(second)]


def _add(whole, delta):
    for name, value in delta.items():
        if name in ("tool_calls", "reasoning_details"):
            for entry in value or []:
                _add_entry(whole.setdefault(name, []), entry)
        elif isinstance(value, dict):
            _add(whole.setdefault(name, {}), value)
        elif isinstance(value, str) and name != "type":
            whole[name] = whole.get(name, "") + value
        elif value is not None:
            whole[name] = value


def _add_entry(entries, entry):
    index = entry.get("index", len(entries) - (not entry.get("id")))
    assert 0 <= index <= len(entries), "indexes have no gaps"
    if index == len(entries):
        entries.append({})
    assert not (entry.get("id") and entries[index].get("id")), "an index is used once"
    _add(entries[index], entry)
