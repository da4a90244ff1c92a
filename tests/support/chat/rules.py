"""Which Chat requests are refused, and in which words. Unknown fields pass."""

from itertools import pairwise

from foldline.simulator.rules import OverflowRefusal
from tests.support.chat.shapes import short_id
from tests.support.native import objects, require

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PAYLOADS = {"function": "arguments", "custom": "input"}


def check_request(body):
    streamed, options = body.get("stream"), body.get("stream_options")
    complaint = "The 'stream_options' parameter is only allowed when 'stream' is enabled."
    require(options is None or streamed, complaint, param="stream_options")
    limits = [body.get(name) for name in ("max_tokens", "max_completion_tokens")]
    require(None in limits, "Setting both 'max_tokens' and 'max_completion_tokens' is not supported.", param=None)
    for name in ("input", "instructions", "max_output_tokens", "previous_response_id", "include", "truncation"):
        require(name not in body, f"Unknown parameter: '{name}'.", code="unknown_parameter", param=name)
    if (tools := body.get("tools")) is not None:
        require(tools and objects(tools), "Invalid 'tools': empty array.", param="tools")
        require(all(map(_named, tools)), "Missing required parameter: 'tools[].function.name'.", param="tools")
    if isinstance(choice := body.get("tool_choice"), dict):
        require(isinstance(choice.get(choice.get("type")), dict), "Invalid 'tool_choice'.", param="tool_choice")
    for at, each in enumerate(body["messages"]):
        _check_message(f"messages[{at}]", each)
    _check_pairs(body["messages"])


def _named(tool):
    return tool.get("type") in _PAYLOADS and isinstance(held := tool.get(tool["type"]), dict) and held.get("name")


def _check_message(where, each):
    role, content, calls = each.get("role"), each.get("content"), each.get("tool_calls")
    require(role in _ROLES, f"Invalid value for '{where}.role': {role!r}.")
    if calls is not None:
        require(role == "assistant" and calls and objects(calls), f"Invalid '{where}.tool_calls': empty array.")
        whole = (call.get("id") and _named(call) and call[call["type"]].get(_PAYLOADS[call["type"]]) for call in calls)
        require(all(isinstance(payload, str) for payload in whole), f"Invalid '{where}.tool_calls': incomplete call.")
    may_be_empty = (calls and content in (None, "")) or (role == "tool" and content == "")
    require(may_be_empty or content, f"Invalid '{where}.content': it must not be empty.")
    if not may_be_empty and not isinstance(content, str):
        require(objects(content), f"Invalid type for '{where}.content'.")
        kinds = ("text", "image_url", "input_audio", "file") if role == "user" else ("text",)
        for part in content:
            require(part.get("type") in kinds, f"Invalid value in '{where}.content': {part.get('type')!r}.")
            require(part.get(part["type"]), f"Invalid '{where}.content': a part must not be empty.")


def _check_pairs(given):
    """Within each step, because some servers repeat ids."""
    waiting = []
    for each in [*given, {"role": None}]:
        if each["role"] == "tool":
            complaint = "Messages with role 'tool' must be a response to a preceding message with 'tool_calls'."
            require(each.get("tool_call_id") in waiting, complaint)
            waiting.remove(each["tool_call_id"])
            continue
        complaint = "'tool_calls' must be followed by tool messages responding to each 'tool_call_id'"
        require(not waiting, f"An assistant message with {complaint}: {', '.join(waiting)}")
        waiting = [call["id"] for call in each.get("tool_calls") or []]


def check_strict_roles(given):
    """All that the strictest templates ask, together."""
    roles = [each["role"] for each in given]
    require("system" not in roles[1:] and "developer" not in roles, "System message must be at the beginning.")
    require("user" in roles, "No user query found in messages.")
    require(("tool", "user") not in pairwise(roles), "Unexpected role 'user' after role 'tool'")
    counted = [each["role"] for each in given if each["role"] in ("user", "assistant") and not each.get("tool_calls")]
    alternate = all(role == ("user", "assistant")[at % 2] for at, role in enumerate(counted))
    require(alternate and roles[roles[0] == "system"] == "user", "Conversation roles must alternate user/assistant/...")
    complaint = "A function call turn comes immediately after a user turn or after a function response turn."
    require(("assistant", "assistant") not in pairwise(roles), complaint)
    require(roles[-1] != "assistant", "Assistant response prefill is incompatible with enable_thinking.")
    for call_id in (call["id"] for each in given for call in each.get("tool_calls") or []):
        require(
            call_id == short_id(call_id), f"Tool call id was {call_id} but must be alphanumeric with a length of 9."
        )


def overflow(form, tokens, window, reserved):
    limit = f"maximum context length is {window} tokens."
    match form:
        case "vllm":
            sizes = f"you requested {reserved} output tokens and your prompt contains {tokens} input tokens"
            return OverflowRefusal(f"This model's {limit} However, {sizes}.", code=400)
        case "deepseek":
            sizes = f"{tokens + reserved} tokens ({tokens} in the messages, {reserved} in the completion)"
            return OverflowRefusal(f"This model's {limit} However, you requested {sizes}.", param=None)
        case "gemini":
            return OverflowRefusal(
                f"The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window})."
            )
    message = f"This model's {limit} However, your messages resulted in {tokens} tokens."
    return OverflowRefusal(message, code="context_length_exceeded", param="messages")
