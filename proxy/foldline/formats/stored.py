"""Lists of items as the store holds them.

Redaction changes an item's text, and so would change its fingerprint and every digest after it. So an item that was
changed is stored as a pair: its original fingerprint in hex, then the item.
"""

import re
from collections.abc import Callable, Iterable

from foldline.codec import jsonio
from foldline.formats.items import Item
from foldline.formats.protocols import Format

_PAIR = re.compile(rb'\["[0-9a-f]{32}",')


def encode_stored(items: Iterable[Item], cleaned: Callable[[Item], Item]) -> bytes:
    """`cleaned` returns the item itself where it has nothing to remove."""
    return jsonio.join_array([_element(item, cleaned(item)) for item in items])


def _element(item: Item, safe: Item) -> bytes:
    if safe is item and not item.is_redacted:
        return item.raw
    return b'["%b",%b]' % (item.fingerprint.hex().encode(), safe.raw)


def decode_stored(array: bytes, format: Format) -> list[Item]:
    text = array.decode()
    elements = jsonio.elements(text, text.index("[") + 1)
    return [decode_element(text[start:end].encode(), format, value) for value, start, end in elements]


def decode_element(raw: bytes, format: Format, value: object = None) -> Item:
    if not _PAIR.match(raw):
        return format.item(raw, value)
    fingerprint, _, inner = raw[1:-1].partition(b",")
    item = format.item(inner)
    item.fingerprint, item.is_redacted = bytes.fromhex(jsonio.loads(fingerprint)), True
    return item
