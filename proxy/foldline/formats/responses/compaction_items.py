"""The items by which compaction is asked for and handed over."""

import secrets

from foldline.codec.jsonio import as_text
from foldline.formats.items import Item, Kind
from foldline.formats.responses.items import ResponsesItem

SEALED_PREFIX = "foldline1."
TRIGGER = ResponsesItem.of({"type": "compaction_trigger"})


def compaction_item(content: str) -> Item:
    return ResponsesItem.of({"type": "compaction", "id": f"cmp_{secrets.token_hex(24)}", "encrypted_content": content})


def encrypted_content(item: Item) -> str:
    return as_text(item.value.get("encrypted_content")) if item.kind is Kind.COMPACTION else ""


def is_sealed(item: Item) -> bool:
    """Whether it is Foldline's own, and not a provider's."""
    return encrypted_content(item).startswith(SEALED_PREFIX)


def survives_remote_compaction(item: Item) -> bool:
    """What is taken from a provider's result. Its copies of the user's messages give way to the raw ones."""
    return item.kind in (Kind.COMPACTION, Kind.ASSISTANT) or item.type == "agent_message"
