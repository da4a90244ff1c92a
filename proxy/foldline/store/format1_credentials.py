"""A step of the second migration: take out the tool credentials that format 1 stored.

It describes format 1's items by itself, so that no later change to a wire format can alter what it does.
"""

import re
import zlib
from collections.abc import Callable, Mapping

from foldline.codec import jsonio
from foldline.codec.jsonio import as_object, as_text
from foldline.store.database import Transaction

_MARKS = (b"mcp", b"domain_secrets")
_SECRET_FIELDS = {"authorization", "headers", "domain_secrets"}
_HOLDERS = ("additional_tools", "tool_search_output", "configuration_update")
_NOT_FINGERPRINTED = {"id", "status", "phase", "created_by", "annotations", "logprobs", "parsed", "parsed_arguments"}
_NOT_FINGERPRINTED |= {"prompt_cache_breakpoint", "internal_chat_message_metadata_passthrough"}
_URL = re.compile(r"(\w+://)(?:[^/?#]*@)?([^/?#]*)")

Clean = Callable[[bytes], bytes]


def remove(transaction: Transaction) -> bool:
    """Returns whether it found any. A damaged row loses its credentials too, and stays damaged."""
    # Each table's content columns, in the order of its checksum.
    checkpoint: dict[str, Clean] = {"replacement": _items, "summary": bytes, "memory": bytes, "turn_context": _context}
    link: dict[str, Clean] = {"preamble": _items, "output": _items, "owed": bytes, "notes": _notes}
    return any(
        [
            _clean_table(transaction, "checkpoints", checkpoint),
            _clean_table(transaction, "segments", {"items": _items}),
            _clean_table(transaction, "links", link),
        ]
    )


def _clean_table(transaction: Transaction, table: str, columns: Mapping[str, Clean]) -> bool:
    changed, where = False, "WHERE id = ? AND account = ?"
    for key in transaction.rows(f"SELECT id, account FROM {table}"):  # one row's content at a time
        for checksum, *old in transaction.rows(f"SELECT checksum, {', '.join(columns)} FROM {table} {where}", *key):
            new = [_cleaned(blob, clean) for blob, clean in zip(old, columns.values(), strict=True)]
            if new == old:
                continue
            is_sound = _checksum(old) == checksum
            assignments = ", ".join(f"{name} = ?" for name in ("checksum", *columns))
            update = f"UPDATE {table} SET {assignments} {where}"
            transaction.run(update, _checksum(new) if is_sound else checksum, *new, *key)
            changed = True
    return changed


def _checksum(blobs: list[object]) -> int:
    return zlib.crc32(b"".join(blob for blob in blobs if isinstance(blob, bytes)))


def _cleaned(blob: object, clean: Clean) -> object:
    if not (isinstance(blob, bytes) and any(mark in blob for mark in _MARKS)):
        return blob
    try:
        return clean(blob)
    except (ValueError, RecursionError):
        return blob


def _context(data: bytes) -> bytes:
    return jsonio.dumps(value) if _strip(value := jsonio.loads(data)) else data


def _notes(data: bytes) -> bytes:
    """A background response's notes hold the items that its conversation has yet to be given."""
    notes = as_object(jsonio.loads(data))
    waiting = as_text(notes.get("deferred")).encode() or b"[]"
    return data if (cleaned := _items(waiting)) == waiting else jsonio.dumps(notes | {"deferred": cleaned.decode()})


def _items(array: bytes) -> bytes:
    text = array.decode()
    old = [text[start:end].encode() for _, start, end in jsonio.elements(text, text.index("[") + 1)]
    new = list(map(_item, old))
    return array if new == old else jsonio.join_array(new)


def _item(raw: bytes) -> bytes:
    """A changed item is paired with its old fingerprint, as in `formats.stored`, so that every digest still holds."""
    fields = as_object(jsonio.loads(raw))
    if fields.get("type") not in _HOLDERS:
        return raw
    meaning = {name: value for name, value in fields.items() if value is not None and name not in _NOT_FINGERPRINTED}
    fingerprint = jsonio.sha256(meaning | {"call_id": as_text(fields.get("call_id"))}, len(raw))[:16]
    return jsonio.dumps([fingerprint.hex(), fields]) if _strip(fields) else raw


def _strip(value: object) -> bool:
    """Changes `value` in place, and returns whether it held a credential. Tools may be grouped at any depth."""
    waiting, found = [(value, False)], False
    while waiting:
        part, in_tool = waiting.pop()
        if isinstance(part, list):
            waiting += [(each, in_tool) for each in part]
        elif isinstance(part, dict) and part.get("type") not in ("function", "custom"):
            if in_tool := in_tool or part.get("type") in ("mcp", "shell"):
                for name in part.keys() & _SECRET_FIELDS:
                    del part[name]
                    found = True
                if (url := _URL.match(as_text(part.get("server_url")))) and part["server_url"] != url[1] + url[2]:
                    part["server_url"], found = url[1] + url[2], True
            waiting += [(each, in_tool) for each in part.values()]
    return found
