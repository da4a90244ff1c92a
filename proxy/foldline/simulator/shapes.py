"""Items as a model or a client writes them, and the simulator's encrypted content."""

import secrets
import zlib

from foldline.codec import jsonio
from foldline.codec.jsonio import Json

DEFAULT_FAMILY = "default"
BLOB_BASE, BLOB_RATE = 1115, 6.2  # characters of encrypted content: when empty, and for each token
ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fc",
    "custom_tool_call": "ctc",
    "web_search_call": "ws",
    "compaction": "cmp",
}


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def type_of(item: Json) -> str:
    return str(item.get("type") or ("message" if "role" in item else "item_reference"))


def user(text: str, role: str = "user") -> Json:
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def assistant(text: str) -> Json:
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "message", "id": new_id("msg"), "role": "assistant", "status": "completed", "content": [part]}


def function_call(name: str, /, **arguments: object) -> Json:
    head = {"type": "function_call", "id": new_id("fc"), "call_id": new_id("call"), "status": "completed"}
    return head | {"name": name, "arguments": jsonio.dumps(arguments).decode()}


def function_output(call: Json, output: object) -> Json:
    return {"type": "function_call_output", "call_id": call["call_id"], "output": output}


def function_tool(name: str, description: str, *arguments: str) -> Json:
    properties = {argument: {"type": "string"} for argument in arguments}
    schema = {"type": "object", "properties": properties, "required": list(arguments), "additionalProperties": False}
    return {"type": "function", "name": name, "description": description, "parameters": schema, "strict": True}


def listed(item: Json) -> Json:
    """`item` as the API gives it back: with a type and an id, and a message's content as parts."""
    kind = type_of(item)
    full = item | {"type": kind, "id": item.get("id") or new_id(ID_PREFIXES.get(kind, "item"))}
    if kind == "message" and isinstance(text := item.get("content"), str):
        full["content"] = (assistant(text) if item.get("role") == "assistant" else user(text))["content"]
    if kind in ("message", "function_call_output"):
        full.setdefault("status", "completed")
    return full


def seal(tokens: int, family: str = DEFAULT_FAMILY) -> str:
    """Encrypted content as long as the API's for that many tokens, which names who can read it."""
    body = f"{family}:{secrets.token_hex(8)}".ljust(round(BLOB_BASE + BLOB_RATE * tokens) - 8, "A")
    return f"{zlib.crc32(body.encode()):08x}{body}"


def compaction(tokens: int = 200, family: str = DEFAULT_FAMILY) -> Json:
    return {"type": "compaction", "id": new_id("cmp"), "encrypted_content": seal(tokens, family)}


def sealed_by(blob: object) -> str | None:
    """The family that made `blob`, or None if it is damaged or someone else's."""
    if not isinstance(blob, str) or blob[:8] != f"{zlib.crc32(blob[8:].encode(errors='replace')):08x}":
        return None
    return blob[8:].rpartition(":")[0]
