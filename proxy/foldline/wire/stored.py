"""Lists of items as the store holds them.

Redaction changes an item's text, and so would change its fingerprint and every digest after it. So an item that was
changed is stored as a pair: its original fingerprint in hex, then the item.
"""

from collections.abc import Callable, Iterable

from foldline.wire import jsonio
from foldline.wire.items import Item, decode_items


def encode_stored(items: Iterable[Item], cleaned: Callable[[Item], Item]) -> bytes:
    """`cleaned` returns the item itself where it has nothing to remove."""
    return jsonio.join_array(
        [
            item.raw if (safe := cleaned(item)) is item else b'["%b",%b]' % (item.fingerprint.hex().encode(), safe.raw)
            for item in items
        ]
    )


def decode_stored(array: bytes) -> list[Item]:
    return [_unpaired(item.raw) if item.raw.startswith(b"[") else item for item in decode_items(array)]


def _unpaired(pair: bytes) -> Item:
    fingerprint, _, raw = pair[1:-1].partition(b",")
    item = Item(raw)
    item.fingerprint = bytes.fromhex(jsonio.loads(fingerprint))
    return item
