"""Chat Completions and Anthropic messages as Responses items. A message's own shape tells which it is."""

from collections.abc import Iterator

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_list, as_object, as_text

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document", "image_url", "text")


def is_foreign(value: object) -> bool:
    """Whether it is a message that the Responses API wouldn't take."""
    message = as_object(value)
    has_blocks = any(as_object(part).get("type") in _BLOCKS for part in as_list(message.get("content")))
    return "role" in message and (has_blocks or "tool_calls" in message or message["role"] in ("tool", "function"))


def items_of(messages: list[object]) -> Iterator[Json]:
    for number, message in enumerate(map(as_object, messages), 1):
        if (role := message.get("role")) not in _ROLES:
            raise ValueError(f"message {number} has no known 'role'")
        if role in ("tool", "function"):
            yield _result(message.get("tool_call_id") or message.get("name"), message.get("content"))
            continue
        if thought := as_text(message.get("reasoning_content")) or as_text(message.get("reasoning")):
            yield _reasoning(thought)
        yield from _blocks(role, message.get("content"))
        for call in map(as_object, as_list(message.get("tool_calls"))):
            tool = as_object(call.get("function") or call.get("custom"))
            yield _call(call.get("id"), tool.get("name"), tool.get("arguments", {"input": tool.get("input")}))
        if tool := as_object(message.get("function_call")):
            yield _call(tool.get("name"), tool.get("name"), tool.get("arguments"))


def fields_of(body: Json) -> Json:
    """The instructions and tools of a Chat or Messages request."""
    tools = [as_object(tool.get("function")) or tool for tool in map(as_object, as_list(body.get("tools")))]
    fields = {
        "instructions": "\n".join(as_text(part.get("text")) for part in _parts(body.get("system"))),
        "tools": [{"type": "function"} | tool for tool in tools if not tool.get("defer_loading")],
    }
    return {name: value for name, value in fields.items() if value}


def _parts(content: object) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(map(as_object, as_list(content)))


def _blocks(role: str, content: object) -> Iterator[Json]:
    said: list[Json] = []
    for block in _parts(content):
        match block.get("type"):
            case "tool_result":
                yield _result(block.get("tool_use_id"), block.get("content"))
            case "thinking" | "redacted_thinking":
                yield _reasoning(as_text(block.get("thinking")))
            case "tool_use":
                yield from _message(role, said)
                said = []
                yield _call(block.get("id"), block.get("name"), block.get("input"))
            case _:
                said.append(block)
    yield from _message(role, said)


def _message(role: str, blocks: list[Json]) -> Iterator[Json]:
    text_type = "output_text" if role == "assistant" else "input_text"
    if parts := [_part(block, text_type) for block in blocks if block.get("text") != ""]:
        yield {"type": "message", "role": role, "content": parts}


def _part(block: Json, text_type: str) -> Json:
    source = as_object(block.get("source"))
    url = f"data:{source.get('media_type')};base64,{source['data']}" if "data" in source else source.get("url")
    if block.get("type") in ("image", "image_url"):
        return {"type": "input_image", "image_url": url or as_object(block.get("image_url")).get("url")}
    if block.get("type") in ("document", "file"):
        return {"type": "input_file", "file_data": url or as_object(block.get("file")).get("file_data")}
    return {"type": text_type, "text": as_text(block.get("text")) or jsonio.dumps(block).decode()}


def _reasoning(text: str) -> Json:
    return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}


def _call(call_id: object, name: object, arguments: object) -> Json:
    text = arguments if isinstance(arguments, str) else jsonio.dumps(arguments).decode()
    return {"type": "function_call", "call_id": as_text(call_id), "name": as_text(name), "arguments": text}


def _result(call_id: object, content: object) -> Json:
    output = content if isinstance(content, str) else [_part(part, "input_text") for part in _parts(content)]
    return {"type": "function_call_output", "call_id": as_text(call_id), "output": output}
