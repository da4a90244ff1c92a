"""Messages as Responses items, and back. A block with no counterpart, such as `server_tool_use`, is its own item."""

import itertools

from foldline.codec import jsonio
from foldline.simulator.rules import written_by_model
from foldline.simulator.shapes import type_of
from tests.support.native import message, messages, parts_of, without

THINKING = ("thinking", "redacted_thinking")
BILLING = "x-anthropic-billing-header:"
THOUGHT = "Let me think."
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_AS_THEY_ARE = ("redacted_thinking", "server_tool_use", "mcp_tool_use", "compaction", "fallback")


def blocks_in(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def located(given):
    """Each block, with its path and its message's role."""
    for at, each in enumerate(given):
        for place, block in enumerate(blocks_in(each["content"])):
            yield f"messages.{at}.content.{place}", each["role"], block


def within(value):
    """Every block in `value`, however deep."""
    for block in value if isinstance(value, list) else [value]:
        if isinstance(block, dict):
            yield block
            yield from within(block.get("content") or block.get("tool_references") or block.get("tool"))


def references(value):
    return [
        block.get("tool_name") or block.get("name") for block in within(value) if block.get("type") == "tool_reference"
    ]


def meaning(block):
    """A block or a tool, however it was marked or spelt."""
    bare = {name: value for name, value in block.items() if name != "cache_control" and value is not None}
    if bare.get("type") == "tool_result":
        bare["content"] = [meaning(inner) for inner in blocks_in(bare.get("content"))]
    return bare


def system_of(body):
    """The API strips the billing line by its position."""
    blocks = blocks_in(body.get("system"))
    return blocks[1:] if blocks and blocks[0]["text"].startswith(BILLING) else blocks


def loaded_tools(body, referenced=()):
    return [tool for tool in body.get("tools") or [] if not tool.get("defer_loading") or tool["name"] in referenced]


def is_server_result(block):
    return block["type"].endswith("_tool_result")


def to_tool(tool):
    if tool.get("type") != "function":
        return tool
    return without(tool, "type", "parameters") | {"input_schema": tool["parameters"]}


def from_tool(tool):
    if "input_schema" not in tool:
        return meaning(tool)
    return without(meaning(tool), "input_schema") | {"type": "function", "parameters": tool["input_schema"]}


def to_choice(choice):
    if isinstance(choice, str):
        return {"type": "any" if choice == "required" else choice}
    return {"type": "tool", "name": choice["name"]} if choice and choice["type"] == "function" else choice


def from_choice(choice):
    return choice and _CHOICES.get(choice["type"], {"type": "function", "name": choice.get("name")})


def to_items(given):
    made = []
    for each in given:
        role, blocks = each["role"], [meaning(block) for block in blocks_in(each["content"])]
        for spoken, run in itertools.groupby(blocks, lambda block: block["type"] in ("text", "image", "document")):
            if spoken and role != "assistant":
                made += messages(role, map(_from_part, run))
            else:
                made += map(from_block, run)
    return made


def from_block(block):
    match block["type"]:
        case "text":
            return message("assistant", block["text"])
        case "thinking":
            summary = [{"type": "summary_text", "text": block["thinking"]}]
            return {"type": "reasoning", "summary": summary, "encrypted_content": block["signature"]}
        case "tool_use":
            arguments = jsonio.dumps(block["input"]).decode()
            return {"type": "function_call", "call_id": block["id"], "name": block["name"], "arguments": arguments}
        case "tool_result":
            parts = [_from_part(inner) for inner in blocks_in(block.get("content"))]
            plain = all(part["type"] == "input_text" for part in parts)
            output = "\n".join(part["text"] for part in parts) if plain else parts
            return {"type": "function_call_output", "call_id": block["tool_use_id"], "output": output}
    return block


def _from_part(block):
    if block["type"] == "image":
        source = block["source"]
        url = f"data:{source['media_type']};base64,{source['data']}" if "data" in source else source.get("url")
        return {"type": "input_image", "image_url": url, "detail": "high"}
    return block | {"type": {"text": "input_text", "document": "input_file"}.get(block["type"], block["type"])}


def to_messages(given):
    """Thinking that a test or a script made up is left for `Binding.signed`, with its item under "unsigned"."""
    made = []
    for role, run in itertools.groupby(given, _role):
        blocks = [block for item in run for block in _to_blocks(item)]
        made.append({"role": role, "content": sorted(blocks, key=lambda block: block["type"] != "tool_result")})
    return made


def _role(item):
    if written_by_model(item) or type_of(item) in _AS_THEY_ARE or type_of(item).endswith("_tool_result"):
        return "assistant"
    return "system" if item.get("role") == "system" else "user"


def _to_blocks(item):
    match type_of(item):
        case "message" if item["role"] == "developer":
            texts = (part["text"] for part in parts_of(item["content"]))
            return [{"type": "text", "text": f"<system-reminder>\n{text}\n</system-reminder>"} for text in texts]
        case "message":
            return [_to_part(part) for part in parts_of(item["content"])]
        case "reasoning" if item.get("id"):
            return [{"type": "thinking", "thinking": THOUGHT, "unsigned": item}]
        case "reasoning":
            return [
                {"type": "thinking", "thinking": item["summary"][0]["text"], "signature": item["encrypted_content"]}
            ]
        case "function_call":
            arguments = jsonio.loads(item["arguments"].encode())
            return [{"type": "tool_use", "id": item["call_id"], "name": item["name"], "input": arguments}]
        case "function_call_output":
            content = item["output"] if isinstance(item["output"], str) else [*map(_to_part, item["output"])]
            return [{"type": "tool_result", "tool_use_id": item["call_id"], "content": content}]
    assert _role(item) == "assistant" and not item["type"].endswith("_call"), f"Messages has no {type_of(item)}"
    return [dict(item)]


def _to_part(part):
    if part["type"] == "input_image":
        head, _, data = part["image_url"].partition(";base64,")
        inline = {"type": "base64", "media_type": head.removeprefix("data:"), "data": data}
        return {"type": "image", "source": inline if data else {"type": "url", "url": head}}
    if part["type"] == "input_file":
        return {"type": "document", "source": {"type": "file", "file_id": part["file_id"]}}
    return {"type": "text", "text": part["text"]} if "text" in part else dict(part)
