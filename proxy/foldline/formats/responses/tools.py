"""The shapes of what Foldline adds to a conversation: the recall tool, its results, and compaction items."""

import secrets

from foldline.codec import jsonio
from foldline.codec.jsonio import as_text
from foldline.formats.items import Item, Kind

RECALL = "foldline_recall"
TRIGGER = Item.of({"type": "compaction_trigger"})
PLAIN_TEXT = Item.of({"type": "configuration_update", "text": {"format": {"type": "text"}}})


def recall_tool(description: str) -> bytes:
    parameters = {
        "type": "object",
        "properties": {"query": {"type": "string"}},
        "required": ["query"],
        "additionalProperties": False,
    }
    tool = {"type": "function", "name": RECALL, "description": description, "parameters": parameters, "strict": True}
    return jsonio.dumps(tool)


def is_recall(item: Item) -> bool:
    return item.type == "function_call" and RECALL.encode() in item.raw and item.value.get("name") == RECALL


def recall_query(call: Item) -> str:
    return as_text(jsonio.load_object(as_text(call.value.get("arguments")).encode(errors="replace")).get("query"))


def result_of(call: Item, text: str) -> Item:
    return Item.of({"type": "function_call_output", "call_id": call.call_id, "output": text})


def compaction_item(content: str) -> Item:
    return Item.of({"type": "compaction", "id": f"cmp_{secrets.token_hex(24)}", "encrypted_content": content})


def encrypted_content(item: Item) -> str:
    return as_text(item.value.get("encrypted_content")) if item.kind is Kind.COMPACTION else ""


def survives_remote_compaction(item: Item) -> bool:
    """What is taken from a provider's result. Its copies of the user's messages give way to the raw ones."""
    return item.kind in (Kind.COMPACTION, Kind.ASSISTANT) or item.type == "agent_message"
