"""Lists of items as the store holds them.

Redaction changes an item's text, and so would change its fingerprint and every digest after it. So an item that was
changed is stored as a pair: its original fingerprint in hex, then the item.
"""

from collections.abc import Callable, Iterable

from foldline.codec import jsonio
from foldline.formats.items import Item, decode_items


class _Paired(Item):
    """An item that came out of a pair, and so goes back into one."""

    __slots__ = ()


def encode_stored(items: Iterable[Item], cleaned: Callable[[Item], Item]) -> bytes:
    """`cleaned` returns the item itself where it has nothing to remove."""
    return jsonio.join_array([_element(item, cleaned(item)) for item in items])


def _element(item: Item, safe: Item) -> bytes:
    if safe is item and not isinstance(item, _Paired):
        return item.raw
    return b'["%b",%b]' % (item.fingerprint.hex().encode(), safe.raw)


def decode_stored(array: bytes) -> list[Item]:
    return [_unpaired(item.raw) if item.raw.startswith(b"[") else item for item in decode_items(array)]


def _unpaired(pair: bytes) -> Item:
    fingerprint, _, raw = pair[1:-1].partition(b",")
    item = _Paired(raw)
    item.fingerprint = bytes.fromhex(jsonio.loads(fingerprint))
    return item
